"""Mamba-2's scan and norm among the rest of torch."""

import pytest
import torch
from torch import func

from tests.checks import assert_near, leaves, results_and_gradients
from vortex_rs import _native, testing
from vortex_rs.torch import _ops, _parity, ssd_scan, use_backend
from vortex_rs.torch._ops.norm import cases as norm_cases
from vortex_rs.torch._ops.ssd.cases import draw

fast = pytest.mark.parametrize("backend", ["rust", "chunked"], indirect=True)
on_rust = pytest.mark.parametrize(
    "variant", [f"rust-{isa}" for isa in _native.available_isas()], indirect=True
)


def scan(**arguments):
    return ssd_scan(**arguments, dt_softplus=True, dt_limit=(0.1, torch.inf))


class Model(torch.nn.Module):
    def forward(self, arguments):
        return scan(**arguments)


def floats(backend, length):
    arguments = backend.put(draw((2, length, 4, 3), 5, groups=2))
    del arguments["dt_softplus"]
    return arguments


def assert_same(got, want):
    for pair in zip(*map(torch.utils._pytree.tree_leaves, (got, want)), strict=True):
        assert_near(*pair)


def test_opcheck():
    x = draw((2, 70, 4, 3), 5, groups=2)
    x["D"] = x["z"][0, 0].clone()
    leaves(x)
    torch.library.opcheck(_ops.SSD.op, ("rust", True, *_ops.SsdInputs(**x)))
    x = norm_cases.draw((3, 2, 5))
    leaves(x)
    torch.library.opcheck(_ops.NORM.op, ("rust", *_ops.NormInputs(**x)))


@fast
def test_compiled(backend):
    torch.compiler.reset()
    is_kernel = backend.name == "rust"
    options = {"dynamic": True} if is_kernel else {"backend": "aot_eager"}
    compiled = torch.compile(scan, fullgraph=True, **options)
    # The chunked backend has a loop, which is compiled for one length.
    for length, stance in [(140, "default"), (200, "fail_on_recompile")][: 1 + is_kernel]:
        x = floats(backend, length)
        with use_backend(backend.name), torch.compiler.set_stance(stance):
            assert_same(results_and_gradients(compiled, x), results_and_gradients(scan, x))


@fast
def test_an_export_saves_loads_and_trains(backend, tmp_path):
    example, is_kernel = floats(backend, 9), backend.name == "rust"
    length = {1: torch.export.Dim("length")} if is_kernel else None
    shapes = {name: length if name in ("x", "dt", "z", "B", "C") else None for name in example}
    with use_backend(backend.name):
        program = torch.export.export(Model(), (example,), dynamic_shapes=(shapes,))
    torch.export.save(program, tmp_path / "scan.pt2")
    loaded = torch.export.load(tmp_path / "scan.pt2").module()
    x = floats(backend, 79 if is_kernel else 9)
    assert_same(results_and_gradients(lambda **x: loaded(x), x), results_and_gradients(scan, x))


def loss(x):
    return sum(result.sin().sum() for result in scan(**x))


def per_sample(x, varying):
    own = {name: torch.stack([x[name], x[name].roll(1, -1)]) for name in varying}
    return torch.vmap(
        func.grad_and_value(lambda own, A: loss(x | {"A": A} | own), (0, 1)), (0, None)
    )(own, x["A"])


TRANSFORMS = {
    "grad": func.grad(loss),
    "jacrev": lambda x: func.jacrev(lambda A: scan(**x | {"A": A})[0][0, -1])(x["A"]),
    "jvp": lambda x: func.jvp(loss, (x,), (x,)),
    "samples of x": lambda x: per_sample(x, ["x"]),
    "samples of B and D": lambda x: per_sample(x, ["B", "D"]),
    "samples of the mask": lambda x: torch.vmap(
        lambda mask: func.grad(lambda x: loss(x | {"mask": mask}))(x)
    )(x["dt"].movedim(2, 0) > -1),
}


@fast
@pytest.mark.parametrize("name", TRANSFORMS)
def test_transforms(backend, name):
    found = []
    for each in (backend.name, "reference"):
        with use_backend(each):
            found.append(TRANSFORMS[name](floats(backend, 70)))
    assert_same(*found)


@pytest.mark.parametrize("backend", ["chunked"], indirect=True)
def test_the_chunked_backend_has_second_derivatives(backend):
    x, found = floats(backend, 70), []
    for each in ("chunked", "reference"):
        with use_backend(each):
            found.append(func.jacrev(func.grad(lambda A: loss(x | {"A": A})))(x["A"]))
    assert_same(*found)


@pytest.mark.parametrize("backend", ["rust", "chunked", "auto"])
def test_the_meta_device(backend):
    x = {k: x.to("meta") if torch.is_tensor(x) else x for k, x in draw().items()}
    y, state, *grads = results_and_gradients(ssd_scan, x | {"backend": backend})
    assert (y.shape, state.shape, grads[0].shape) == (x["x"].shape, (2, 4, 19, 13), x["x"].shape)


@pytest.mark.parametrize(("n", "length"), [(16, 130), (128, 128), (128, 129), (130, 400)])
def test_no_more_than_x_is_kept_for_backward(n, length):
    arguments, saved = draw((1, length, 2, 8), n), []
    inputs = {tensor.data_ptr() for tensor in leaves(arguments)}
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        ssd_scan(**arguments)
    assert len(saved) > len(inputs)
    assert sum(x.nbytes for x in saved if x.data_ptr() not in inputs) <= arguments["x"].nbytes


@on_rust
@pytest.mark.parametrize("name", ["ssd_step", "norm"])
def test_the_step_and_the_norm_on_each_instruction_set(variant, name):
    assert testing.ParityReport(*_parity.measure(_parity.specs()[name], "rust")).failures == []


@on_rust
@pytest.mark.parametrize("norm_before_gate", [False, True])
def test_a_bad_row_of_the_norm_spoils_no_other(variant, norm_before_gate):
    arguments = norm_cases.draw((4, 1, 19)) | {"norm_before_gate": norm_before_gate}
    arguments["x"][1, 0, 3] = torch.nan
    y, _, grad_x, _, grad_z = results_and_gradients(
        lambda **x: _ops.NORM(_ops.NormInputs(**x)), arguments
    )
    for tensor in (y, grad_x, grad_z):
        assert tensor.isnan().any(2).flatten().tolist() == [False, True, False, False]
