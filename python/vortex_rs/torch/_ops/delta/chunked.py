"""The gated delta rule as matrix products in plain torch, for any device.

A step's *update* is what it adds to the state for each unit of its key. Within a chunk, the updates
solve a triangular system whose right side is linear in the state before the chunk. All chunks solve
theirs at once, and only the states between chunks are found one after another.

Series are (batch, heads, chunks, steps, channels) here. A reset is a g of −∞.
"""

import contextlib

import torch
from torch import Tensor
from torch.nn import functional

from vortex_rs._native import GENTLE_GROWTH, MAX_GROWTH
from vortex_rs.torch._ops.delta import reference
from vortex_rs.torch._ops.delta.inputs import DeltaInputs, DeltaResults
from vortex_rs.torch._ops.framework.padding import real_resets
from vortex_rs.torch._ops.framework.values import is_symbolic, may_be_true, require

# A power of 2.
CHUNK = 64


def scan(given: DeltaInputs) -> DeltaResults:
    if given.v.numel() == 0:
        return reference.scan(given)
    device = given.q.device.type
    # Autocast would run the products, and so the state, in 16 bits.
    with contextlib.nullcontext() if device == "meta" else torch.autocast(device, enabled=False):
        return _scan(given)


def _scan(given: DeltaInputs) -> DeltaResults:
    q, k, v, g, beta, state = reference.prepare(given)
    resets, length = real_resets(given.reset, given.mask), q.shape[1]
    is_bad = _reached_by_nan(k, v, g, beta, state, resets)
    k, v, beta, state = (x.nan_to_num(0, 0, 0) for x in (k, v, beta, state))
    g = g.masked_fill(g.isnan(), 0)
    if resets is not None:
        g = torch.where(resets[..., None, None], -torch.inf, g)
    if not _grows_gently(g.detach()):
        return reference.scan(given)

    q, k, v, g, beta = map(_in_chunks, (q, k, v, g, beta[..., None]))
    of_queries, of_keys = _scores(torch.stack([q, k]), k, g)
    from_start = g.cumsum(-2)
    decays = from_start.exp()
    # The solver takes the diagonal to be 1, and does not read it.
    own, per_state = torch.linalg.solve_triangular(
        beta * of_keys, beta * torch.cat([v, k * decays], -1), upper=False, unitriangular=True
    ).split([v.shape[-1], k.shape[-1]], -1)
    starts, updates, state = _between_chunks(
        state, own, per_state, k * _to_end(g).exp(), from_start[..., -1, :, None]
    )
    y = ((q * decays) @ starts + of_queries @ updates).flatten(2, 3)[:, :, :length].transpose(1, 2)
    nans = torch.where(is_bad, torch.nan, 0)
    return DeltaResults(reference.finish(y + nans, given), state + nans[:, -1, :, None])


def _reached_by_nan(
    k: Tensor, v: Tensor, g: Tensor, beta: Tensor, state: Tensor, resets: Tensor | None
) -> Tensor:
    """(batch, length, heads, value_dim): the columns of the state that are not finite.

    0 · NaN is NaN, so a weight of 0 would let a NaN into earlier steps and other documents. Inputs
    that are not finite are therefore left out, and only the results that they reach become NaN.
    """
    of_head = ~k.isfinite().all(-1) | g.isnan().any(-1) | ~beta.isfinite()
    steps = torch.arange(v.shape[1], device=v.device, dtype=torch.int32)[:, None, None]
    # The step of the latest bad input. The initial state counts as step −1.
    initial = torch.where(state.isfinite().all(-2)[:, None], -2, -1)
    latest = torch.where(of_head[..., None] | ~v.isfinite(), steps, initial).cummax(1).values
    if resets is None:
        return latest >= -1
    return latest >= torch.where(resets[..., None, None], steps, -1).cummax(1).values


def _grows_gently(g: Tensor) -> bool:
    """Whether a chunk's steps can be taken together. Within a chunk, the growth from a positive g
    would magnify rounding errors, even where the updates keep the state itself small.
    """
    if not may_be_true(g > 0):
        return True
    # Any smaller g ends a run of growth just as well, and would only cost the sums digits.
    sums = g.clamp(-2 * MAX_GROWTH, 2 * MAX_GROWTH).cumsum(1)
    growth = sums - sums.cummin(1).values.clamp(max=0)
    # Compiled code cannot turn to the reference.
    limit = GENTLE_GROWTH if is_symbolic(g) else MAX_GROWTH
    require(
        growth <= limit,
        f"g adds up to more than {limit:g} over some consecutive steps; "
        "g is the log of the decay, and is expected to be at most 0",
    )
    return is_symbolic(g) or not may_be_true(growth > GENTLE_GROWTH)


def _in_chunks(series: Tensor) -> Tensor:
    """Pads with zeros, which change no state."""
    size = CHUNK
    while size >= 2 * series.shape[1]:
        size //= 2
    padded = functional.pad(series.transpose(1, 2), (0, 0, 0, -series.shape[1] % size))
    return torch.unflatten(padded, 2, (-1, size))


def _to_end(g: Tensor) -> Tensor:
    """For each step, the sum of g over the later steps."""
    return functional.pad(g[..., 1:, :], (0, 0, 0, 1)).flip(-2).cumsum(-2).flip(-2)


def _scores(readers: Tensor, k: Tensor, g: Tensor) -> Tensor:
    """The dot product of the reader at step t with the key of step s ≤ t, decayed from s to t.

    The triangle is built from blocks that double in size. For the steps of two adjacent blocks, the
    decay is split at their boundary. Both factors are then at most 1, where the usual ratio of
    cumulative decays would overflow, and neither is a difference of sums, which would lose digits.
    """
    blocks = (readers * k).sum(-1)[..., None, None]
    while blocks.shape[-3] > 1:
        halves = (-1, 2, blocks.shape[-1])
        earlier, later = torch.unflatten(g, -2, halves).unbind(-3)
        keys = torch.unflatten(k, -2, halves)[..., 0, :, :] * _to_end(earlier).exp()
        reading = torch.unflatten(readers, -2, halves)[..., 1, :, :] * later.cumsum(-2).exp()
        first, second = torch.unflatten(blocks, -3, (-1, 2)).unbind(-3)
        top = torch.cat([first, torch.zeros_like(first)], -1)
        blocks = torch.cat([top, torch.cat([reading @ keys.mT, second], -1)], -2)
    return blocks[..., 0, :, :]


def _between_chunks(
    state: Tensor, own: Tensor, per_state: Tensor, writers: Tensor, exponents: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """The state before each chunk, each chunk's updates, and the state after the last chunk."""
    decays, starts, updates = exponents.exp(), [], []
    # The rounding of a decay near 1 would compound over the whole sequence.
    errors = torch.where(exponents.abs() < 0.5, exponents.expm1() - (decays - 1), 0).detach()
    series = (own, per_state, writers.mT, decays, errors)
    for update, reader, writer, decay, error in zip(*(x.unbind(2) for x in series), strict=True):
        starts.append(state)
        updates.append(update - reader @ state)
        state = torch.addcmul(torch.addcmul(writer @ updates[-1], error, state), decay, state)
    return torch.stack(starts, 2), torch.stack(updates, 2), state
