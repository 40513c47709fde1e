"""What the scan's kernels share: a program's place, its inputs, and one step of the recurrence.

A program takes one sequence, one segment of time and 32 channels. Each thread keeps one channel's
states in registers, as a column of an (N, 32) tensor. Series are loaded a (32, T) tile at a time,
along whichever axis is contiguous, and then taken apart into steps.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from vortex_rs.torch._backends.triton import tiles

CHANNELS = tl.constexpr(32)
# The steps in a tile.
TILE = tl.constexpr(8)
# The floats in the least that the cache fetches.
_SECTOR = tl.constexpr(8)


class Inputs(NamedTuple):
    # Strided, or None if absent. A is (1, dim, n).
    u: tl.tuple
    delta: tl.tuple
    z: tl.tuple
    A: tl.tuple
    D: tl.tuple
    delta_bias: tl.tuple
    # Contiguous. B and C are float32 (batch, groups, whole tiles of steps, N), with zeros on masked
    # and spare steps. The flags are (batch, length), and no masked step has a reset.
    B: tl.tensor
    C: tl.tensor
    mask: tl.tensor
    reset: tl.tensor
    end: object = None


class Sizes(NamedTuple):
    dim: int
    # The channels that share a group of B, a group of C, and both.
    per_b: int
    per_c: int
    per_group: int


class Place(NamedTuple):
    sequence: tl.tensor
    segment: tl.tensor
    segments: tl.tensor
    # The segment's steps.
    start: tl.tensor
    end: tl.tensor
    # (32, 1), for tiles.
    d: tl.tensor
    d_live: tl.tensor
    # For states: the first channel, how many exist from it on, and 0 to N · 32.
    first: tl.tensor
    width: tl.tensor
    flat: tl.tensor
    n: tl.tensor
    one: tl.tensor
    # Step 0 of this sequence in B, C and the flags.
    B: tl.tensor
    C: tl.tensor
    flags: tl.tensor


@triton.jit
def place(
    task: tl.tensor,
    x: Inputs,
    sizes: Sizes,
    length: int,
    span: int,
    n: int,
    one: int,
    N: tl.constexpr,
    CHUNK: tl.constexpr,
) -> Place:
    """`span` is the chunks in a segment.

    `one` is 1, but the compiler must not know. It would see that states are contiguous and tiles
    aligned, and use vector loads, which spread a channel over several threads.
    """
    per_group = (sizes.per_group + CHANNELS - 1) // CHANNELS
    blocks, chunks = sizes.dim // sizes.per_group * per_group, (length + CHUNK - 1) // CHUNK
    segments = tl.maximum((chunks + span - 1) // span, 1)
    block, segment = task % blocks, task // blocks % segments
    sequence = (task // blocks // segments).to(tl.int64)
    first = block // per_group * sizes.per_group
    within = block % per_group * CHANNELS
    lane, width = tl.arange(0, CHANNELS)[:, None], sizes.per_group - within
    start, rows = segment * span * CHUNK, (length + TILE - 1) // TILE * TILE
    return Place(
        sequence,
        segment,
        segments,
        start,
        tl.minimum(start + span * CHUNK, length),
        (first + within + (one - 1) + lane).to(tl.int64),
        lane < width,
        first + within,
        width,
        tl.arange(0, N * CHANNELS),
        n,
        one,
        x.B + (sequence * (sizes.dim // sizes.per_b) + first // sizes.per_b) * rows * N,
        x.C + (sequence * (sizes.dim // sizes.per_c) + first // sizes.per_c) * rows * N,
        sequence * length,
    )


@triton.jit
def anew(at: Place, now: tl.tensor) -> Place:
    """The same place, seeming to depend on the step, `now`. The compiler would otherwise work out
    every address and mask once, and hold them all in registers for the whole run.
    """
    one = at.one + (now & (at.one - 1))
    return Place(
        at.sequence * one,
        at.segment,
        at.segments,
        at.start,
        at.end * one,
        at.d,
        at.d_live,
        at.first,
        at.width,
        at.flat,
        at.n * one,
        one,
        at.B,
        at.C,
        at.flags,
    )


@triton.jit
def load_state(tensor: tl.tuple, index: tl.tensor, at: Place, now: tl.tensor) -> tl.tensor:
    if tensor is None:
        flat = tl.full(at.flat.shape, 0.0, tl.float32)
    else:
        pointers, live = _states(tensor, index, at, now)
        flat = tl.load(pointers, live, 0.0).to(tl.float32)
    return flat.reshape(at.flat.shape[0] // CHANNELS, CHANNELS)


@triton.jit
def store_state(
    tensor: tl.tuple, index: tl.tensor, at: Place, now: tl.tensor, state: tl.tensor
) -> None:
    if tensor is not None:
        pointers, live = _states(tensor, index, at, now)
        tl.store(pointers, state.reshape(at.flat.shape), live)


@triton.jit
def _states(tensor: tl.tuple, index: tl.tensor, at: Place, now: tl.tensor) -> tl.tuple:
    """The address of each state in `tensor[index]`, and whether it exists.

    They are flat, because Triton's releases differ on which of two axes to spread over a warp.
    """
    at = anew(at, now)
    k, lane = at.flat // CHANNELS, at.flat % CHANNELS * at.one
    channel = tensor[0] + index * tensor[1] + (at.first + lane).to(tl.int64) * tensor[2]
    live = k < tl.where(lane < at.width, at.n, 0)
    return channel + k * (at.one.to(tl.int64) * tensor[3]), live


@triton.jit
def rates(x: Inputs, at: Place) -> tl.tensor:
    """A·log2(e), so that a decay is a power of two."""
    return load_state(x.A, 0, at, at.start) * tiles.LOG2_E


@triton.jit
def tile_at(x: Inputs, at: Place, first: tl.tensor, T: tl.constexpr) -> tl.tuple:
    """Which elements of a tile exist, and which of those are not masked."""
    t = tl.multiple_of(first, T) + tl.arange(0, T)[None, :]
    inside = (t >= at.start) & (t < at.end)
    real = inside
    if x.mask is not None:
        real = tl.load(x.mask + at.flags + t, inside, 0) != 0
    return inside & at.d_live, real & at.d_live


@triton.jit
def fetch(x: Inputs, at: Place, series: tl.tuple, first: tl.tensor, T: tl.constexpr) -> tl.tuple:
    """One tile of each series. Kernels ask a tile early, so that memory works while they do."""
    real, found = tile_at(x, at, first, T)[1], ()
    for i in tl.static_range(len(series)):
        if series[i] is None:
            found += (tl.full(real.shape, 0.0, tl.float32),)
        else:
            found += (tl.load(_tile(series[i], at, first, T), real, 0.0),)
    return found


@triton.jit
def store_tile(tensor: tl.tuple, x: Inputs, at: Place, first: tl.tensor, values: tl.tensor) -> None:
    """Masked steps get 0."""
    if tensor is not None:
        T: tl.constexpr = values.shape[1]
        inside, real = tile_at(x, at, first, T)
        tl.store(_tile(tensor, at, first, T), tl.where(real, values, 0.0), inside)


@triton.jit
def _tile(tensor: tl.tuple, at: Place, first: tl.tensor, T: tl.constexpr) -> tl.tensor:
    """The addresses of a tile."""
    at = anew(at, first)
    down, across = _times(tensor[2], at.one), _times(tensor[3], at.one)
    start = tensor[0] + at.sequence * tensor[1] + tl.multiple_of(first, T).to(tl.int64) * down
    return start + at.d * across + tl.arange(0, T)[None, :].to(tl.int64) * down


@triton.jit
def _times(stride: tl.tensor, one: tl.tensor) -> tl.tensor:
    """Triton makes a constant of a stride of 1, which has to stay one."""
    return stride * one if isinstance(stride, tl.tensor) else stride


@triton.jit
def touch(floats: tl.tensor, COUNT: tl.constexpr, live: tl.tensor) -> tl.tensor:
    """Brings up to 256 adjacent floats into the first-level cache, with one load a sector.

    Every step needs its rows of B and C at once, and too few warps run to hide a miss. Triton has
    no prefetch, so this is a real load, whose result is to be given to `keep` a tile later.
    """
    offsets = tl.arange(0, CHANNELS) * _SECTOR
    return tl.load(floats + offsets, offsets < tl.where(live, COUNT, 0), 0.0)


@triton.jit
def touch_rows(matrix: tl.tensor, at: Place, first: tl.tensor, N: tl.constexpr) -> tl.tensor:
    """`touch` for a tile of B or C, if the segment has it."""
    live = (first >= at.start) & (first < at.end)
    return touch(matrix + first.to(tl.int64) * N, TILE * N, live)


@triton.jit
def keep(touched: tl.tuple, at: Place) -> None:
    """Uses the values in a store that never happens, so that the compiler keeps their loads."""
    lane = tl.arange(0, CHANNELS)
    for i in tl.static_range(len(touched)):
        tl.store(at.B + lane, touched[i], lane + at.one == 0)


@triton.jit
def step_sizes(delta: tl.tensor, real: tl.tensor, SOFTPLUS: tl.constexpr) -> tl.tensor:
    if SOFTPLUS:
        delta = tiles.softplus(delta)
    return tl.where(real, delta, 0.0)


@triton.jit
def row(matrix: tl.tensor, first: tl.tensor, i: tl.constexpr, N: tl.constexpr) -> tl.tensor:
    """Step `first + i` of B or C, as (N, 1)."""
    matrix = matrix + first.to(tl.int64) * N + i * N
    if N < 32:
        values = tl.load(matrix + tl.arange(0, N))
    else:
        # Triton would spread a load of 32 values over the warp, and the states with it.
        half = matrix + tl.arange(0, N // 2)
        values = tl.join(tl.load(half), tl.load(half + N // 2)).trans().reshape(N)
    return values[:, None]


@triton.jit
def counts(x: Inputs, at: Place, t: tl.tensor) -> tl.tensor:
    """Whether step `t` exists and is not masked.

    Branching on this also keeps a tile's steps apart. Given them as one block, ptxas starts the
    work of several at once until it spills.
    """
    found = t < at.end
    if x.mask is not None:
        found = tl.load(x.mask + at.flags + t, found, 0) != 0
    return found


@triton.jit
def unless_reset(state: tl.tensor, x: Inputs, at: Place, t: tl.tensor) -> tl.tensor:
    if x.reset is not None:
        state = tl.where(tl.load(x.reset + at.flags + t) != 0, 0.0, state)
    return state


@triton.jit
def advance(
    h: tl.tensor,
    exponent: tl.tensor,
    drive: tl.tensor,
    x: Inputs,
    at: Place,
    first: tl.tensor,
    i: tl.constexpr,
) -> tl.tensor:
    return (
        tl.exp2(exponent) * unless_reset(h, x, at, first + i)
        + row(at.B, first, i, h.shape[0]) * drive
    )


@triton.jit
def carried(state: tl.tensor, summaries: tl.tuple, at: Place, REVERSE: tl.constexpr) -> tl.tensor:
    """Takes a state through the segments before this one, or its gradient through those after."""
    if summaries is not None:
        step: tl.constexpr = -1 if REVERSE else 1
        segment = at.segments - 1 if REVERSE else at.segments * 0
        while segment != at.segment:
            index = at.sequence * at.segments + segment
            decay = load_state(summaries, 2 * index, at, segment)
            # A decay may have overflowed, where step by step a zero would have stayed zero.
            kept = tl.where((decay < 0) | (state == 0), 0.0, decay * state)
            state = kept + load_state(summaries, 2 * index + 1, at, segment)
            segment += step
    return state
