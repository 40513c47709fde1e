"""The definition of Mamba-2's scan, in plain torch, one step at a time."""

import torch
from torch import Tensor
from torch.nn import functional

from vortex_rs.torch._ops.framework.checks import state_dtype
from vortex_rs.torch._ops.framework.padding import real_resets, unmasked
from vortex_rs.torch._ops.scan import reference as selective
from vortex_rs.torch._ops.ssd.inputs import (
    SsdInputs,
    SsdResults,
    SsdStepInputs,
    SsdStepResults,
    as_scan_step,
)


def scan(given: SsdInputs) -> SsdResults:
    x, dt, A, B, C, state = prepare(given)
    B, C = (each.repeat_interleave(x.shape[2] // each.shape[2], 2) for each in (B, C))
    resets, ys = real_resets(given.reset, given.mask), []

    series = (torch.exp(dt * A)[..., None, None], (dt[..., None] * x)[..., None], B, C)
    for t, (decay, drive, B_t, C_t) in enumerate(zip(*(s.unbind(1) for s in series), strict=True)):
        if resets is not None:
            state = torch.where(resets[:, t, None, None, None], 0, state)
        state = decay * state + drive * B_t[:, :, None]
        ys.append((state * C_t[:, :, None]).sum(-1))

    return SsdResults(finish(torch.stack(ys, 1) if ys else x, x, given), state)


def step(x: SsdStepInputs) -> SsdStepResults:
    return SsdStepResults(*selective.step(as_scan_step(x)))


def prepare(given: SsdInputs) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    """x, dt, A, B, C and the first state, all in the state's dtype. A masked step has a dt of 0,
    and so multiplies the state by 1 and adds 0.
    """
    dtype, (batch, _, heads, head_dim) = state_dtype(given.x), given.x.shape
    series = (given.x, given.dt, given.B, given.C)
    x, dt, B, C = (unmasked(each.to(dtype), given.mask) for each in series)
    if given.dt_bias is not None:
        dt = dt + given.dt_bias.to(dtype)
    if given.dt_softplus:
        # The default threshold is too low for float64.
        dt = functional.softplus(dt, threshold=40)
    dt = unmasked(dt.clamp(given.dt_min, given.dt_max), given.mask)
    if given.initial_state is None:
        state = x.new_zeros(batch, heads, head_dim, B.shape[3])
    else:
        state = given.initial_state.to(dtype, copy=True)
    return x, dt, given.A.to(dtype), B, C, state


def finish(y: Tensor, x: Tensor, given: SsdInputs) -> Tensor:
    """Adds the skip term D · x to y, and applies the gate and the mask."""
    if given.D is not None:
        y = y + given.D.to(y.dtype) * x
    if given.z is not None:
        y = y * functional.silu(unmasked(given.z.to(y.dtype), given.mask))
    return unmasked(y, given.mask).to(given.x.dtype).contiguous()
