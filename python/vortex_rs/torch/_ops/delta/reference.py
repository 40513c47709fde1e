"""The definition of the gated delta rule, in plain torch, one step at a time."""

import torch
from torch import Tensor

from vortex_rs.torch._ops.delta.inputs import (
    DeltaInputs,
    DeltaResults,
    DeltaStepInputs,
    DeltaStepResults,
)
from vortex_rs.torch._ops.framework.checks import state_dtype
from vortex_rs.torch._ops.framework.padding import real_resets, unmasked


def scan(given: DeltaInputs) -> DeltaResults:
    q, k, v, g, beta, state = prepare(given)
    resets, ys = real_resets(given.reset, given.mask), []

    series = (q[..., None], k[..., None], v, g.exp()[..., None], beta[..., None])
    for t, (q_t, k_t, v_t, decay, beta_t) in enumerate(
        zip(*(each.unbind(1) for each in series), strict=True)
    ):
        if resets is not None:
            state = torch.where(resets[:, t, None, None, None], 0, state)
        state = decay * state
        update = beta_t * (v_t - (state * k_t).sum(-2))
        state = state + k_t * update[:, :, None]
        ys.append((state * q_t).sum(-2))

    return DeltaResults(finish(torch.stack(ys, 1) if ys else v, given), state)


def step(x: DeltaStepInputs) -> DeltaStepResults:
    g, beta = (None if each is None else each[:, None] for each in (x.g, x.beta))
    q, k, v = (each[:, None] for each in (x.q, x.k, x.v))
    y, state = scan(
        DeltaInputs(q, k, v, g, beta, x.state, scale=x.scale, normalize_qk=x.normalize_qk)
    )
    return DeltaStepResults(y[:, 0], x.state.copy_(state))


def prepare(given: DeltaInputs) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    """q, k, v, g, beta and the first state, all in the state's dtype, and with a q and a k for each
    head. A masked step has a k and a g of 0, and so leaves the state as it is.
    """
    dtype, (batch, length, heads, value_dim) = state_dtype(given.q), given.v.shape
    g = given.v.new_zeros(batch, length, heads, 1) if given.g is None else given.g
    beta = given.v.new_ones(batch, length, heads) if given.beta is None else given.beta
    series = (given.q, given.k, given.v, g, beta)
    q, k, v, g, beta = (unmasked(each.to(dtype), given.mask) for each in series)
    if given.normalize_qk:
        q, k = (x * torch.rsqrt(x.square().sum(-1, keepdim=True) + 1e-6) for x in (q, k))
    if heads != q.shape[2]:
        q, k = (x.repeat_interleave(heads // x.shape[2], 2) for x in (q, k))
    if given.initial_state is None:
        state = q.new_zeros(batch, heads, q.shape[3], value_dim)
    else:
        state = given.initial_state.to(dtype, copy=True)
    return q, k, v, g, beta, state


def finish(y: Tensor, given: DeltaInputs) -> Tensor:
    """Applies the scale and the mask."""
    return unmasked(y * given.scale, given.mask).to(given.q.dtype).contiguous()
