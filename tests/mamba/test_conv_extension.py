"""`causal_conv1d_cuda`, called as each release of `causal_conv1d` calls it."""

import pytest
import torch

from tests.checks import assert_all_near, assert_near
from vortex_rs.mamba import causal_conv1d_fn, causal_conv1d_update
from vortex_rs.mamba.compat import causal_conv1d_cuda_bwd as bwd
from vortex_rs.mamba.compat import causal_conv1d_cuda_fwd as fwd
from vortex_rs.mamba.compat import causal_conv1d_cuda_update as update
from vortex_rs.torch import use_backend

SEQ_IDX = torch.tensor([[0] * 4 + [1] * 5] * 2, dtype=torch.int32)


def draw():
    """x, weight, bias and the initial states; and the gradients of y and the final states."""
    torch.manual_seed(0)
    tensors = [torch.randn(shape) for shape in ((2, 5, 9), (5, 4), (5,), (2, 5, 3))]
    return tensors, (torch.randn(2, 5, 9), torch.randn(2, 5, 3))


def by_autograd(tensors, grads, seq_idx=None):
    leaves = [each.clone().requires_grad_() for each in tensors]
    first = leaves[3] if len(leaves) > 3 else None
    results = causal_conv1d_fn(*leaves[:3], seq_idx, first, True, activation="silu")[: len(grads)]
    return results, torch.autograd.grad(results, leaves, grads)


@pytest.mark.parametrize("seq_idx", [(), (SEQ_IDX,)], ids=["1.0", "1.1"])
def test_the_first_releases(seq_idx):
    (*given, _), (dout, _) = draw()
    (y,), want = by_autograd(given, [dout], *seq_idx)
    assert_near(fwd(*given, *seq_idx, True), y)
    assert_near(causal_conv1d_fn(*given, *seq_idx, "silu"), y)
    dxz = torch.zeros(2, 10, 9)
    found = bwd(*given, dout, *seq_idx, dxz[:, :5], True)
    assert_all_near([dxz[:, :5], *found[1:]], want)
    assert found[0].data_ptr() == dxz.data_ptr() and not dxz[:, 5:].any()
    assert bwd(*given[:2], None, dout, *seq_idx, None, False)[2] is None


def test_1_2_has_states():
    tensors, (dout, dfinal) = draw()
    results, want = by_autograd(tensors, [dout, dfinal])
    (*given, first), final = tensors, torch.empty(2, 5, 3)
    assert_all_near([fwd(*given, None, first, final, True), final], results)
    assert_all_near(bwd(*given, dout, None, first, dfinal, None, True, True), want)
    assert bwd(*given, dout, None, first, dfinal, None, False, True)[3] is None


@torch.library.custom_op("tests::conv_bwd", mutates_args={"grads"})
def inside_an_operator(given: list[torch.Tensor], grads: list[torch.Tensor]) -> None:
    x, weight, bias, first, dout, dfinal = given
    assert bwd(x, weight, bias, dout, None, first, dfinal, *grads, True) is None


def test_1_5_1_fills_the_callers_tensors():
    tensors, given = draw()
    results, want = by_autograd(tensors, given)
    found = [torch.empty_like(each) for each in results]
    assert fwd(*tensors[:3], None, tensors[3], *found, True) is None
    assert_all_near(found, results)
    inside_an_operator([*tensors, *given], grads := [torch.zeros_like(each) for each in tensors])
    assert_all_near(grads, want)


def test_the_backward_pass_on_every_backend(backend):
    tensors, (dout, dfinal) = draw()
    *given, first, dout_there, dfinal_there = map(backend.put, [*tensors, dout, dfinal])
    with use_backend(backend.name):
        found = bwd(*given, dout_there, None, first, dfinal_there, None, True, True)
    assert_all_near(found, by_autograd(tensors, [dout, dfinal])[1])


def test_every_form_of_the_update():
    (x, weight, bias, state), _ = draw()
    want = causal_conv1d_update(x, after := state.clone(), weight, bias, "silu")
    for later in ((True,), (True, None), (True, None, None), (out := 0 * x, True, None, None)):
        y = update(x, own := state.clone(), weight, bias, *later)
        assert_all_near([out if y is None else y, own], [want, after])


def test_an_unknown_form_is_refused():
    with pytest.raises(TypeError, match="causal_conv1d_fwd got 3 further arguments"):
        fwd(*draw()[0][:3], None, None, True)
