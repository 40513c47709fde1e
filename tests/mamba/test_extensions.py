"""`mamba_inner_fn`, the varlen states, and the functions of the compiled extensions."""

import pytest
import torch
from torch.nn import functional

from tests.checks import assert_near
from vortex_rs.mamba import Mamba, _extensions, causal_conv1d_fn
from vortex_rs.mamba._conv import causal_conv1d_varlen_states
from vortex_rs.mamba._inner import mamba_inner_fn
from vortex_rs.mamba._scan import selective_scan_ref


def draw(dtype=torch.float32, channels=6):
    """u, delta, A, B, C, D, z and delta_bias; then the gradient of y."""
    torch.manual_seed(0)
    u, z, dout = torch.randn(3, 2, 6, 11).to(dtype)
    (B, C), delta = torch.randn(2, 2, 3, 5, 11).to(dtype), torch.randn(2, channels, 11).to(dtype)
    return [u, delta, -torch.rand(6, 5), B, C, torch.randn(6), z, torch.randn(channels)], dout


def exact(inputs, dout):
    """y, the last state and the gradients, in float64."""
    leaves = [None if each is None else each.double().requires_grad_() for each in inputs]
    u, delta, *others, bias = leaves
    channel = torch.arange(6) * delta.shape[1] // 6
    each_bias = None if bias is None else bias[channel]
    y, state = selective_scan_ref(u, delta[:, channel], *others, each_bias, True, True)
    y.backward(dout.double())
    return y, state, [None if each is None else each.grad for each in leaves]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@torch.no_grad()
def test_mamba_ssms_extension_with_a_gate(auto, dtype):
    inputs, dout = draw(dtype)
    with torch.enable_grad():
        y, state, (*grads, grad_z, grad_bias) = exact(inputs, dout)
        ungated = exact([*inputs[:6], None, inputs[7]], dout)[0]
    inputs, dout = [auto.put(each) for each in inputs], auto.put(dout)
    out, x, out_z = _extensions.fwd(*inputs, True)
    dz = torch.empty_like(dout)
    found = _extensions.bwd(*inputs, dout, x, out, dz, True, True)
    assert found[7] is dz and out.dtype == out_z.dtype == found[0].dtype == dtype
    want = [ungated, state, y, *grads, grad_bias, grad_z, y]
    for got, value in zip([out, x[:, :, -1, 1::2], out_z, *found], want, strict=True):
        assert_near(got.cpu(), value)


def test_absent_inputs_have_no_gradient():
    inputs, dout = draw()
    inputs[5:] = [None] * 3
    out, x = _extensions.fwd(*inputs, True)
    found = _extensions.bwd(*inputs, dout, x, None, None, True, False)
    y, _, grads = exact(inputs, dout)
    assert found[5:] == [None, None]
    for pair in zip([out, *found[:5]], [y, *grads[:5]], strict=True):
        assert_near(*pair)


class Wrapper(torch.autograd.Function):
    @staticmethod
    def forward(ctx, out_float, *inputs):
        out, x = _extensions.core_fwd(*inputs, True, 1, out_float)
        ctx.save_for_backward(*inputs, x)
        return out

    @staticmethod
    def backward(ctx, dout):
        *inputs, x = ctx.saved_tensors
        return None, *_extensions.core_bwd(*inputs, dout, x, True, 1)


@pytest.mark.parametrize("channels", [6, 2])
@pytest.mark.parametrize("out_float", [False, True])
def test_vmambas_extensions_inside_a_function(out_float, channels):
    inputs, dout = draw(torch.bfloat16, channels)
    inputs[6] = None
    y, _, grads = exact(inputs, dout)
    leaves = [each.requires_grad_() for each in inputs if each is not None]
    got = Wrapper.apply(out_float, *leaves)
    assert got.dtype == (torch.float32 if out_float else torch.bfloat16)
    found = torch.autograd.grad(got, leaves, dout.to(got.dtype))
    for pair in zip([got, *found], [y, *grads[:6], grads[7]], strict=True):
        assert_near(*pair)


