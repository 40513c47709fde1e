"""The scan's backward kernel.

It takes chunks last to first. From a chunk's checkpoint it runs forward once, leaving the state
before each tile in the program's own scratch memory. Then, for each tile from the last, it
recomputes the tile's states into registers and walks back through them.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from vortex_rs.torch._backends.triton import tiles
from vortex_rs.torch._ops.scan.triton import steps
from vortex_rs.torch._ops.scan.triton.forward_kernels import UNSPECIALISED


class Gradients(NamedTuple):
    # Strided, or None if absent.
    u: tl.tuple
    delta: tl.tuple
    z: tl.tuple
    initial_state: tl.tuple
    # Partial sums, which the host adds in a fixed order. A is strided (batch · segments, dim, n),
    # and D and delta_bias are the same with an n of 1.
    A: tl.tuple
    D: tl.tuple
    delta_bias: tl.tuple
    # Contiguous (batch, blocks of channels, length, 2, N): B, then C.
    BC: tl.tensor
    end: object = None


@triton.jit(do_not_specialize=[*UNSPECIALISED, "first_task"])
def backward(
    x: steps.Inputs,
    checkpoints: tl.tuple,
    grad_y: tl.tuple,
    grad_final_state: tl.tuple,
    summaries: tl.tuple,
    out: Gradients,
    scratch: tl.tensor,
    first_task: int,
    blocks: int,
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
    task = first_task + tl.program_id(0)
    at = steps.place(task, x, sizes, length, span, n, one, N, CHUNK)
    a = steps.rates(x, at)
    bias = tiles.per_channel(x.delta_bias, at.d, at.d_live)
    skip = tiles.per_channel(x.D, at.d, at.d_live)
    g = steps.load_state(grad_final_state, at.sequence, at, at.start)
    g = steps.carried(g, summaries, at, True)
    grad_a = tl.full(a.shape, 0.0, tl.float32)
    grad_skip = tl.full((steps.CHANNELS, T), 0.0, tl.float32)
    grad_bias = grad_skip

    size: tl.constexpr = N * steps.CHANNELS
    slots = scratch + tl.program_id(0).to(tl.int64) * (CHUNK // T * size)
    slots += at.flat % steps.CHANNELS * one
    sums = out.BC + (at.sequence * blocks + task % blocks) * length * 2 * N

    end = at.end
    while end > at.start:
        start = (end - 1) // CHUNK * CHUNK
        h = steps.load_state(
            checkpoints, at.sequence * ((length + CHUNK - 1) // CHUNK) + start // CHUNK, at, start
        )
        first = _leave_states(h, a, bias, x, at, slots, start, end, SOFTPLUS, SCALE, N, T)
        ahead = steps.fetch(x, at, (x.z, grad_y), first, T)
        while first >= start:
            slot = _slot(slots, (first - start) // T, N)
            # u and delta are still in the cache, so are not worth fetching early.
            loaded = steps.fetch(x, at, (x.u, x.delta), first, T)
            u, delta = [tile.to(tl.float32) for tile in loaded]
            z, grad_out = [tile.to(tl.float32) for tile in ahead]
            t, inside, real = steps.tile_at(x, at, first, T)
            dt = steps.step_sizes(delta + bias, real, SOFTPLUS)
            gate = tiles.sigmoid(z)
            grad_sum = grad_out if x.z is None else grad_out * z * gate
            series = (
                tiles.unstack(dt),
                tiles.unstack(dt * u if SCALE else u),
                tiles.unstack(grad_sum),
            )
            here = sums + first.to(tl.int64) * 2 * N

            states, total = _recompute(
                tl.load(slot).reshape(a.shape), a, series, x, at, here, first
            )
            if x.D is not None:
                total += skip * u
                grad_skip += grad_sum * u
            grad_z = grad_out * total * gate * (1.0 + z * (1.0 - gate))
            tiles.store(out.z, at.sequence, t, at.d, tl.where(real, grad_z, 0.0), inside)

            ahead = steps.fetch(x, at, (x.z, grad_y), first - T, T)
            g, grad_a, grad_u, grad_dt = _reverse(
                slot, states, g, a, grad_a, series, x, at, here, first
            )
            if SCALE:
                grad_u, grad_dt = grad_u * dt, grad_dt + grad_u * u
            if SOFTPLUS:
                grad_dt *= tiles.sigmoid(delta + bias)
            if x.D is not None:
                grad_u += skip * grad_sum
            grad_dt = tl.where(real, grad_dt, 0.0)
            grad_bias += grad_dt
            tiles.store(out.u, at.sequence, t, at.d, tl.where(real, grad_u, 0.0), inside)
            tiles.store(out.delta, at.sequence, t, at.d, grad_dt, inside)
            first -= T
        end = start

    index = at.sequence * at.segments + at.segment
    steps.store_state(out.A, index, at, end, grad_a)
    tiles.store(out.D, index, at.d, 0, tl.sum(grad_skip, 1)[:, None], at.d_live)
    tiles.store(out.delta_bias, index, at.d, 0, tl.sum(grad_bias, 1)[:, None], at.d_live)
    if at.segment == 0:
        steps.store_state(out.initial_state, at.sequence, at, end, g)


@triton.jit
def _slot(slots: tl.tensor, tile: tl.tensor, N: tl.constexpr) -> tl.tensor:
    rows = tl.arange(0, N * steps.CHANNELS).to(tl.int64) // steps.CHANNELS * steps.CHANNELS
    return slots + tile * (N * steps.CHANNELS) + rows


@triton.jit
def _leave_states(
    h: tl.tensor,
    a: tl.tensor,
    bias: tl.tensor,
    x: steps.Inputs,
    at: steps.Place,
    slots: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    SOFTPLUS: tl.constexpr,
    SCALE: tl.constexpr,
    N: tl.constexpr,
    T: tl.constexpr,
) -> tl.tensor:
    """Stores the state before each tile of a chunk. Gives the first step of the last tile."""
    first = start
    tl.debug_barrier()
    tl.store(_slot(slots, 0, N), h.reshape(slots.shape))
    ahead = steps.fetch(x, at, (x.u, x.delta), first, T)
    while first + T < end:
        u, delta = [tile.to(tl.float32) for tile in ahead]
        ahead = steps.fetch(x, at, (x.u, x.delta), first + T, T)
        dt = steps.step_sizes(delta + bias, steps.tile_at(x, at, first, T)[2], SOFTPLUS)
        dts, drives = tiles.unstack(dt), tiles.unstack(dt * u if SCALE else u)
        for i in tl.static_range(T):
            if steps.counts(x, at, first + i):
                h = steps.advance(h, dts[i] * a, drives[i], x, at, first, i)
        first += T
        tl.store(_slot(slots, (first - start) // T, N), h.reshape(slots.shape))
    tl.debug_barrier()
    return first


@triton.jit
def _recompute(
    h: tl.tensor,
    a: tl.tensor,
    series: tl.tuple,
    x: steps.Inputs,
    at: steps.Place,
    sums: tl.tensor,
    first: tl.tensor,
) -> tl.tuple:
    """Gives the state after each step of a tile and the tile of C·h. Stores C's gradient."""
    dts, drives, grad_sums = series
    N: tl.constexpr = h.shape[0]
    states, totals = (), ()
    for i in tl.static_range(len(dts)):
        total = tl.full((steps.CHANNELS,), 0.0, tl.float32)
        if steps.counts(x, at, first + i):
            h = steps.advance(h, dts[i] * a, drives[i], x, at, first, i)
            total = tl.sum(steps.row(at.C, first, i, N) * h, 0)
            _store_channel_sums(sums + (2 * i + 1) * N, h * grad_sums[i])
        states, totals = states + (h,), totals + (total,)
    return states, tiles.stack(totals)


