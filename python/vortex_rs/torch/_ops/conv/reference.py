"""The definition of the convolution, in plain torch, one step at a time."""

import torch
from torch.nn import functional

from vortex_rs.torch._ops.conv.inputs import (
    ConvInputs,
    ConvResults,
    ConvStepInputs,
    ConvStepResults,
)
from vortex_rs.torch._ops.framework.checks import state_dtype
from vortex_rs.torch._ops.framework.padding import real_resets, unmasked
from vortex_rs.torch._ops.framework.slots import Slots


def conv(x: ConvInputs) -> ConvResults:
    dtype, (dim, width), mask = state_dtype(x.x), x.weight.shape, x.mask
    series, weight = unmasked(x.x.to(dtype), mask), x.weight.to(dtype)
    history = series.new_zeros(series.shape[0], dim, width - 1)
    if x.initial_state is not None:
        history = x.initial_state.to(dtype, copy=True)
    resets, ys = real_resets(x.reset, mask), []

    for t, x_t in enumerate(series[..., None].unbind(1)):
        if resets is not None:
            history = torch.where(resets[:, t, None, None], 0, history)
        window = torch.cat([history, x_t], -1)
        ys.append((weight * window).sum(-1))
        moved = window[..., 1:]
        history = moved if mask is None else torch.where(mask[:, t, None, None], moved, history)

    y = torch.stack(ys, 1) if ys else series
    if x.bias is not None:
        y = y + x.bias.to(dtype)
    y = unmasked(functional.silu(y) if x.silu else y, mask)
    return ConvResults(y.to(x.x.dtype), history.to(x.x.dtype))


def step(x: ConvStepInputs) -> ConvStepResults:
    slots = Slots(x.conv_state, "conv_state_indices", x.conv_state_indices)
    length, kept, width = x.x.shape[1], x.conv_state.shape[2], x.weight.shape[1]
    state, ring = slots.read(), None
    if x.cache_seqlens is not None and kept:
        ring = x.cache_seqlens[:, None, None] + torch.arange(kept, device=x.x.device)
        ring = ring.expand_as(state)
        state = state.gather(2, ring % kept)
    history = state[..., kept - width + 1 :]
    y, _ = conv(ConvInputs(x.x, x.weight, x.bias, history, mask=slots.mask(length), silu=x.silu))
    state = torch.cat([state, x.x.mT.to(state)], -1)[..., length:]
    slots.write(state if ring is None else state.scatter(2, (ring + length) % kept, state))
    return ConvStepResults(y, x.conv_state)
