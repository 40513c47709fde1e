"""Mamba-2's scan as matrix products in plain torch, for any device.

Within a chunk, each step takes a weighted sum of the inputs up to it, plus what is left of the
state before the chunk. Only the states between chunks are found one after another.

Axes: b batch, c chunk, t and s steps of a chunk, g group, h head of a group, p channel, n state.
"""

import contextlib

import torch
from torch import Tensor
from torch.nn import functional

from vortex_rs.torch._ops.framework.padding import real_resets
from vortex_rs.torch._ops.ssd import reference
from vortex_rs.torch._ops.ssd.inputs import SsdInputs, SsdResults

CHUNK = 64


def scan(given: SsdInputs) -> SsdResults:
    if given.x.numel() == 0:
        return reference.scan(given)
    device = given.x.device.type
    # Autocast would run the products, and so the state, in 16 bits.
    with contextlib.nullcontext() if device == "meta" else torch.autocast(device, enabled=False):
        return _scan(given)


def _scan(given: SsdInputs) -> SsdResults:
    x, dt, A, B, C, state = reference.prepare(given)
    length, by_group = x.shape[1], (B.shape[2], -1)
    drive = _in_chunks((dt[..., None] * x).unflatten(2, by_group))
    exponents = _in_chunks((dt * A).unflatten(2, by_group)).movedim(2, -1)
    B, C, size = _in_chunks(B), _in_chunks(C), drive.shape[2]

    # reaches[b, c, t, s]: whether step s comes no later than t, with no reset after it.
    ones = torch.ones(1, 1, size, size, dtype=torch.bool, device=x.device)
    reaches, resets = ones.tril(), real_resets(given.reset, given.mask)
    documents = None if resets is None else _in_chunks(resets.int()).cumsum(2)
    if documents is not None:
        reaches = reaches & (documents[..., None] == documents[..., None, :])

    # Each pair of steps has its own sum: a difference of running sums would lose its digits.
    sums = torch.where(ones.tril(-1), exponents[..., None], 0).cumsum(-2)
    decays = torch.where(reaches[:, :, None, None], sums, -torch.inf).exp()
    overlaps = torch.where(reaches[:, :, None], torch.einsum("bctgn,bcsgn->bcgts", C, B), 0)
    y = _within_chunks(decays * overlaps[:, :, :, None], drive, reaches)

    last = drive * decays[..., -1, :].movedim(-1, 2)[..., None]
    from_start = exponents.cumsum(-1)
    if documents is not None:
        from_start = torch.where(documents[:, :, None, None] == 0, from_start, 0)
        reaches_end = reaches[:, :, -1, :, None, None]
        last, B = torch.where(reaches_end[..., None], last, 0), torch.where(reaches_end, B, 0)
    added = torch.einsum("bcsghp,bcsgn->bcghpn", last, B)
    starts, state = _between_chunks(
        state.unflatten(1, by_group), from_start[..., -1], added, documents
    )
    carried = torch.einsum("bcghpn,bctgn->bctghp", starts, C)
    if documents is not None:
        carried = torch.where(documents[..., None, None, None] == 0, carried, 0)
    y = torch.addcmul(y, carried, from_start.exp().movedim(-1, 2)[..., None])
    y = y.flatten(3, 4).flatten(1, 2)[:, :length]
    return SsdResults(reference.finish(y, x, given), state.flatten(1, 2).contiguous())


def _in_chunks(series: Tensor) -> Tensor:
    """Pads with zeros, which change no state."""
    size = min(CHUNK, series.shape[1])
    if spare := -series.shape[1] % size:
        series = functional.pad(series, (0, 0) * (series.ndim - 2) + (0, spare))
    return torch.unflatten(series, 1, (-1, size))


def _within_chunks(weights: Tensor, drive: Tensor, reaches: Tensor) -> Tensor:
    """Each step's weighted sum of the drives (dt · x) of its chunk.

    0 · NaN is NaN, so a weight of 0 would let a NaN into earlier steps and other documents. A drive
    that is not finite is therefore left out, and only the steps that it reaches are set to NaN.
    """
    is_bad = ~drive.isfinite()
    y = torch.einsum("bcghts,bcsghp->bctghp", weights, drive.masked_fill(is_bad, 0))
    reached = reaches.to(drive.dtype) @ is_bad.flatten(3).to(drive.dtype)
    return y.masked_fill(reached.view(y.shape) > 0, torch.nan)


def _between_chunks(
    state: Tensor, exponents: Tensor, added: Tensor, documents: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The state before each chunk, and after the last."""
    exponents, starts = exponents[..., None, None], []
    decays = exponents.exp()
    # The rounding of a decay near 1 would compound over the whole sequence.
    errors = torch.where(exponents.abs() < 0.5, exponents.expm1() - (decays - 1), 0).detach()
    each = zip(decays.unbind(1), errors.unbind(1), added.unbind(1), strict=True)
    for chunk, (decay, error, new) in enumerate(each):
        starts.append(state)
        if documents is not None:
            state = torch.where(documents[:, chunk, -1, None, None, None, None] == 0, state, 0)
        state = torch.addcmul(torch.addcmul(new, error, state), decay, state)
    return torch.stack(starts, 1), state
