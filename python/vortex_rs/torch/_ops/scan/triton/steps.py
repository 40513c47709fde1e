"""What the scan's kernels share: a program's place, its inputs, and one step of the recurrence.

A program is one warp. It takes one sequence, one segment of time and 32 channels. Each thread keeps
one channel's states in registers, as a column of an (N, 32) tensor. A *series* is an input with an
axis of time, such as u. Series are loaded a (32, T) *tile* at a time, along whichever axis is
contiguous, and then taken apart into steps. A *slice* is up to four adjacent states, which is what
one vector load moves.

A masked step has a dt and a drive of 0, and so leaves the state as it is without a branch.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from vortex_rs.torch._backends.triton import tiles

CHANNELS = tl.constexpr(32)
# The steps in a tile.
TILE = tl.constexpr(8)
# The most states in a slice.
SLICE = tl.constexpr(4)
# The floats in a sector, which is the least that the cache fetches.
_SECTOR = tl.constexpr(8)


class Inputs(NamedTuple):
    # Strided, or None if absent. A is (1, dim, n).
    u: tl.tuple
    delta: tl.tuple
    z: tl.tuple
    A: tl.tuple
    D: tl.tuple
    delta_bias: tl.tuple
    # Contiguous. BC holds B and C as `sequence._pack` gives them. The mask and the resets are
    # (batch, length), and no masked step has a reset.
    BC: tl.tensor
    mask: tl.tensor
    reset: tl.tensor
    end: object = None


class Sizes(NamedTuple):
    dim: int
    # The channels that share both B and C.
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
    # For states: the first channel, how many exist from it on, and the numbers 0 to N · 32.
    first: tl.tensor
    width: tl.tensor
    flat: tl.tensor
    n: tl.tensor
    one: tl.tensor
    # For each of `flat`: row k of a thread's states holds state `k ^ swap`.
    swap: tl.tensor
    # The offsets of one step's B, or C, for `load_slices`.
    row: tl.tensor
    # Step 0 of this sequence in BC, and in the mask and the resets.
    BC: tl.tensor
    masks: tl.tensor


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
    ORDERS: tl.constexpr,
) -> Place:
    """Where program `task` works. `span` is the chunks in a segment. The warp has `ORDERS` equal
    parts, and each part holds a slice's states in its own order.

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
    group = sequence * (sizes.dim // sizes.per_group) + block // per_group
    flat = tl.arange(0, N * CHANNELS)
    S: tl.constexpr = min(N, SLICE)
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
        flat,
        n,
        one,
        flat % CHANNELS // (CHANNELS // ORDERS) * (S // ORDERS),
        slice_offsets(N, 2 * TILE * ORDERS * S, ORDERS),
        x.BC + group * rows * (2 * N * ORDERS),
        sequence * length,
    )


@triton.jit
def opaque(at: Place, now: tl.tensor) -> Place:
    """The same place, which seems to the compiler to depend on the step, `now`. The compiler would
    otherwise work out every address and mask once, and hold them all in registers throughout.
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
        at.swap,
        at.row,
        at.BC,
        at.masks,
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

    Both results are flat, because Triton's releases differ on which of two axes to spread over a
    warp. States are addressed by slice, so that few products depend on the thread.
    """
    at = opaque(at, now)
    k, lane = at.flat // CHANNELS, at.flat % CHANNELS * at.one
    first, within = k // SLICE * SLICE, k % SLICE ^ at.swap * at.one
    channel = tensor[0] + index * tensor[1] + (at.first + lane).to(tl.int64) * tensor[2]
    stride = at.one.to(tl.int64) * tensor[3]
    live = first < tl.where(lane < at.width, at.n - within, 0)
    return channel + within * stride + first * stride, live


@triton.jit
def rates(x: Inputs, at: Place) -> tl.tensor:
    """A·log2(e), so that a decay is a power of two. −inf times a masked step's 0 would be NaN."""
    a = load_state(x.A, 0, at, at.start) * tiles.LOG2_E
    return tl.where(a < -3e38, -3e38, a)


@triton.jit
def tile_at(x: Inputs, at: Place, first: tl.tensor, T: tl.constexpr) -> tl.tuple:
    """Which elements of a tile exist, and which of those are not masked."""
    t = tl.multiple_of(first, T) + tl.arange(0, T)[None, :]
    inside = (t >= at.start) & (t < at.end)
    real = inside
    if x.mask is not None:
        real = tl.load(x.mask + at.masks + t, inside, 0) != 0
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
    at = opaque(at, first)
    down, across = _times(tensor[2], at.one), _times(tensor[3], at.one)
    start = tensor[0] + at.sequence * tensor[1] + tl.multiple_of(first, T).to(tl.int64) * down
    return start + at.d * across + tl.arange(0, T)[None, :].to(tl.int64) * down


