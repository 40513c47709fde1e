"""mamba_ssm's norms, against their formulas in float64."""

import pytest
import torch
from torch.nn import functional

from tests.checks import assert_near
from vortex_rs.mamba import RMSNorm
from vortex_rs.mamba._nn import gated_norm
from vortex_rs.mamba._nn.norm import layer_norm_fn, rms_norm_fn

EPS = 0.1


def formula(x, weight, bias, is_rms, size=None):
    groups = x.unflatten(-1, (-1, size or x.shape[-1]))
    groups = groups if is_rms else groups - groups.mean(-1, keepdim=True)
    y = (groups / (groups.square().mean(-1, keepdim=True) + EPS).sqrt()).flatten(-2)
    return y * weight + (0 if bias is None else bias)


def draw(dtype=torch.float32):
    """Three inputs, and four float32 vectors."""
    torch.manual_seed(0)
    return [*(torch.randn(3, 2, 5, 21) + 1).to(dtype), *torch.randn(4, 21)]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("size", [None, 7])
@pytest.mark.parametrize("gate", [None, "first", "last"])
@pytest.mark.parametrize("has_bias", [False, True])
@pytest.mark.parametrize("is_rms", [False, True])
def test_the_gated_norms(is_rms, has_bias, gate, size, dtype):
    def ours(x, z, weight, bias):
        function = gated_norm.rmsnorm_fn if is_rms else gated_norm.layernorm_fn
        bias, z = bias if has_bias else None, z if gate else None
        return function(x, weight, bias, z, EPS, size, gate == "last")

    def exact(x, z, weight, bias):
        x = x * functional.silu(z) if gate == "first" else x
        y = formula(x, weight, bias if has_bias else None, is_rms, size)
        return y * functional.silu(z) if gate == "last" else y

    x, z, grad, *vectors = draw(dtype)
    given = (x, z, *(each.to(torch.promote_types(dtype, each.dtype)) for each in vectors[:2]))
    got = torch.autograd.functional.vjp(ours, given, grad)
    want = torch.autograd.functional.vjp(exact, tuple(t.double() for t in given), grad.double())
    assert got[0].dtype == dtype
    for pair in zip((got[0], *got[1]), (want[0], *want[1]), strict=True):
        assert_near(*pair)


@pytest.mark.parametrize("kind", [gated_norm.RMSNorm, gated_norm.LayerNorm])
def test_the_gated_layers(kind):
    (x, z, *_), layer, is_rms = draw(), kind(21, EPS, 7, False), kind is gated_norm.RMSNorm
    assert list(layer.state_dict()) == ["weight", "bias"][: 2 - is_rms]
    assert_near(layer(x, z), formula(x * functional.silu(z), 1, None, is_rms, 7))


@pytest.mark.parametrize(("function", "is_rms"), [(layer_norm_fn, False), (rms_norm_fn, True)])
def test_every_term_of_the_sum(function, is_rms):
    x, residual, x1, *vectors = draw()
    scale = torch.rand(2, 5)
    y, y1, total, kept, kept1 = function(
        *(x, *vectors[:2], residual, x1, *vectors[2:], EPS, 0.25, scale),
        prenorm=True,
        return_dropout_mask=True,
    )
    assert not torch.equal(kept, kept1) and 0.65 < kept.float().mean() < 0.85
    want = ((x * scale[..., None] * kept + x1 * kept1) / 0.75 + residual).double()
    assert_near(total, want)
    assert_near(y, formula(want, *vectors[:2], is_rms))
    assert_near(y1, formula(want, *vectors[2:], is_rms))


@pytest.mark.parametrize(
    ("residual", "in_fp32", "want"),
    [
        (None, False, torch.bfloat16),
        (None, True, torch.float32),
        (torch.float32, False, torch.float32),
        (torch.bfloat16, True, torch.bfloat16),
    ],
)
def test_the_dtype_of_the_sum(residual, in_fp32, want):
    x, other, *_ = draw(torch.bfloat16)
    y, total = RMSNorm(21, EPS)(x, residual and other.to(residual), True, in_fp32)
    assert (y.dtype, total.dtype) == (torch.bfloat16, want)
    assert_near(y, formula(x.double() + (other if residual else 0), 1, None, True))


def test_dropout_applies_only_in_training():
    layer, x = RMSNorm(21, dropout_p=0.5), draw()[0]
    assert (layer(x) == 0).any()
    assert torch.equal(layer.eval()(x), RMSNorm(21)(x))


@pytest.mark.parametrize(
    ("function", "changes"),
    [
        (layer_norm_fn, {"weight": torch.ones(20)}),
        (layer_norm_fn, {"residual": torch.ones(5, 21)}),
        (layer_norm_fn, {"bias1": torch.ones(21)}),
        (layer_norm_fn, {"rowscale": torch.ones(5)}),
        (layer_norm_fn, {"dropout_p": 1.0}),
        (layer_norm_fn, {"x": torch.ones(())}),
        (gated_norm.rmsnorm_fn, {"z": torch.ones(5, 2, 21)}),
        (gated_norm.rmsnorm_fn, {"group_size": 4}),
    ],
)
def test_a_bad_argument_is_named(function, changes):
    with pytest.raises(ValueError, match=f"^{next(iter(changes))} "):
        function(**{"x": draw()[0], "weight": torch.ones(21), "bias": None} | changes)
