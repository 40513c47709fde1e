"""The scan's backward kernel.

It takes chunks last to first. From a chunk's checkpoint it runs forward once, leaving the state
before each tile in the program's own scratch memory. Then it recomputes each tile, from the last,
one slice of states at a time, so that registers can hold every step's states and decays.

A masked or spare step has a dt, a drive and a gradient of 0, and so needs no branch.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from vortex_rs.torch._backends.triton import tiles
from vortex_rs.torch._ops.scan.triton import steps
from vortex_rs.torch._ops.scan.triton.forward_kernels import UNSPECIALISED

# Scratch memory has slots of (N, 32) floats. They hold the gradient of A, the gradient of the
# state, the rates, and then the state before each tile of a chunk.
_GRAD_RATES, _GRAD_STATE, _RATES, FIRST_TILE = (tl.constexpr(slot) for slot in range(4))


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
    # Contiguous (batch, blocks of channels, tiles, slices, 2, states of a slice, T): B, then C.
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
    ORDERS: tl.constexpr,
) -> None:
    task = first_task + tl.program_id(0)
    at = steps.place(task, x, sizes, length, span, n, one, N, CHUNK, ORDERS)
    size: tl.constexpr = N * steps.CHANNELS
    scratch += tl.program_id(0).to(tl.int64) * ((FIRST_TILE + CHUNK // T) * size)
    whole = _scratch_offsets(N)
    g = steps.load_state(grad_final_state, at.sequence, at, at.start)
    steps.store_slices(scratch + _GRAD_RATES * size, whole, tl.full(g.shape, 0.0, tl.float32))
    steps.store_slices(scratch + _GRAD_STATE * size, whole, steps.carried(g, summaries, at, True))
    steps.store_slices(scratch + _RATES * size, whole, steps.rates(x, at))
    bias = tiles.per_channel(x.delta_bias, at.d, at.d_live)
    skip = tiles.per_channel(x.D, at.d, at.d_live).reshape(steps.CHANNELS)
    grad_skip = tl.full((steps.CHANNELS,), 0.0, tl.float32)
    grad_bias = grad_skip

    sums = out.BC + (at.sequence * blocks + task % blocks) * ((length + T - 1) // T) * (2 * N * T)

    end = at.end
    while end > at.start:
        start = (end - 1) // CHUNK * CHUNK
        first, now = (end - 1) // T * T, steps.opaque(at, start)
        chunk = now.sequence * ((length + CHUNK - 1) // CHUNK) + start // CHUNK
        h = steps.load_state(checkpoints, chunk, at, start)
        prefetched = _prefetch_series(x, grad_y, now, first)
        _store_tile_states(h, scratch, bias, x, now, start, first, SOFTPLUS, SCALE, T, ORDERS)
        ahead = steps.fetch(x, now, (x.u, x.delta, x.z, grad_y), first, T)
        while first >= start:
            now = steps.opaque(at, first)
            steps.keep(prefetched, now)
            u, delta, z, grad_out = [tile.to(tl.float32) for tile in ahead]
            prefetched = _prefetch_series(x, grad_y, now, first - T)
            dt = steps.step_sizes(delta + bias, steps.tile_at(x, now, first, T)[1], SOFTPLUS)
            gate = tiles.sigmoid(z)
            grad_sum = grad_out if x.z is None else grad_out * z * gate
            gate_slope = grad_out * gate * (1.0 + z * (1.0 - gate))
            given = [tiles.unstack(each) for each in (dt, u, grad_sum, gate_slope)]
            before = scratch + (FIRST_TILE + (first - start) // T) * size
            here = sums + first.to(tl.int64) * (2 * N)
            found = _through_tile(given, scratch, before, here, x, now, first, SCALE, N, ORDERS)
            # Only now are there registers to spare for the next tile.
            again = first * now.one
            ahead = steps.fetch(x, now, (x.u, x.delta, x.z, grad_y), again - T, T)
            more_skip, more_bias = _finish(given, found, skip, x, now, out, again, SOFTPLUS, SCALE)
            grad_skip, grad_bias, first = grad_skip + more_skip, grad_bias + more_bias, first - T
        end = start

    # The place is found again, so that none of these addresses is held through the loops.
    at = steps.place(task * one, x, sizes, length, span * one, n, one, N, CHUNK, ORDERS)
    index = at.sequence * at.segments + at.segment
    tl.debug_barrier()
    steps.store_state(
        out.A, index, at, task, steps.load_slices(scratch + _GRAD_RATES * size, whole)
    )
    tiles.store(out.D, index, at.d, 0, grad_skip[:, None], at.d_live)
    tiles.store(out.delta_bias, index, at.d, 0, grad_bias[:, None], at.d_live)
    if at.segment == 0:
        g = steps.load_slices(scratch + _GRAD_STATE * size, whole)
        steps.store_state(out.initial_state, at.sequence, at, task, g)


@triton.jit
def _scratch_offsets(N: tl.constexpr) -> tl.tensor:
    """Each thread has its own vector in each slice."""
    return steps.slice_offsets(N, min(N, steps.SLICE) * steps.CHANNELS, steps.CHANNELS)


@triton.jit
def _prefetch_series(
    x: steps.Inputs, grad_y: tl.tuple, at: steps.Place, first: tl.tensor
) -> tl.tuple:
    """`steps.prefetch` for a tile of the series that `_store_tile_states` does not read. A diagonal
    of a tile meets each of its sectors, whichever axis is contiguous.
    """
    lane = tl.arange(0, steps.CHANNELS)
    t, d = (first + lane % steps.TILE).to(tl.int64), (at.first + lane * at.one).to(tl.int64)
    live = (t >= at.start) & (t < at.end) & (lane < at.width)
    found = (tiles.load(grad_y, at.sequence, t, d, live),)
    if x.z is not None:
        found += (tiles.load(x.z, at.sequence, t, d, live),)
    return found


@triton.jit
def _store_tile_states(
    h: tl.tensor,
    scratch: tl.tensor,
    bias: tl.tensor,
    x: steps.Inputs,
    at: steps.Place,
    first: tl.tensor,
    last: tl.tensor,
    SOFTPLUS: tl.constexpr,
    SCALE: tl.constexpr,
    T: tl.constexpr,
    ORDERS: tl.constexpr,
) -> None:
    """Stores the state before each tile, from the tile at step `first` to the one at `last`.

    Within one chunk, the error of exp2 cannot add up to 1e-5, so `tiles.decay` is not needed.
    """
    N: tl.constexpr = h.shape[0]
    size: tl.constexpr = N * steps.CHANNELS
    whole, slot = _scratch_offsets(N), scratch + FIRST_TILE * size
    tl.debug_barrier()
    a = steps.load_slices(scratch + _RATES * size, whole)
    steps.store_slices(slot, whole, h)
    ahead = steps.fetch(x, at, (x.u, x.delta), first, T)
    prefetched = steps.prefetch_rows(at, first, N, ORDERS)
    while first < last:
        u, delta = [tile.to(tl.float32) for tile in ahead]
        ahead = steps.fetch(x, at, (x.u, x.delta), first + T, T)
        steps.keep(prefetched, at)
        prefetched = steps.prefetch_rows(at, first + T, N, ORDERS)
        dt = steps.step_sizes(delta + bias, steps.tile_at(x, at, first, T)[1], SOFTPLUS)
        dts, drives = tiles.unstack(dt), tiles.unstack(dt * u if SCALE else u)
        rows = steps.rows_at(at, first, N, ORDERS)
        for i in tl.static_range(T):
            h = steps.unless_reset(h, x, at, first + i)
            h = tl.exp2(dts[i] * a) * h + steps.row(rows, at.row, i, ORDERS) * drives[i]
        first += T
        slot += size
        steps.store_slices(slot, whole, h)
    tl.debug_barrier()


@triton.jit
def _through_tile(
    given: tl.tuple,
    scratch: tl.tensor,
    before: tl.tensor,
    sums: tl.tensor,
    x: steps.Inputs,
    at: steps.Place,
    first: tl.tensor,
    SCALE: tl.constexpr,
    N: tl.constexpr,
    ORDERS: tl.constexpr,
) -> tl.tuple:
    """Takes each slice forward through a tile from its state at `before`, and its gradient back.
    Stores the gradients of B and C at `sums`. Gives, for each step, C·h, the gradient of the drive,
    and the gradient of dt / ln 2 through the decay.

    Slices go last to first, as tiles do, so what the next slice reads lies just below in memory.
    """
    dts, us, grad_sums, _ = given
    S: tl.constexpr = min(N, steps.SLICE)
    T: tl.constexpr = len(dts)
    size: tl.constexpr = N * steps.CHANNELS
    per_slice: tl.constexpr = 2 * T * S * ORDERS
    own, row = _scratch_offsets(S), steps.slice_offsets(S, 0, ORDERS)
    zeros = [tl.full((steps.CHANNELS,), 0.0, tl.float32) for _ in dts]
    totals, grad_drives, grad_dts, prefetched = zeros, zeros, zeros, (zeros[0], zeros[0])
    k, resets = at.one * (N - S), _resets(x, at, first, T)
    while k >= 0:
        k = tl.multiple_of(k, S)
        slots, states = scratch + k * steps.CHANNELS, before + k * steps.CHANNELS
        a = steps.load_slices(slots + _RATES * size, own)
        h = steps.load_slices(states, own)
        g = steps.load_slices(slots + _GRAD_STATE * size, own)
        grad_a = steps.load_slices(slots + _GRAD_RATES * size, own)
        rows = steps.rows_at(at, first, N, ORDERS) + k * (per_slice // S)
        steps.keep(prefetched, at)
        prefetched = steps.prefetch(rows - per_slice, per_slice, (first | k) > 0)
        prefetched += steps.prefetch(states - S * steps.CHANNELS, S * steps.CHANNELS, k >= 0)

        history, decays, drives = (h,), (), ()
        for i in tl.static_range(T):
            decays += (tiles.decay(dts[i] * a),)
            drives += (dts[i] * us[i] if SCALE else us[i],)
            h = decays[i] * _unless(resets, i, h) + steps.row(rows, row, i, ORDERS) * drives[i]
            history += (h,)

        # B is loaded again. If the compiler knew that, it would hold B in registers instead.
        rows += (at.one - 1) * S
        new_totals, new_drives, new_dts, grad_bs, grad_cs = (), (), (), (), ()
        for i in tl.static_range(T - 1, -1, -1):
            c, b = steps.row(rows, row, T + i, ORDERS), steps.row(rows, row, i, ORDERS)
            g += c * grad_sums[i]
            new_totals = (_add_rows(totals[i], c * history[i + 1]),) + new_totals
            new_drives = (_add_rows(grad_drives[i], b * g),) + new_drives
            grad_bs = (_fold(g * drives[i], 0, ORDERS),) + grad_bs
            grad_cs = (_fold(history[i + 1] * grad_sums[i], 0, ORDERS),) + grad_cs
            g = _unless(resets, i, g * decays[i])
            grad_exponent = _unless(resets, i, g * history[i])
            grad_a += grad_exponent * dts[i]
            new_dts = (_add_rows(grad_dts[i], grad_exponent * a),) + new_dts

        _store_channel_sums(sums + k * (2 * T), grad_bs, S)
        _store_channel_sums(sums + k * (2 * T) + S * T, grad_cs, S)
        steps.store_slices(slots + _GRAD_STATE * size, own, g)
        steps.store_slices(slots + _GRAD_RATES * size, own, grad_a)
        totals, grad_drives, grad_dts, k = new_totals, new_drives, new_dts, k - S
    steps.keep(prefetched, at)
    return totals, grad_drives, grad_dts


@triton.jit
def _finish(
    given: tl.tuple,
    found: tl.tuple,
    skip: tl.tensor,
    x: steps.Inputs,
    at: steps.Place,
    out: Gradients,
    first: tl.tensor,
    SOFTPLUS: tl.constexpr,
    SCALE: tl.constexpr,
) -> tl.tuple:
    """Stores a tile's gradients of u, delta and z. Gives its share of those of D and the bias.

    It works by steps. Given whole tiles, Triton would move them between threads and back.
    """
    dts, us, grad_sums, gate_slopes = given
    totals, grad_drives, grad_dts = found
    if SOFTPLUS:
        slopes = [tiles.softplus_slope(dt) for dt in dts]
    else:
        slopes = tiles.unstack(tl.where(steps.tile_at(x, at, first, len(dts))[1], 1.0, 0.0))
    grad_skip = tl.full((steps.CHANNELS,), 0.0, tl.float32)
    grad_bias, grad_us, grad_deltas, grad_zs = grad_skip, (), (), ()
    for i in tl.static_range(len(us)):
        total, grad_u, grad_dt = totals[i], grad_drives[i], grad_dts[i] * tiles.LN_2
        if SCALE:
            grad_u, grad_dt = grad_u * dts[i], grad_dt + grad_u * us[i]
        grad_dt = tl.where(slopes[i] == 0, 0.0, grad_dt * slopes[i])
        if x.D is not None:
            total, grad_u = total + skip * us[i], grad_u + skip * grad_sums[i]
            grad_skip += grad_sums[i] * us[i]
        grad_bias += grad_dt
        grad_us, grad_deltas = grad_us + (grad_u,), grad_deltas + (grad_dt,)
        grad_zs += (gate_slopes[i] * total,)
    steps.store_tile(out.u, x, at, first, tiles.stack(grad_us))
    steps.store_tile(out.delta, x, at, first, tiles.stack(grad_deltas))
    steps.store_tile(out.z, x, at, first, tiles.stack(grad_zs))
    return grad_skip, grad_bias


@triton.jit
def _resets(x: steps.Inputs, at: steps.Place, first: tl.tensor, T: tl.constexpr) -> tl.tensor:
    """A bit for each step of the tile."""
    bits = 0
    if x.reset is not None:
        for i in tl.static_range(T):
            flag = tl.load(x.reset + at.masks + first + i, first + i < at.end, 0)
            bits |= (flag != 0).to(tl.int32) << i
    return bits


@triton.jit
def _unless(resets: tl.tensor, i: tl.constexpr, state: tl.tensor) -> tl.tensor:
    return tl.where(resets & (1 << i) != 0, 0.0, state)


@triton.jit
def _add_rows(total: tl.tensor, products: tl.tensor) -> tl.tensor:
    """Adds the rows to `total` one by one, so that each addition fuses with its product."""
    rows = tiles.unstack(products.trans())
    for i in tl.static_range(len(rows)):
        total += rows[i]
    return total


@triton.jit
def _fold(rows: tl.tensor, LEVEL: tl.constexpr, ORDERS: tl.constexpr) -> tl.tensor:
    """Sums R rows over R threads each, and leaves each of those threads the sum of one row.

    Summing each row alone would take a shuffle for every row in every round. Here two threads split
    the rows between them, each adding the other's share, so the rows halve every round. Round 0
    pairs the threads that are 16 apart, round 1 those 8 apart, and the first here is `LEVEL`.

    Choosing the half to keep costs as much again. Threads that hold their rows in opposite orders
    need not choose: each keeps its first half.
    """
    lane = tl.arange(0, steps.CHANNELS)[None, :]
    for level in tl.static_range(LEVEL, 5):
        if rows.shape[0] > 1:
            halves = rows.reshape(2, rows.shape[0] // 2, steps.CHANNELS)
            kept, given = halves.permute(1, 2, 0).split()
            if 1 << level >= ORDERS:
                upper = lane & (16 >> level) != 0
                kept, given = tl.where(upper, given, kept), tl.where(upper, kept, given)
            rows = kept + tl.gather(given, tl.broadcast_to(lane ^ (16 >> level), given.shape), 1)
    return rows.reshape(steps.CHANNELS)


@triton.jit
def _store_channel_sums(to: tl.tensor, folded: tl.tuple, S: tl.constexpr) -> None:
    """Finishes the sums over channels of each step's `_fold` of S states, into (S, T) floats."""
    # S is 1, 2 or 4, whose logarithm is half of it.
    ROUNDS: tl.constexpr = S // 2
    sums, lane = _fold(tiles.stack(folded).trans(), ROUNDS, 1), tl.arange(0, steps.CHANNELS)
    for level in tl.static_range(2 - ROUNDS):
        sums += tl.gather(sums, lane ^ (1 << level), 0)
    tl.store(to + lane // (4 // S), sums, lane % (4 // S) == 0)
