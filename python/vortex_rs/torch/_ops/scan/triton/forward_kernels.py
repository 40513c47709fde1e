"""The scan's forward kernel, and the pass that lets segments of time run side by side.

Both branch at every step on whether that step exists. The branch also keeps a tile's steps apart:
given them as one block, ptxas starts the work of several at once until it runs out of registers.
"""

import triton
import triton.language as tl

from vortex_rs.torch._backends.triton import tiles
from vortex_rs.torch._ops.scan.triton import steps

# `one` has to stay unknown to the compiler, and the others are not worth a compilation each.
UNSPECIALISED = ["n", "one", "span"]


@triton.jit(do_not_specialize=UNSPECIALISED)
def forward(
    x: steps.Inputs,
    initial_state: tl.tuple,
    summaries: tl.tuple,
    y: tl.tuple,
    final_state: tl.tuple,
    checkpoints: tl.tuple,
    sizes: steps.Sizes,
    length: int,
    span: int,
    n: int,
    one: int,
    SOFTPLUS: tl.constexpr,
    SCALE: tl.constexpr,
    N: tl.constexpr,
    T: tl.constexpr,
    CHUNK: tl.constexpr,
    ORDERS: tl.constexpr,
) -> None:
    at = steps.place(tl.program_id(0), x, sizes, length, span, n, one, N, CHUNK, ORDERS)
    a = steps.rates(x, at)
    bias = tiles.per_channel(x.delta_bias, at.d, at.d_live)
    skip = tiles.per_channel(x.D, at.d, at.d_live)
    h = steps.load_state(initial_state, at.sequence, at, at.start)
    h = steps.carried(h, summaries, at, False)

    first = at.start
    ahead = steps.fetch(x, at, (x.u, x.delta), first, T)
    prefetched = steps.prefetch_rows(at, first, N, ORDERS)
    while first < at.end:
        chunk = at.sequence * ((length + CHUNK - 1) // CHUNK) + first // CHUNK
        steps.store_state(checkpoints, chunk, at, first, h)
        end = tl.minimum(first + CHUNK, at.end)
        while first < end:
            # 32 states and the masks leave no registers for a tile that is fetched early.
            if N == 32 and (x.mask is not None or x.reset is not None):
                u, delta = steps.fetch(x, at, (x.u, x.delta), first, T)
            else:
                u, delta = ahead
                ahead = steps.fetch(x, at, (x.u, x.delta), first + T, T)
            u, delta = u.to(tl.float32), delta.to(tl.float32)
            # z is needed only after the steps, so this is early enough.
            z = steps.fetch(x, at, (x.z,), first, T)[0]
            steps.keep(prefetched, at)
            prefetched = steps.prefetch_rows(at, first + T, N, ORDERS)
            real = steps.tile_at(x, at, first, T)[1]
            dt = steps.step_sizes(delta + bias, real, SOFTPLUS)
            dts, drives, sums = tiles.unstack(dt), tiles.unstack(dt * u if SCALE else u), ()
            rows = steps.rows_at(at, first, N, ORDERS)
            for i in tl.static_range(T):
                total = tl.full((steps.CHANNELS,), 0.0, tl.float32)
                if first + i < at.end:
                    h = steps.unless_reset(h, x, at, first + i)
                    h = tiles.decay(dts[i] * a) * h + steps.row(rows, at.row, i, ORDERS) * drives[i]
                    total = tl.sum(steps.row(rows, at.row, T + i, ORDERS) * h, 0)
                sums += (total,)

            out = tiles.stack(sums)
            if x.D is not None:
                out += skip * u
            if x.z is not None:
                gate = z.to(tl.float32)
                out *= gate * tiles.sigmoid(gate)
            steps.store_tile(y, x, at, first, out)
            first += T

    if at.end == length:
        steps.store_state(final_state, at.sequence, at, first, h)


@triton.jit(do_not_specialize=UNSPECIALISED)
def summarise(
    x: steps.Inputs,
    sources: tl.tuple,
    REVERSE: tl.constexpr,
    summaries: tl.tuple,
    sizes: steps.Sizes,
    length: int,
    span: int,
    n: int,
    one: int,
    SOFTPLUS: tl.constexpr,
    SCALE: tl.constexpr,
    N: tl.constexpr,
    T: tl.constexpr,
    CHUNK: tl.constexpr,
    ORDERS: tl.constexpr,
) -> None:
    """A segment takes a state h to `decay · h + added`. This finds `decay` and `added`, with a
    decay of −1 for a segment that resets. `sources` is u. In `REVERSE` it is the gradient of y, and
    h is the gradient of the state.
    """
    at = steps.place(tl.program_id(0), x, sizes, length, span, n, one, N, CHUNK, ORDERS)
    a = steps.rates(x, at)
    bias = tiles.per_channel(x.delta_bias, at.d, at.d_live)
    added = tl.full(a.shape, 0.0, tl.float32)
    elapsed = tl.full((steps.CHANNELS,), 0.0, tl.float32)
    unbroken = tl.full((1, 1), 1.0, tl.float32)

    stride: tl.constexpr = -T if REVERSE else T
    first = (at.end - 1) // T * T if REVERSE else at.start
    ahead = steps.fetch(x, at, (x.delta, sources, x.z), first, T)
    prefetched = steps.prefetch_rows(at, first, N, ORDERS)
    while (first >= at.start) & (first < at.end):
        delta, source, z = [tile.to(tl.float32) for tile in ahead]
        ahead = steps.fetch(x, at, (x.delta, sources, x.z), first + stride, T)
        steps.keep(prefetched, at)
        prefetched = steps.prefetch_rows(at, first + stride, N, ORDERS)
        dt = steps.step_sizes(delta + bias, steps.tile_at(x, at, first, T)[1], SOFTPLUS)
        if not REVERSE:
            source = dt * source if SCALE else source
        elif x.z is not None:
            source *= z * tiles.sigmoid(z)
        dts, drives = tiles.unstack(dt), tiles.unstack(source)
        rows = steps.rows_at(at, first, N, ORDERS)
        for i in tl.static_range(T - 1 if REVERSE else 0, -1 if REVERSE else T, stride // T):
            if first + i < at.end:
                decay = tiles.decay(dts[i] * a)
                if not REVERSE:
                    added = steps.unless_reset(added, x, at, first + i)
                    added = decay * added + steps.row(rows, at.row, i, ORDERS) * drives[i]
                else:
                    added += steps.row(rows, at.row, T + i, ORDERS) * drives[i]
                    added = steps.unless_reset(added * decay, x, at, first + i)
                unbroken = steps.unless_reset(unbroken, x, at, first + i)
                elapsed += dts[i]
        first += stride

    decay = tiles.decay(elapsed * a)
    index = at.sequence * at.segments + at.segment
    steps.store_state(summaries, 2 * index, at, first, tl.where(unbroken > 0, decay, -1.0))
    steps.store_state(summaries, 2 * index + 1, at, first, added)
