"""`VortexSSM` under the compiler, export, autocast, checkpointing and `torch.func`."""

import pytest
import torch
from torch import func
from torch.utils.checkpoint import checkpoint

from tests.backends import needs_eager_fallback
from tests.checks import assert_near
from vortex_rs.torch import SSMState, VortexSSM, selective_scan
from vortex_rs.torch._ops.scan.cases import draw

SAMPLES = 3


def output_and_gradients(model, layer, x):
    y = model(x.requires_grad_())
    return [y, *torch.autograd.grad(y.sin().sum(), [x, *layer.parameters()])]


def assert_same_as_eager(model, layer, x):
    pairs = zip(*(output_and_gradients(each, layer, x) for each in (model, layer)), strict=True)
    for pair in pairs:
        assert_near(*pair)


@pytest.mark.slow
def test_one_compilation_serves_every_length(kernel):
    torch.compiler.reset()
    layer = kernel.layer(6, 3)
    compiled = torch.compile(layer, fullgraph=True, dynamic=True)
    # Inductor itself specialises the matrix products of a shorter input.
    assert_same_as_eager(compiled, layer, kernel.put(torch.randn(2, 40, 6)))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_same_as_eager(compiled, layer, kernel.put(torch.randn(2, 70, 6)))


@pytest.mark.slow
def test_the_function_and_step_compile(kernel):
    torch.compiler.reset()
    arguments, layer = kernel.put(draw((2, 5, 4), 3)), kernel.layer(6, 3)
    scan = torch.compile(selective_scan, fullgraph=True, backend="aot_eager")
    assert_near(scan(**arguments, backend=kernel.name)[0], kernel.scan(**arguments)[0])
    x, step = (
        kernel.put(torch.randn(2, 6)),
        torch.compile(layer.step, fullgraph=True, backend="aot_eager"),
    )
    with torch.no_grad():
        state = layer.step(x)[1]
        assert_near(step(x, state)[0], layer.step(x, state)[0])


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad])
@pytest.mark.slow
def test_an_export_runs_and_trains_at_other_lengths(kernel, mode):
    layer, length = kernel.layer(6, 3), torch.export.Dim("length")
    with mode():
        example = (kernel.put(torch.randn(2, 9, 6)),)
        program = torch.export.export(layer, example, dynamic_shapes=({1: length},))
    assert_same_as_eager(program.module(), layer, kernel.put(torch.randn(2, 70, 6)))


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(backend, reentrant):
    layer, x = backend.layer(6, 3), backend.put(torch.randn(2, 9, 6)).requires_grad_()
    checkpoint(layer, x, use_reentrant=reentrant).sin().sum().backward()
    _, *want = output_and_gradients(layer, layer, x)
    for tensor, grad in zip([x, *layer.parameters()], want, strict=True):
        assert_near(tensor.grad, grad)


def test_autocast_keeps_a_float32_state(backend):
    layer, x = backend.layer(6, 3), backend.put(torch.randn(2, 9, 6))
    with torch.autocast(backend.device, torch.bfloat16):
        y, state = layer(x, return_state=True)
    assert (y.dtype, state.scan.dtype) == (torch.bfloat16, torch.float32)
    assert_near(y, layer(x), 0.1)
    y.sum().backward()
    assert layer.A_log.grad.dtype == torch.float32


def test_the_meta_device(backend):
    layer = VortexSSM(4096, device="meta", backend=backend.name)
    y, state = layer(torch.empty(2, 5, 4096, device="meta"), return_state=True)
    y.sum().backward()
    assert (y.shape, state.shape, layer.D.grad.shape) == ((2, 5, 4096), (2, 8192, 16), (8192,))


@pytest.mark.slow
def test_an_export_with_its_state_saves_loads_and_streams(kernel, tmp_path):
    layer, x = kernel.layer(6, 3), kernel.put(torch.randn(2, 12, 6))
    with torch.no_grad():
        want, (first, state) = layer(x), layer(x[:, :4], return_state=True)
    program = torch.export.export(layer, (x[:, 4:8].clone(), state, True))
    torch.export.save(program, tmp_path / "layer.pt2")
    loaded, ys = torch.export.load(tmp_path / "layer.pt2").module(), [first]
    for part in x[:, 4:].split(4, 1):
        y, state = loaded(part, state, True)
        ys.append(y)
    assert isinstance(state, SSMState)
    assert_near(torch.cat(ys, 1), want)


@pytest.mark.parametrize(
    "compiled", [False, pytest.param(True, marks=[pytest.mark.slow, needs_eager_fallback])]
)
def test_per_sample_gradients_of_a_layer(auto, compiled):
    torch.compiler.reset()
    layer, x = auto.layer(4, 2), auto.put(torch.randn(SAMPLES, 5, 4))
    layer.backend, weights = "auto", {k: p.detach() for k, p in layer.named_parameters()}

    def one(weights, x):
        return func.functional_call(layer, weights, x[None]).sin().sum()

    each = torch.vmap(func.grad(one), (None, 0))
    got = (torch.compile(each, backend="aot_eager") if compiled else each)(weights, x)
    for i in range(SAMPLES):
        want = torch.autograd.grad(layer(x[i, None]).sin().sum(), list(layer.parameters()))
        for name, gradient in zip(weights, want, strict=True):
            assert_near(got[name][i], gradient)


@pytest.mark.slow
def test_vmap_compiles_whole(kernel):
    torch.compiler.reset()
    layer, x = kernel.layer(4, 2), kernel.put(torch.randn(SAMPLES, 2, 5, 4))
    compiled = torch.compile(torch.vmap(lambda x: layer(x)), backend="aot_eager", fullgraph=True)
    assert_near(compiled(x).flatten(0, 1), layer(x.flatten(0, 1)))
