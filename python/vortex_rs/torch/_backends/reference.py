"""The definitions of the scan and the convolution, in plain torch, one step at a time."""

import torch
from torch import Tensor
from torch.nn import functional

from vortex_rs.torch._tensors import state_dtype


def scan(
    u: Tensor,
    delta: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None,
    z: Tensor | None,
    delta_bias: Tensor | None,
    initial_state: Tensor | None,
    reset: Tensor | None,
    mask: Tensor | None,
    delta_softplus: bool,
    scale_input: bool,
) -> tuple[Tensor, Tensor]:
    """B and C are (batch, length, groups, n)."""
    given, dtype, (batch, _, dim) = u.dtype, state_dtype(u), u.shape
    u, dt, B, C = (_unmasked(series.to(dtype), mask) for series in (u, delta, B, C))
    if delta_bias is not None:
        dt = dt + delta_bias.to(dtype)
    if delta_softplus:
        # The default threshold is too low for float64.
        dt = functional.softplus(dt, threshold=40)
    # A masked step then multiplies the state by 1 and adds 0.
    dt, A = _unmasked(dt, mask), A.to(dtype)
    drive = dt * u if scale_input else u
    h = (
        u.new_zeros(batch, *A.shape)
        if initial_state is None
        else initial_state.to(dtype, copy=True)
    )
    resets, ys = _resets(reset, mask), []

    series = (each.unbind(1) for each in (dt[..., None], drive[..., None], B, C))
    for t, (dt_t, drive_t, B_t, C_t) in enumerate(zip(*series, strict=True)):
        if resets is not None:
            h = torch.where(resets[:, t, None, None], 0, h)
        h = torch.exp(dt_t * A) * h + _per_channel(B_t, dim) * drive_t
        ys.append((_per_channel(C_t, dim) * h).sum(-1))

    y = torch.stack(ys, 1) if ys else u
    if D is not None:
        y = y + D.to(dtype) * u
    if z is not None:
        y = y * functional.silu(_unmasked(z.to(dtype), mask))
    return _unmasked(y, mask).to(given), h


def conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    initial_state: Tensor | None,
    reset: Tensor | None,
    mask: Tensor | None,
    silu: bool,
) -> tuple[Tensor, Tensor]:
    given, dtype, (dim, width) = x.dtype, state_dtype(x), weight.shape
    x, weight = _unmasked(x.to(dtype), mask), weight.to(dtype)
    history = x.new_zeros(len(x), dim, width - 1)
    if initial_state is not None:
        history = initial_state.to(dtype, copy=True)
    resets, ys = _resets(reset, mask), []

    for t, x_t in enumerate(x[..., None].unbind(1)):
        if resets is not None:
            history = torch.where(resets[:, t, None, None], 0, history)
        window = torch.cat([history, x_t], -1)
        ys.append((weight * window).sum(-1))
        moved = window[..., 1:]
        history = moved if mask is None else torch.where(mask[:, t, None, None], moved, history)

    y = torch.stack(ys, 1) if ys else x
    if bias is not None:
        y = y + bias.to(dtype)
    return _unmasked(functional.silu(y) if silu else y, mask).to(given), history.to(given)


def _unmasked(series: Tensor, mask: Tensor | None) -> Tensor:
    """Zero on masked steps, even where they hold NaN, and so is the gradient."""
    if mask is None:
        return series
    return torch.where(mask.reshape(*mask.shape, *[1] * (series.ndim - 2)), series, 0)


def _resets(reset: Tensor | None, mask: Tensor | None) -> Tensor | None:
    return reset if reset is None or mask is None else reset & mask


def _per_channel(grouped: Tensor, dim: int) -> Tensor:
    groups = grouped.shape[1]
    return grouped if groups == 1 else grouped.repeat_interleave(dim // groups, 1)
