"""The `*_ref` functions and `ssd_minimal` agree with the kernels, and call none."""

import pytest
import torch
from torch.nn import functional

from tests.checks import assert_all_near, assert_near
from vortex_rs import _native, mamba
from vortex_rs.mamba import compat


def draw(*shapes):
    return [torch.randn(shape) for shape in shapes]


@pytest.fixture
def agree(monkeypatch):
    torch.manual_seed(0)

    def check(want, reference):
        with monkeypatch.context() as patch:
            for name in dir(_native):
                if name.endswith(("_forward", "_backward", "_step")) or name == "multiply":
                    patch.delattr(_native, name)
            assert_all_near(reference(), want)

    return check


def test_a_first_generation_layer(agree):
    given = draw((2, 12, 9), (6, 1, 4), (6,), (8, 6), (6, 2), (5, 6), (5,))
    given.append(-torch.rand(6, 3))
    agree(compat.mamba_inner_fn(*given), lambda: compat.mamba_inner_ref(*given))


def test_the_steps(agree):
    state, x, dt, B, C, taps = draw((2, 6, 4), (2, 6), (2, 6), (2, 4), (2, 4), (6, 4))
    for function, reference, order in (
        (
            mamba.selective_state_update,
            compat.selective_state_update_ref,
            lambda state: (state, x, dt.abs(), -taps.abs(), B, C),
        ),
        (
            mamba.causal_conv1d_update,
            compat.causal_conv1d_update_ref,
            lambda state: (x, state, taps, None, "silu"),
        ),
    ):
        one, other = state.clone(), state.clone()
        agree((function(*order(one)), one), lambda: (reference(*order(other)), other))  # noqa: B023


def test_the_convolution(agree):
    x, taps, bias, first = draw((2, 6, 9), (6, 4), (6,), (2, 6, 3))
    want = mamba.causal_conv1d_fn(x, taps, bias, None, first, True, None, "silu")
    agree(want, lambda: compat.causal_conv1d_ref(x, taps, bias, first, True, None, "silu"))
    given = x[0].T, torch.tensor([0, 2, 2, 8]), 3
    want = compat.causal_conv1d_varlen_states(*given)
    agree(want, lambda: compat.causal_conv1d_varlen_states_ref(*given))


def ssd_arguments():
    x, z, B, C, D, bias = draw(*[(2, 11, 4, 3)] * 2, *[(2, 11, 2, 5)] * 2, (4,), (4,))
    return x, torch.rand(2, 11, 4), -torch.rand(4), B, C, D, z, bias


def test_mamba2s_scan(agree):
    *given, D, z, bias = ssd_arguments()
    want = mamba.mamba_chunk_scan_combined(*given, 4, D, z, bias, dt_softplus=True)
    agree(want, lambda: compat.ssd_chunk_scan_combined_ref(*given, 4, D, z, bias, True))
    agree(want, lambda: compat.ssd_selective_scan(*given, D, z, bias, True))


@pytest.mark.parametrize("block_len", [1, 4, 64])
def test_ssd_minimal(agree, block_len):
    (x, dt, A, B, C, *_), first = ssd_arguments(), torch.randn(2, 4, 3, 5)
    options = {"initial_states": first, "return_final_states": True}
    want = mamba.mamba_chunk_scan_combined(x, dt, A, B, C, 4, **options)
    given = x * dt[..., None], A * dt, B, C, block_len, first[:, None]
    agree(want, lambda: compat.ssd_minimal_discrete(*given))


def test_the_three_stages(agree):
    x, dt, A, B, C, D, z, _ = ssd_arguments()
    want = mamba.mamba_chunk_scan_combined(x, dt, A, B, C, 4, D, z, return_final_states=True)

    def stages():
        steps = functional.pad(dt.mT, (0, 1)).view(2, 4, 3, 4)
        sums = (steps * A[:, None, None]).cumsum(-1)
        added = compat.chunk_state_ref(B, x, steps, sums)
        before, last = compat.state_passing_ref(added.flatten(3), sums[..., -1])
        y = compat.chunk_scan_ref(B, C, x, steps, sums, before.view(added.shape), D, z)
        return y, last.view(2, 4, 3, 5)

    agree(want, stages)


def test_a_second_generation_layer(agree):
    zxbcdt, taps, bias, dt_bias, D, norm = draw((2, 9, 48), (32, 4), (32,), (4,), (4, 3), (12,))
    given, limit = (zxbcdt, taps, bias, dt_bias, A := -torch.rand(4), D, 4), (0.2, 0.9)
    want = mamba.mamba_split_conv1d_scan_combined(*given, dt_limit=limit, rmsnorm_weight=norm)
    agree(want, lambda: compat.mamba_split_conv1d_scan_ref(*given, limit, "silu", norm))
    z, xBC, dt = zxbcdt.split([12, 32, 4], 2)
    want = mamba.mamba_split_conv1d_scan_combined(*given, ngroups=2)
    given = xBC, taps, bias, dt, A, 4, D, z, dt_bias, True
    agree(want, lambda: compat.mamba_conv1d_scan_ref(*given, ngroups=2))


def test_the_gated_norm(agree):
    x, residual, weight = draw((3, 8), (3, 8), (8,))
    want = compat.rmsnorm_fn(x, weight, None, residual, 0.1, 4, False)
    agree(want, lambda: compat.gated_rms_norm_ref(x, weight, None, residual, 0.1, 4, False, True))


@pytest.mark.parametrize("name", ["rms_norm", "layer_norm"])
def test_the_norms_of_a_sum(agree, name):
    function, reference = (getattr(compat, f"{name}_{kind}") for kind in ("fn", "ref"))
    x, residual, weight = draw((3, 8), (3, 8), (8,))
    given, options = (x, weight, None, residual), {"dropout_p": 0.5, "prenorm": True}
    y, total, mask, _ = function(*given, **options, return_dropout_mask=True)
    agree((y, total), lambda: reference(*given, **options, dropout_mask=mask))


def test_the_norms_of_mamba_ssm_1_keep_their_order_of_arguments():
    x, residual, weight = draw((3, 8), (3, 8), (8,))
    given = x, weight, None, residual
    want = compat.rms_norm_fn(*given, eps=0.1, prenorm=True)
    assert_all_near(compat.rms_norm_fn_v1(*given, True, False, 0.1), want)
    assert_all_near(compat.layer_norm_fn_v1(*given, 0.1, True, False, True), want)
    assert_all_near(compat.rms_norm_ref_v1(*given, 0.1, True), want)
    assert_near(compat.rms_norm_fn_v1(*given, eps=0.1, rowscale=torch.ones(3)), want[0])