def test_a_second_derivative_through_an_extension_is_not_a_silent_zero():
    leaves = [each.requires_grad_() for i, each in enumerate(draw()[0]) if i != 6]
    (grad,) = torch.autograd.grad(Wrapper.apply(False, *leaves).sum(), leaves[0], create_graph=True)
    with pytest.raises(NotImplementedError, match="second derivative"):
        grad.square().sum().backward()


def inner_arguments():
    torch.manual_seed(0)
    layer, x = Mamba(6, d_state=5, dt_rank=3, bias=True), torch.randn(2, 11, 6)
    arguments = {"xz": layer.in_proj(x).mT.contiguous(), "A": -layer.A_log.exp(), "D": layer.D}
    arguments |= {"delta_proj_weight": layer.dt_proj.weight, "delta_bias": layer.dt_proj.bias}
    for name in (
        "conv1d.weight",
        "conv1d.bias",
        "x_proj.weight",
        "out_proj.weight",
        "out_proj.bias",
    ):
        arguments[name.replace(".", "_")] = layer.get_parameter(name)
    return arguments, layer, x


def test_the_inner_function_is_the_layer():
    arguments, layer, x = inner_arguments()
    assert_near(mamba_inner_fn(**arguments), layer(x))


@pytest.mark.parametrize("constant", [None, "B", "C"])
def test_the_inner_functions_biases_norms_and_constants(constant):
    a = inner_arguments()[0] | {"dt_rms_weight": torch.rand(12), "b_c_dt_rms_eps": 0.1}
    x, z = a["xz"].chunk(2, 1)
    u = causal_conv1d_fn(x, a["conv1d_weight"][:, 0], a["conv1d_bias"], activation="silu")
    low_rank, *projected = (u.mT @ a["x_proj_weight"].T).split([3, 5, 5], -1)
    delta = functional.rms_norm(low_rank @ a["delta_proj_weight"].T, [12], a["dt_rms_weight"], 0.1)
    matrices = []
    for letter, series, first in zip("BC", projected, (3, 8), strict=True):
        if letter == constant:
            a[letter], weight = torch.randn(12, 5), a["x_proj_weight"]
            a["x_proj_weight"] = torch.cat([weight[:first], weight[first + 5 :]])
            matrices.append(a[letter])
        else:
            bias, weight = a[f"{letter}_proj_bias"], a[f"{letter.lower()}_rms_weight"] = (
                torch.randn(2, 5)
            )
            matrices.append(functional.rms_norm(series + bias, [5], weight, 0.1).mT)
    y = selective_scan_ref(u, delta.mT, a["A"], *matrices, a["D"], z, a["delta_bias"], True)
    assert_near(mamba_inner_fn(**a), y.mT @ a["out_proj_weight"].T + a["out_proj_bias"])


@pytest.mark.parametrize(
    "changes",
    [
        {"xz": torch.ones(2, 12, 11)},
        {"x_proj_weight": torch.ones(12, 12)},
        {"conv1d_weight": torch.ones(12, 4)},
        {"out_proj_bias": torch.ones(1)},
        {"B_proj_bias": torch.ones(5), "B": torch.ones(12, 5)},
    ],
)
def test_a_bad_argument_of_the_inner_function_is_named(changes):
    with pytest.raises(ValueError, match=f"^{next(iter(changes))} "):
        mamba_inner_fn(**inner_arguments()[0] | changes)


def test_each_documents_last_inputs():
    x = torch.arange(1.0, 9)[:, None] * torch.tensor([1, -1])
    states = causal_conv1d_varlen_states(x, torch.tensor([0, 2, 2, 7], dtype=torch.int32), 3)
    assert states[:, 0].tolist() == [[0, 1, 2], [0, 0, 0], [5, 6, 7]]
    assert torch.equal(states[:, 1], -states[:, 0])
    with pytest.raises(ValueError, match="cu_seqlens"):
        causal_conv1d_varlen_states(x, torch.tensor([0, 9]), 3)