@triton.jit
def _reverse(
    slot: tl.tensor,
    states: tl.tuple,
    g: tl.tensor,
    a: tl.tensor,
    grad_a: tl.tensor,
    series: tl.tuple,
    x: steps.Inputs,
    at: steps.Place,
    sums: tl.tensor,
    first: tl.tensor,
) -> tl.tuple:
    """Takes the state's gradient `g` back through a tile. Gives it, the new `grad_a`, and tiles of
    the gradients of the drive and, through the decay, of dt. Stores B's gradient.
    """
    dts, drives, grad_sums = series
    N: tl.constexpr = g.shape[0]
    grad_drives, grad_dts = (), ()
    for i in tl.static_range(len(dts) - 1, -1, -1):
        grad_drive = tl.full((steps.CHANNELS,), 0.0, tl.float32)
        grad_dt = grad_drive
        if steps.counts(x, at, first + i):
            # The state before the tile is loaded again, to spare its registers.
            before = states[i - 1] if i > 0 else tl.load(slot).reshape(a.shape)
            g += steps.row(at.C, first, i, N) * grad_sums[i]
            grad_drive = tl.sum(steps.row(at.B, first, i, N) * g, 0)
            _store_channel_sums(sums + 2 * i * N, g * drives[i])
            g = steps.unless_reset(g * tl.exp2(dts[i] * a), x, at, first + i)
            grad_exponent = steps.unless_reset(g * before, x, at, first + i)
            grad_a += grad_exponent * dts[i]
            grad_dt = tl.sum(grad_exponent * a, 0)
        grad_drives, grad_dts = (grad_drive,) + grad_drives, (grad_dt,) + grad_dts
    return g, grad_a, tiles.stack(grad_drives), tiles.stack(grad_dts) * tiles.LN_2


@triton.jit
def _store_channel_sums(to: tl.tensor, rows: tl.tensor) -> None:
    """Sums an (N, 32) tensor over its channels, which are the lanes of a warp.

    Summing each row alone takes five shuffles a row. Here two lanes split the rows between them,
    each adding the other's share, so the rows halve every round: one shuffle a row in all.
    """
    lane = tl.arange(0, steps.CHANNELS)[None, :]
    index, writers = lane * 0, lane >= 0
    for level in tl.static_range(5):
        upper = (lane >> level) % 2 == 1
        if rows.shape[0] > 1:
            low, high = rows.reshape(2, rows.shape[0] // 2, steps.CHANNELS).permute(1, 2, 0).split()
            rows, given = tl.where(upper, high, low), tl.where(upper, low, high)
            index += tl.where(upper, low.shape[0], 0)
        else:
            given, writers = rows, writers & upper
        rows += tl.gather(given, tl.broadcast_to(lane ^ (1 << level), given.shape), 1)
    tl.store(to + index, rows, writers)
