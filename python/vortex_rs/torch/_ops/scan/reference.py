"""The definition of the scan, in plain torch, one step at a time."""

import torch
from torch import Tensor
from torch.nn import functional

from vortex_rs.torch._ops.framework.checks import state_dtype
from vortex_rs.torch._ops.framework.padding import real_resets, unmasked
from vortex_rs.torch._ops.framework.slots import Slots
from vortex_rs.torch._ops.scan.inputs import (
    ScanInputs,
    ScanResults,
    ScanStepInputs,
    ScanStepResults,
    in_mamba_layout,
)


def scan(x: ScanInputs) -> ScanResults:
    dtype, (batch, _, dim) = state_dtype(x.u), x.u.shape
    u, dt, B, C = (unmasked(series.to(dtype), x.mask) for series in (x.u, x.delta, x.B, x.C))
    if x.delta_bias is not None:
        dt = dt + x.delta_bias.to(dtype)
    if x.delta_softplus:
        # The default threshold is too low for float64.
        dt = functional.softplus(dt, threshold=40)
    # A masked step then multiplies the state by 1 and adds 0.
    dt, A = unmasked(dt, x.mask), x.A.to(dtype)
    drive = dt * u if x.scale_input else u
    h = u.new_zeros(batch, *A.shape)
    if x.initial_state is not None:
        h = x.initial_state.to(dtype, copy=True)
    resets, ys = real_resets(x.reset, x.mask), []

    series = (each.unbind(1) for each in (dt[..., None], drive[..., None], B, C))
    for t, (dt_t, drive_t, B_t, C_t) in enumerate(zip(*series, strict=True)):
        if resets is not None:
            h = torch.where(resets[:, t, None, None], 0, h)
        h = torch.exp(dt_t * A) * h + _per_channel(B_t, dim) * drive_t
        ys.append((_per_channel(C_t, dim) * h).sum(-1))

    y = torch.stack(ys, 1) if ys else u
    if x.D is not None:
        y = y + x.D.to(dtype) * u
    if x.z is not None:
        y = y * functional.silu(unmasked(x.z.to(dtype), x.mask))
    return ScanResults(unmasked(y, x.mask).to(x.u.dtype), h)


def scan_as_mamba(x: ScanInputs) -> ScanResults:
    y, final_state = scan(x)
    return ScanResults(in_mamba_layout(y, x), final_state)


def step(x: ScanStepInputs) -> ScanStepResults:
    slots = Slots(x.state, "state_batch_indices", x.state_batch_indices)
    inputs = ScanInputs(
        u=x.x.flatten(1)[:, None],
        delta=x.dt.flatten(1)[:, None],
        A=x.A.flatten(0, 1),
        B=x.B[:, None],
        C=x.C[:, None],
        D=None if x.D is None else x.D.flatten(),
        z=None if x.z is None else x.z.flatten(1)[:, None],
        delta_bias=None if x.dt_bias is None else x.dt_bias.flatten(),
        initial_state=slots.read().flatten(1, 2),
        mask=slots.mask(1),
        delta_softplus=x.dt_softplus,
    )
    y, after = scan(inputs)
    slots.write(after.reshape(*x.x.shape, x.A.shape[2]))
    return ScanStepResults(y.reshape(x.x.shape), x.state)


def _per_channel(grouped: Tensor, dim: int) -> Tensor:
    groups = grouped.shape[1]
    return grouped if groups == 1 else grouped.repeat_interleave(dim // groups, 1)
