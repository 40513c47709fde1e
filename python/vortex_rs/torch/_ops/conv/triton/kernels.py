"""The causal convolution's kernels. Each program takes a tile of steps by channels.

Steps are numbered by rank: the real ones from 0 in order, and then the masked ones. The initial
state holds the ranks below 0, so padding needs no further thought.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from vortex_rs.torch._backends.triton import tiles


class Inputs(NamedTuple):
    # Strided, or None if absent.
    x: tl.tuple
    weight: tl.tuple
    bias: tl.tuple
    initial_state: tl.tuple
    # With a mask: (batch, length), the step of each rank, and (batch,), the count of real steps.
    order: tl.tensor
    count: tl.tensor
    # With resets: (batch, length), the lowest rank that each rank can see.
    horizon: tl.tensor
    end: object = None


class Place(NamedTuple):
    sequence: tl.tensor
    # The index of the tile along time.
    tile: tl.tensor
    # (1, D)
    d: tl.tensor
    d_live: tl.tensor
    length: tl.tensor
    count: tl.tensor


@triton.jit
def _place(x: Inputs, length: int, dim: int, per_sequence: int, D: tl.constexpr) -> Place:
    task, blocks = tl.program_id(0).to(tl.int64), (dim + D - 1) // D
    sequence, d = task // blocks // per_sequence, task % blocks * D + tl.arange(0, D)[None, :]
    count = length + sequence * 0 if x.count is None else tl.load(x.count + sequence)
    return Place(sequence, task // blocks % per_sequence, d, d < dim, length + sequence * 0, count)


@triton.jit
def _step(x: Inputs, at: Place, rank: tl.tensor) -> tl.tensor:
    if x.order is not None:
        rank = tl.load(
            x.order + at.sequence * at.length + rank, (rank >= 0) & (rank < at.length), 0
        )
    return rank


@triton.jit
def _sees(x: Inputs, at: Place, rank: tl.tensor, earlier: tl.tensor) -> tl.tensor:
    """Whether `rank` is real, and no reset hides `earlier` from it."""
    live = (rank >= 0) & (rank < at.count)
    if x.horizon is not None:
        live &= tl.load(x.horizon + at.sequence * at.length + rank, live, 0) <= earlier
    return live


@triton.jit
def _input(
    x: Inputs, at: Place, rank: tl.tensor, live: tl.tensor, WIDTH: tl.constexpr
) -> tl.tensor:
    live &= at.d_live
    found = tiles.load(x.x, at.sequence, _step(x, at, rank), at.d, live & (rank >= 0))
    found = found.to(tl.float32)
    if x.initial_state is not None:
        past = tiles.load(x.initial_state, at.sequence, at.d, rank + (WIDTH - 1), live & (rank < 0))
        found += past.to(tl.float32)
    return found


@triton.jit
def _tap(x: Inputs, at: Place, lag: int, WIDTH: tl.constexpr) -> tl.tensor:
    return tiles.load(x.weight, 0, at.d, WIDTH - 1 - lag, at.d_live).to(tl.float32)


@triton.jit
def _sum(x: Inputs, at: Place, rank: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    total = tiles.per_channel(x.bias, at.d, at.d_live) + tl.full(rank.shape, 0.0, tl.float32)
    for lag in range(WIDTH):
        seen = _input(x, at, rank - lag, _sees(x, at, rank, rank - lag), WIDTH)
        total += _tap(x, at, lag, WIDTH) * seen
    return total


@triton.jit
def _in_final_state(x: Inputs, at: Place, rank: tl.tensor, WIDTH: tl.constexpr) -> tl.tuple:
    """Each rank's slot in the final state, whether that exists, and whether no reset clears it."""
    slot = rank - at.count + (WIDTH - 1)
    exists = (slot >= 0) & (rank < at.count)
    last = at.count - 1 + rank * 0
    return slot, exists, exists & ((last < 0) | _sees(x, at, last, rank))


@triton.jit(do_not_specialize=["per_sequence"])
def forward(
    x: Inputs,
    y: tl.tuple,
    final_state: tl.tuple,
    length: int,
    dim: int,
    per_sequence: int,
    SILU: tl.constexpr,
    WIDTH: tl.constexpr,
    T: tl.constexpr,
    D: tl.constexpr,
) -> None:
    at = _place(x, length, dim, per_sequence, D)
    rank = at.tile * T + tl.arange(0, T)[:, None]
    out = _sum(x, at, rank, WIDTH)
    if SILU:
        out *= tiles.sigmoid(out)
    out = tl.where(rank < at.count, out, 0.0)
    tiles.store(y, at.sequence, _step(x, at, rank), at.d, out, (rank < length) & at.d_live)
    if at.tile == 0:
        for first in range(0, WIDTH - 1, T):
            last = at.count - (WIDTH - 1) + first + rank
            slot, exists, kept = _in_final_state(x, at, last, WIDTH)
            values = _input(x, at, last, kept, WIDTH)
            tiles.store(final_state, at.sequence, at.d, slot, values, exists & at.d_live)


@triton.jit(do_not_specialize=["per_sequence"])
def backward(
    x: Inputs,
    grad_y: tl.tuple,
    grad_final_state: tl.tuple,
    grad_x: tl.tuple,
    grad_initial_state: tl.tuple,
    sums: tl.tensor,
    length: int,
    dim: int,
    per_sequence: int,
    SILU: tl.constexpr,
    WIDTH: tl.constexpr,
    T: tl.constexpr,
    D: tl.constexpr,
) -> None:
    """Tiles start early enough to cover the initial state. Each leaves its share of the gradients
    of the taps and then the bias in `sums`, which is (batch · per_sequence, WIDTH + 1, dim).
    """
    at = _place(x, length, dim, per_sequence, D)
    rank = (at.tile - (WIDTH + T - 2) // T) * T + tl.arange(0, T)[:, None]
    exists = (rank > -WIDTH) & (rank < at.count)
    own = _input(x, at, rank, exists, WIDTH)
    slot, _, kept = _in_final_state(x, at, rank, WIDTH)
    total = tiles.load(grad_final_state, at.sequence, at.d, slot, kept & at.d_live).to(tl.float32)
    sums += (at.sequence * per_sequence + at.tile) * (WIDTH + 1) * dim + at.d
    for lag in range(WIDTH):
        later = rank + lag
        live = _sees(x, at, later, rank) & at.d_live
        grad_sum = tiles.load(grad_y, at.sequence, _step(x, at, later), at.d, live).to(tl.float32)
        if SILU:
            before = _sum(x, at, later, WIDTH)
            gate = tiles.sigmoid(before)
            grad_sum = tl.where(live, grad_sum * gate * (1.0 + before * (1.0 - gate)), 0.0)
        total += _tap(x, at, lag, WIDTH) * grad_sum
        grad_tap = tl.sum(tl.where(live, grad_sum * own, 0.0), 0)
        tl.store(sums + (WIDTH - 1 - lag) * dim, grad_tap[None, :], at.d_live)
        if lag == 0:
            tl.store(sums + WIDTH * dim, tl.sum(grad_sum, 0)[None, :], at.d_live)
    inside = (rank >= 0) & (rank < length) & at.d_live
    tiles.store(grad_x, at.sequence, _step(x, at, rank), at.d, total, inside)
    past = exists & (rank < 0) & at.d_live
    tiles.store(grad_initial_state, at.sequence, at.d, rank + (WIDTH - 1), total, past)
