"""The scan's backward kernel.

It takes chunks last to first. From a chunk's checkpoint it runs forward once, leaving the state
before each tile in the program's own scratch memory, where A is too. Then it retraces each tile
from the last, a slice of a few states at a time, so that registers hold every step's states.

A masked or spare step has a dt, a drive and a gradient of 0, and so needs no branch.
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
    # Contiguous (batch, blocks of channels, tiles, 2, N, T): B, then C.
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
    size: tl.constexpr = N * steps.CHANNELS
    rates = scratch + tl.program_id(0).to(tl.int64) * ((1 + CHUNK // T) * size)
    a, slots = steps.rates(x, at), rates + size
    # With a dt of 0, -inf would give NaN.
    tl.store(_rows(rates, at, N), tl.where(a < -3e38, -3e38, a).reshape(size))
    g = steps.load_state(grad_final_state, at.sequence, at, at.start)
    # The states in a slice. Flags take registers too.
    S: tl.constexpr = min(N, 4 if x.mask is None and x.reset is None else 2)
    grad_states = _cut(steps.carried(g, summaries, at, True), S)
    grad_rates = _cut(tl.full(a.shape, 0.0, tl.float32), S)
    bias = tiles.per_channel(x.delta_bias, at.d, at.d_live)
    skip = tiles.per_channel(x.D, at.d, at.d_live)
    grad_skip = tl.full((steps.CHANNELS,), 0.0, tl.float32)
    grad_bias = grad_skip

    sums = out.BC + (at.sequence * blocks + task % blocks) * ((length + T - 1) // T) * (2 * N * T)

    end = at.end
    while end > at.start:
        start = (end - 1) // CHUNK * CHUNK
        first, now = (end - 1) // T * T, steps.anew(at, start)
        chunk = now.sequence * ((length + CHUNK - 1) // CHUNK) + start // CHUNK
        h = steps.load_state(checkpoints, chunk, at, start)
        _leave_states(h, rates, bias, x, now, slots, start, first, SOFTPLUS, SCALE, T)
        touched = _touch_tile(x, grad_y, now, first, slots, first < start, N)
        while first >= start:
            now, slot = steps.anew(at, first), slots + (first - start) // T * size
            u, delta, z, grad_out = _load(x, grad_y, now, first, T)
            steps.keep(touched, now)
            dt = steps.step_sizes(delta + bias, steps.tile_at(x, now, first, T)[1], SOFTPLUS)
            grad_sum = grad_out if x.z is None else grad_out * z * tiles.sigmoid(z)
            given = [tiles.unstack(each) for each in (dt, dt * u if SCALE else u, grad_sum)]
            here = sums + first.to(tl.int64) * (2 * N)
            grad_states, grad_rates, found = _retrace(
                rates, grad_states, grad_rates, given, x, now, slot, here, first
            )
            touched = _touch_tile(x, grad_y, now, first - T, slot - size, first > start, N)
            # The series are loaded again, from the cache, to spare their registers meanwhile.
            again = first * now.one
            loaded = _load(x, grad_y, now, again, T)
            more_skip, more_bias = _finish(
                loaded, given, found, bias, skip, x, now, out, again, SOFTPLUS, SCALE
            )
            grad_skip, grad_bias, first = grad_skip + more_skip, grad_bias + more_bias, first - T
        end = start

    # Found again, so that none of this is held through the loops.
    at = steps.place(task * one, x, sizes, length, span * one, n, one, N, CHUNK)
    index = at.sequence * at.segments + at.segment
    steps.store_state(out.A, index, at, end, _joined(grad_rates))
    tiles.store(out.D, index, at.d, 0, grad_skip[:, None], at.d_live)
    tiles.store(out.delta_bias, index, at.d, 0, grad_bias[:, None], at.d_live)
    if at.segment == 0:
        steps.store_state(out.initial_state, at.sequence, at, end, _joined(grad_states))


@triton.jit
def _cut(state: tl.tensor, S: tl.constexpr) -> tl.tuple:
    """An (N, 32) tensor as slices of its rows."""
    N: tl.constexpr = state.shape[0]
    columns = tiles.unstack(state.reshape(N // S, S * steps.CHANNELS).trans())
    return [column.reshape(S, steps.CHANNELS) for column in columns]


@triton.jit
def _joined(slices: tl.tuple) -> tl.tensor:
    S: tl.constexpr = slices[0].shape[0]
    columns = [each.reshape(S * steps.CHANNELS) for each in slices]
    return tiles.stack(columns).trans().reshape(len(slices) * S, steps.CHANNELS)


@triton.jit
def _load(
    x: steps.Inputs, grad_y: tl.tuple, at: steps.Place, first: tl.tensor, T: tl.constexpr
) -> tl.tuple:
    found = steps.fetch(x, at, (x.u, x.delta, x.z, grad_y), first, T)
    return [tile.to(tl.float32) for tile in found]


@triton.jit
def _touch_tile(
    x: steps.Inputs,
    grad_y: tl.tuple,
    at: steps.Place,
    first: tl.tensor,
    slot: tl.tensor,
    has_slot: tl.tensor,
    N: tl.constexpr,
) -> tl.tuple:
    """`steps.touch` for all that a tile reads. A diagonal of a series meets each of its sectors,
    whichever axis is contiguous. With flags, there are registers to spare only for B and C.
    """
    series, lane = (x.u, x.delta, x.z, grad_y), tl.arange(0, steps.CHANNELS)
    t, d = (first + lane % steps.TILE).to(tl.int64), (at.first + lane * at.one).to(tl.int64)
    live = (t >= at.start) & (t < at.end) & (lane < at.width)
    touched = steps.touch_rows(at.B, at, first, N), steps.touch_rows(at.C, at, first, N)
    if x.mask is None and x.reset is None:
        half: tl.constexpr = N * steps.CHANNELS // 2
        touched += steps.touch(slot, half, has_slot), steps.touch(slot + half, half, has_slot)
        for i in tl.static_range(len(series)):
            if series[i] is not None:
                touched += (tiles.load(series[i], at.sequence, t, d, live),)
    return touched


@triton.jit
def _rows(slot: tl.tensor, at: steps.Place, N: tl.constexpr) -> tl.tensor:
    """The flat addresses of N rows of scratch memory."""
    flat = tl.arange(0, N * steps.CHANNELS)
    rows = flat.to(tl.int64) // steps.CHANNELS * steps.CHANNELS
    return slot + flat % steps.CHANNELS * at.one + rows


@triton.jit
def _state(slot: tl.tensor, at: steps.Place, N: tl.constexpr) -> tl.tensor:
    return tl.load(_rows(slot, at, N)).reshape(N, steps.CHANNELS)


@triton.jit
def _leave_states(
    h: tl.tensor,
    rates: tl.tensor,
    bias: tl.tensor,
    x: steps.Inputs,
    at: steps.Place,
    slot: tl.tensor,
    first: tl.tensor,
    last: tl.tensor,
    SOFTPLUS: tl.constexpr,
    SCALE: tl.constexpr,
    T: tl.constexpr,
) -> None:
    """Stores the state before each tile, from the one at step `first` to the one at `last`."""
    N: tl.constexpr = h.shape[0]
    tl.debug_barrier()
    a = _state(rates, at, N)
    tl.store(_rows(slot, at, N), h.reshape(N * steps.CHANNELS))
    ahead = steps.fetch(x, at, (x.u, x.delta), first, T)
    touched = steps.touch_rows(at.B, at, first, N)
    while first < last:
        u, delta = [tile.to(tl.float32) for tile in ahead]
        ahead = steps.fetch(x, at, (x.u, x.delta), first + T, T)
        steps.keep((touched,), at)
        touched = steps.touch_rows(at.B, at, first + T, N)
        dt = steps.step_sizes(delta + bias, steps.tile_at(x, at, first, T)[1], SOFTPLUS)
        dts, drives = tiles.unstack(dt), tiles.unstack(dt * u if SCALE else u)
        for i in tl.static_range(T):
            if steps.counts(x, at, first + i):
                h = steps.advance(h, dts[i] * a, drives[i], x, at, first, i)
        first += T
        slot += N * steps.CHANNELS
        tl.store(_rows(slot, at, N), h.reshape(N * steps.CHANNELS))
    tl.debug_barrier()


@triton.jit
def _retrace(
    rates: tl.tensor,
    grad_states: tl.tuple,
    grad_rates: tl.tuple,
    given: tl.tuple,
    x: steps.Inputs,
    at: steps.Place,
    slot: tl.tensor,
    sums: tl.tensor,
    first: tl.tensor,
) -> tl.tuple:
    """Takes each slice forward through a tile, and its gradient back. Stores the gradients of B and
    C. Gives the two tuples anew, and for each step C·h and the gradients of the drive and,
    through the decay, of dt / ln 2.

    Registers cannot be indexed, so the slices rotate through the first place.
    """
    dts, drives, grad_sums = given
    S: tl.constexpr = grad_states[0].shape[0]
    N: tl.constexpr = S * len(grad_states)
    T: tl.constexpr = len(dts)
    zeros = [tl.full((steps.CHANNELS,), 0.0, tl.float32) for _ in dts]
    totals, grad_drives, grad_dts = zeros, zeros, zeros
    k, resets = first * 0, _resets(x, at, first, T)
    while k < N * at.one:
        a, h = _state(rates + k * steps.CHANNELS, at, S), _state(slot + k * steps.CHANNELS, at, S)
        g, grad_a = grad_states[0], grad_rates[0]
        offsets = first.to(tl.int64) * N + tl.multiple_of(k, S) + tl.arange(0, S)
        history, shares, summed = (), (), ()
        for i in tl.static_range(T):
            history += (h,)
            h = (
                tl.exp2(dts[i] * a) * _unless(resets, i, h)
                + tl.load(at.B + offsets + i * N)[:, None] * drives[i]
            )
            summed += (totals[i] + tl.sum(tl.load(at.C + offsets + i * N)[:, None] * h, 0),)
            shares += (h * grad_sums[i],)
        _store_channel_sums(sums + (N + k) * T, shares)

        totals, shares, to_drives, to_dts = summed, (), (), ()
        # Rows and decays are found again. If the compiler knew that, it would hold them instead.
        offsets, again = offsets + (at.one - 1) * S, a * at.one
        for i in tl.static_range(T - 1, -1, -1):
            g += tl.load(at.C + offsets + i * N)[:, None] * grad_sums[i]
            grad_drive = tl.sum(tl.load(at.B + offsets + i * N)[:, None] * g, 0)
            shares = (g * drives[i],) + shares
            g = _unless(resets, i, g * tl.exp2(dts[i] * again))
            grad_exponent = _unless(resets, i, g * history[i])
            grad_a += grad_exponent * dts[i]
            to_drives = (grad_drives[i] + grad_drive,) + to_drives
            to_dts = (grad_dts[i] + tl.sum(grad_exponent * a, 0),) + to_dts
        _store_channel_sums(sums + k * T, shares)

        grad_drives, grad_dts = to_drives, to_dts
        grad_states, grad_rates = _rotated(grad_states, g), _rotated(grad_rates, grad_a)
        k += S
    return grad_states, grad_rates, (totals, grad_drives, grad_dts)


@triton.jit
def _finish(
    loaded: tl.tuple,
    given: tl.tuple,
    found: tl.tuple,
    bias: tl.tensor,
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
    u, delta, z, grad_out = loaded
    dts, _, grad_sums = given
    totals, grad_drives, grad_dts = found
    gate, skip = tiles.sigmoid(z), skip.reshape(steps.CHANNELS)
    real = steps.tile_at(x, at, first, len(dts))[1]
    slope = tl.where(real, tiles.sigmoid(delta + bias) if SOFTPLUS else 1.0, 0.0)
    us, slopes = tiles.unstack(u), tiles.unstack(slope)
    by_total = tiles.unstack(grad_out * gate * (1.0 + z * (1.0 - gate)))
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
        grad_zs += (by_total[i] * total,)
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
            flag = tl.load(x.reset + at.flags + first + i, first + i < at.end, 0)
            bits |= (flag != 0).to(tl.int32) << i
    return bits


@triton.jit
def _unless(resets: tl.tensor, i: tl.constexpr, state: tl.tensor) -> tl.tensor:
    return tl.where(resets & (1 << i) != 0, 0.0, state)


@triton.jit
def _rotated(slices: tl.tuple, last: tl.tensor) -> tl.tuple:
    others = ()
    for i in tl.static_range(1, len(slices)):
        others += (slices[i],)
    return others + (last,)


@triton.jit
def _store_channel_sums(to: tl.tensor, shares: tl.tuple) -> None:
    """Sums each step's (S, 32) tensor over its channels, the lanes of a warp, into (S, T) floats.

    Summing each row alone takes five shuffles a row. Here two lanes split the rows between them,
    each adding the other's share, so the rows halve every round: one shuffle a row in all.
    """
    S: tl.constexpr = shares[0].shape[0]
    rows = tiles.stack([share.reshape(S * steps.CHANNELS) for share in shares])
    rows = rows.reshape(S, steps.CHANNELS, len(shares)).permute(0, 2, 1)
    rows = rows.reshape(S * len(shares), steps.CHANNELS)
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
