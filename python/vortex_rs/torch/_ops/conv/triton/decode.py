"""A few steps of decoding, in place and in one launch."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from vortex_rs.torch._backends.triton import launch as device
from vortex_rs.torch._backends.triton import tiles
from vortex_rs.torch._backends.triton.launch import strided
from vortex_rs.torch._ops.conv.inputs import ConvStepInputs
from vortex_rs.torch._ops.framework.slots import count_slots

# One channel for each thread.
_CHANNELS, _WARPS = 128, 4


class Inputs(NamedTuple):
    # Strided, or None if absent. The weight has a first axis of size 1.
    x: tl.tuple
    state: tl.tuple
    weight: tl.tuple
    bias: tl.tuple
    cache_seqlens: tl.tuple
    indices: tl.tuple
    end: object = None


def step(x: ConvStepInputs, y: Tensor) -> None:
    (batch, length, dim), kept = x.x.shape, x.conv_state.shape[2]
    ring = x.cache_seqlens if kept else None
    tensors = (x.x, x.conv_state, x.weight[None], x.bias, ring, x.conv_state_indices)
    device.launch(
        advance,
        batch * triton.cdiv(dim, _CHANNELS),
        x.x.device,
        Inputs(*map(strided, tensors)),
        strided(y),
        batch,
        count_slots(x.conv_state, "conv_state_indices", x.conv_state_indices),
        length,
        dim,
        kept,
        SILU=x.silu,
        WIDTH=x.weight.shape[1],
        D=_CHANNELS,
        num_warps=_WARPS,
    )


@triton.jit
def _place(x: Inputs, oldest: tl.tensor, rank: tl.tensor, kept: int) -> tl.tensor:
    """Where in the state the input that is `rank` after the oldest lies."""
    return rank if x.cache_seqlens is None else (oldest + rank) % kept


@triton.jit(do_not_specialize=["batch", "slots", "length", "kept"])
def advance(
    x: Inputs,
    y: tl.tuple,
    batch: int,
    slots: int,
    length: int,
    dim: int,
    kept: int,
    SILU: tl.constexpr,
    WIDTH: tl.constexpr,
    D: tl.constexpr,
) -> None:
    task, blocks = tl.program_id(0).to(tl.int64), (dim + D - 1) // D
    sequence, d = task // blocks, task % blocks * D + tl.arange(0, D)
    # Triton's interpreter cannot broadcast the result of comparing two scalars.
    zero = d * 0
    slot = tiles.slot(x.indices, sequence, batch, slots) + zero
    live = (d < dim) & (slot >= 0) & (slot < slots)
    oldest = zero
    if x.cache_seqlens is not None:
        # Triton's remainder has the sign of the dividend.
        oldest += tl.load(x.cache_seqlens[0] + sequence * x.cache_seqlens[1]) % kept + kept

    # Triton 3.6's interpreter has no `range` up to an argument.
    bias, t = tiles.per_channel(x.bias, d, live), task * 0
    while t < length:
        total = bias
        for lag in range(WIDTH):
            step = zero + t - lag
            new = tiles.load(x.x, sequence, step, d, live & (step >= 0))
            old = tiles.load(
                x.state, slot, d, _place(x, oldest, kept + step, kept), live & (step < 0)
            )
            tap = tiles.load(x.weight, 0, d, zero + WIDTH - 1 - lag, live).to(tl.float32)
            total += tap * (new.to(tl.float32) + old.to(tl.float32))
        if SILU:
            total *= tiles.sigmoid(total)
        tiles.store(y, sequence, zero + t, d, tiles.unless_absent(total, slot, slots), d < dim)
        t += 1

    # In a ring the inputs that stay do not move.
    if x.cache_seqlens is None:
        rank = task * 0 + length
        while rank < kept:
            staying = tiles.load(x.state, slot, d, zero + rank, live)
            tl.debug_barrier()
            tiles.store(x.state, slot, d, zero + rank - length, staying, live)
            rank += 1
    tl.debug_barrier()
    t = task * 0 + tl.maximum(length - kept, 0)
    while t < length:
        arriving = tiles.load(x.x, sequence, zero + t, d, live).to(tl.float32)
        at = _place(x, oldest + length, zero + kept - length + t, kept)
        tiles.store(x.state, slot, d, at, arriving, live)
        t += 1