@triton.jit
def _times(stride: tl.tensor, one: tl.tensor) -> tl.tensor:
    """Triton makes a constant of a stride of 1, which has to stay one."""
    return stride * one if isinstance(stride, tl.tensor) else stride


@triton.jit
def prefetch(floats: tl.tensor, COUNT: tl.constexpr, live: tl.tensor) -> tl.tuple:
    """Brings adjacent floats into the first-level cache, with one load for each sector.

    Every step needs its B and C at once, and too few warps run to hide a miss. Triton has no
    prefetch, so these are real loads, whose results the caller later gives to `keep`.
    """
    offsets, found = tl.arange(0, CHANNELS) * _SECTOR, ()
    for i in tl.static_range(0, COUNT, CHANNELS * _SECTOR):
        found += (tl.load(floats + i + offsets, offsets < tl.where(live, COUNT - i, 0), 0.0),)
    return found


@triton.jit
def prefetch_rows(at: Place, first: tl.tensor, N: tl.constexpr, ORDERS: tl.constexpr) -> tl.tuple:
    """`prefetch` for a tile of B and C, if the segment has that tile."""
    live = (first >= at.start) & (first < at.end)
    return prefetch(rows_at(at, first, N, ORDERS), 2 * TILE * N * ORDERS, live)


@triton.jit
def keep(prefetched: tl.tuple, at: Place) -> None:
    """Uses the values in a store that never happens, so that the compiler keeps their loads."""
    lane = tl.arange(0, CHANNELS)
    for i in tl.static_range(len(prefetched)):
        tl.store(at.BC + lane, prefetched[i], lane + at.one == 0)


@triton.jit
def step_sizes(delta: tl.tensor, real: tl.tensor, SOFTPLUS: tl.constexpr) -> tl.tensor:
    if SOFTPLUS:
        delta = tiles.softplus(delta)
    return tl.where(real, delta, 0.0)


@triton.jit
def slice_offsets(N: tl.constexpr, STRIDE: tl.constexpr, VECTORS: tl.constexpr) -> tl.tensor:
    """(slices · 32, states in a slice): where each thread finds its N states. Slices are `STRIDE`
    floats apart. Each has `VECTORS` adjacent vectors, one for each equal part of the warp.
    """
    S: tl.constexpr = min(N, SLICE)
    index = tl.arange(0, N // S * CHANNELS)[:, None]
    vector = index % CHANNELS // (CHANNELS // VECTORS)
    return index // CHANNELS * STRIDE + vector * S + tl.arange(0, S)[None, :]


@triton.jit
def load_slices(floats: tl.tensor, offsets: tl.tensor) -> tl.tensor:
    """(N, 32), with one vector load for each slice."""
    S: tl.constexpr = offsets.shape[1]
    slices: tl.constexpr = offsets.shape[0] // CHANNELS
    values = tl.load(floats + offsets).reshape(slices, CHANNELS, S)
    return values.permute(0, 2, 1).reshape(slices * S, CHANNELS)


@triton.jit
def store_slices(floats: tl.tensor, offsets: tl.tensor, states: tl.tensor) -> None:
    S: tl.constexpr = offsets.shape[1]
    values = states.reshape(states.shape[0] // S, S, CHANNELS).permute(0, 2, 1)
    tl.store(floats + offsets, values.reshape(offsets.shape))


@triton.jit
def rows_at(at: Place, first: tl.tensor, N: tl.constexpr, ORDERS: tl.constexpr) -> tl.tensor:
    """The address of B and C for the tile that starts at step `first`."""
    return at.BC + first.to(tl.int64) * (2 * N * ORDERS)


@triton.jit
def row(rows: tl.tensor, offsets: tl.tensor, i: tl.constexpr, ORDERS: tl.constexpr) -> tl.tensor:
    """B at step `i` of a tile, or C at step `i − TILE`."""
    return load_slices(rows + i * ORDERS * offsets.shape[1], offsets)


@triton.jit
def unless_reset(state: tl.tensor, x: Inputs, at: Place, t: tl.tensor) -> tl.tensor:
    if x.reset is not None:
        state = tl.where(tl.load(x.reset + at.masks + t) != 0, 0.0, state)
    return state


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
