"""The scan's forward kernel, and the pass that lets segments of time run side by side."""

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
) -> None:
    at = steps.place(tl.program_id(0), x, sizes, length, span, n, one, N, CHUNK)
    a = steps.rates(x, at)
    bias = tiles.per_channel(x.delta_bias, at.d, at.d_live)
    skip = tiles.per_channel(x.D, at.d, at.d_live)
    h = steps.load_state(initial_state, at.sequence, at, at.start)
    h = steps.carried(h, summaries, at, False)

    first = at.start
    ahead = steps.fetch(x, at, (x.u, x.delta, x.z), first, T)
    touched = steps.touch_rows(at.B, at, first, N)
    while first < at.end:
        chunk = at.sequence * ((length + CHUNK - 1) // CHUNK) + first // CHUNK
        steps.store_state(checkpoints, chunk, at, first, h)
        end = tl.minimum(first + CHUNK, at.end)
        while first < end:
            u, delta, z = [tile.to(tl.float32) for tile in ahead]
            ahead = steps.fetch(x, at, (x.u, x.delta, x.z), first + T, T)
            real = steps.tile_at(x, at, first, T)[1]
            dt = steps.step_sizes(delta + bias, real, SOFTPLUS)
            dts, drives, sums = tiles.unstack(dt), tiles.unstack(dt * u if SCALE else u), ()
            for i in tl.static_range(T):
                # The two take turns, in one register.
                if i % (T // 2) == 0:
                    steps.keep((touched,), at)
                    touched = steps.touch_rows(at.C if i else at.B, at, first + T, N)
                total = tl.full((steps.CHANNELS,), 0.0, tl.float32)
                if steps.counts(x, at, first + i):
                    h = steps.advance(h, dts[i] * a, drives[i], x, at, first, i)
                    total = tl.sum(steps.row(at.C, first, i, N) * h, 0)
                sums += (total,)

            out = tiles.stack(sums)
            if x.D is not None:
                out += skip * u
            if x.z is not None:
                out *= z * tiles.sigmoid(z)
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
) -> None:
    """A segment takes a state h to `decay · h + added`. This finds those two, with a decay of −1
    for a segment that resets. `sources` is u or, in `REVERSE`, the gradient of y, and h is then
    the gradient of the state.
    """
    at = steps.place(tl.program_id(0), x, sizes, length, span, n, one, N, CHUNK)
    a = steps.rates(x, at)
    bias = tiles.per_channel(x.delta_bias, at.d, at.d_live)
    added = tl.full(a.shape, 0.0, tl.float32)
    elapsed = tl.full((steps.CHANNELS,), 0.0, tl.float32)
    unbroken = tl.full((1, 1), 1.0, tl.float32)

    stride: tl.constexpr = -T if REVERSE else T
    first = (at.end - 1) // T * T if REVERSE else at.start
    ahead = steps.fetch(x, at, (x.delta, sources, x.z), first, T)
    matrix = at.C if REVERSE else at.B
    touched = steps.touch_rows(matrix, at, first, N)
    while (first >= at.start) & (first < at.end):
        delta, source, z = [tile.to(tl.float32) for tile in ahead]
        ahead = steps.fetch(x, at, (x.delta, sources, x.z), first + stride, T)
        steps.keep((touched,), at)
        touched = steps.touch_rows(matrix, at, first + stride, N)
        dt = steps.step_sizes(delta + bias, steps.tile_at(x, at, first, T)[1], SOFTPLUS)
        if not REVERSE:
            source = dt * source if SCALE else source
        elif x.z is not None:
            source *= z * tiles.sigmoid(z)
        dts, drives = tiles.unstack(dt), tiles.unstack(source)
        for i in tl.static_range(T - 1 if REVERSE else 0, -1 if REVERSE else T, stride // T):
            if steps.counts(x, at, first + i):
                if not REVERSE:
                    added = steps.advance(added, dts[i] * a, drives[i], x, at, first, i)
                else:
                    added += steps.row(at.C, first, i, N) * drives[i]
                    added = steps.unless_reset(added * tl.exp2(dts[i] * a), x, at, first + i)
                unbroken = steps.unless_reset(unbroken, x, at, first + i)
                elapsed += dts[i]
        first += stride

    # A may be −inf, and the whole segment masked.
    decay = tl.where(elapsed == 0, 1.0, tl.exp2(elapsed * a))
    index = at.sequence * at.segments + at.segment
    steps.store_state(summaries, 2 * index, at, first, tl.where(unbroken > 0, decay, -1.0))
    steps.store_state(summaries, 2 * index + 1, at, first, added)
