"""`torch.func`, and batched or forward derivatives: the kernels give the reference's values."""

import pytest
import torch
from torch import func
from torch.autograd import forward_ad
from torch.autograd.functional import jacobian

from tests.checks import assert_near
from vortex_rs import mamba
from vortex_rs.torch import _backends, _ops, selective_scan, use_backend
from vortex_rs.torch._ops.scan.cases import draw

SAMPLES = 3
# Where later releases leave a transform uncompiled, this one raises an error of its own.
FALLS_BACK = not torch.__version__.startswith("2.11.")


def assert_as_reference(run):
    got = torch.utils._pytree.tree_leaves(run())
    with use_backend("reference"):
        want = torch.utils._pytree.tree_leaves(run())
    for pair in zip(got, want, strict=True):
        assert_near(*pair)


@pytest.fixture
def only_kernels(auto, monkeypatch):
    """Fails if a call that names a kernel is passed on to the reference."""
    for operator in (_ops.SCAN, _ops.SCAN_AS_MAMBA, _ops.CONV):

        def guarded(x, reference=operator.plain["reference"]):
            assert _backends.choose("auto", x[0]) == "reference"
            return reference(x)

        monkeypatch.setitem(operator.plain, "reference", guarded)
    return auto


def floats(backend, length=3):
    arguments = backend.put(draw((2, length, 4), 2, groups=2))
    del arguments["delta_softplus"]
    return arguments


def scan(x, **others):
    return selective_scan(**x | others, delta_softplus=True)


def loss(x, **others):
    return sum(result.sin().sum() for result in scan(x, **others))


def of_A(x):
    return lambda A: scan(x, A=A)[0][0, -1]


def with_ordinary_autograd_outside(x):
    A = x["A"].clone().requires_grad_()
    y = torch.vmap(lambda u: scan(x, u=u, A=A)[0])(torch.stack([x["u"], x["z"]]))
    return torch.autograd.grad(y.sin().sum(), A)


def batched_cotangents(x):
    A = x["A"].clone().requires_grad_()
    y = scan(x, A=A)[0]
    return torch.vmap(lambda v: torch.autograd.grad(y, A, v))(torch.stack([x["u"], x["z"]]))


REVERSE = {
    "grad": lambda x: func.grad(loss)(x),
    "vjp": lambda x: func.vjp(scan, x)[1]((x["z"], x["initial_state"])),
    "jacrev": lambda x: func.jacrev(of_A(x))(x["A"]),
    "jacrev of the state": lambda x: func.jacrev(lambda x: scan(x)[1][0, 0])(x),
    "vectorised jacobian": lambda x: jacobian(of_A(x), x["A"], vectorize=True),
    "grad of vmap": lambda x: func.grad(
        lambda A: torch.vmap(lambda u: loss(x, u=u, A=A))(torch.stack([x["u"], x["z"]])).sum()
    )(x["A"]),
    "vmap of jacrev": lambda x: torch.vmap(func.jacrev(of_A(x)))(torch.stack([x["A"], 2 * x["A"]])),
    "functionalize": lambda x: func.functionalize(scan)(x),
    "autograd outside vmap": with_ordinary_autograd_outside,
    "batched cotangents": batched_cotangents,
}
FORWARD = {
    "jvp": lambda x: func.jvp(scan, (x,), (x,)),
    "jacfwd": lambda x: func.jacfwd(of_A(x))(x["A"]),
    "jvp of vmap": lambda x: func.jvp(torch.vmap(of_A(x)), (x["A"][None],), (x["A"][None],)),
    "hessian": lambda x: func.hessian(lambda A: loss(x, A=A))(x["A"]),
}


@pytest.mark.parametrize("name", REVERSE)
def test_reverse_mode(only_kernels, name):
    assert_as_reference(lambda: REVERSE[name](floats(only_kernels)))


@pytest.mark.parametrize("name", FORWARD)
def test_forward_mode(auto, name):
    assert_as_reference(lambda: FORWARD[name](floats(auto)))


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad])
def test_a_dual_tensor_keeps_its_tangent(auto, mode):
    x = floats(auto)

    def run():
        with mode(), forward_ad.dual_level():
            return forward_ad.unpack_dual(scan(x, u=forward_ad.make_dual(x["u"], x["z"]))[0])

    assert_as_reference(run)


@pytest.mark.parametrize(
    "varying", [["u"], ["A"], ["B", "initial_state"], ["u", "mask"], ["D", "reset"]], ids=" ".join
)
def test_per_sample_gradients_whatever_varies(only_kernels, varying):
    torch.manual_seed(0)
    # Long enough for a checkpoint. Samples are on the last axis.
    x = floats(only_kernels, 66)
    flags = {"mask": torch.rand(2, 66, SAMPLES) < 0.9, "reset": torch.rand(2, 66, SAMPLES) < 0.05}
    scales = only_kernels.put(torch.rand(SAMPLES))
    samples = {k: x.pop(k)[..., None] * scales for k in varying if k not in flags}
    flags = only_kernels.put({k: flags[k] for k in varying if k in flags})
    each = func.grad_and_value(lambda x, own, flags: loss(x | own | flags), (0, 1))
    assert_as_reference(lambda: torch.vmap(each, (None, -1, -1))(x, samples, flags))


@pytest.mark.parametrize("compiled", [False, True] if FALLS_BACK else [False])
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


def test_vmap_compiles_whole(kernel):
    torch.compiler.reset()
    layer, x = kernel.layer(4, 2), kernel.put(torch.randn(SAMPLES, 2, 5, 4))
    compiled = torch.compile(torch.vmap(lambda x: layer(x)), backend="aot_eager", fullgraph=True)
    assert_near(compiled(x).flatten(0, 1), layer(x.flatten(0, 1)))


def test_per_sample_gradients_in_mambas_layouts(only_kernels):
    torch.manual_seed(0)
    shapes = [(4, 3), (4, 2), (SAMPLES, 1, 4, 5)]
    weight, A, x = (only_kernels.put(-torch.rand(shape)) for shape in shapes)

    def one(weight, A, x):
        u = mamba.causal_conv1d_fn(x, weight, activation="silu")
        return mamba.selective_scan_fn(u, -x, A, u[:, :2], x[:, 2:], z=x).sin().sum()

    assert_as_reference(lambda: torch.vmap(func.grad(one, (0, 1)), (None, None, 0))(weight, A, x))


def test_second_derivatives_raise_and_say_what_to_do(auto):
    x = floats(auto)

    def total(A):
        return loss(x, A=A)

    def tangent_of_a_gradient(A):
        y = total(A.requires_grad_())
        with forward_ad.dual_level():
            torch.autograd.grad(y, A, forward_ad.make_dual(y.detach(), y.detach()))

    seconds = [func.jacrev(func.grad(total)), lambda A: torch.autograd.functional.hessian(total, A)]
    torch.compiler.reset()
    compiled = torch.compile(func.grad(lambda A: func.grad(total)(A).sum()), backend="aot_eager")
    for second in [*seconds, *[compiled] * FALLS_BACK, tangent_of_a_gradient]:
        with pytest.raises(NotImplementedError, match=r"second derivative.*use_backend\('ref"):
            second(x["A"])
