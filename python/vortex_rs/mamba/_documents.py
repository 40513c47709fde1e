"""Packed documents: several in one row, told apart by `seq_idx` or `cu_seqlens`.

A *real* step is one that is not padding. Throughout, `series` is any tensor whose first two axes
are batch and length.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from vortex_rs.torch._ops import check_integers


class SequenceMasks(NamedTuple):
    """The operators' `reset` and `mask` arguments, each (batch, length) bools or None.

    `reset` is True where a document starts, and `mask` is False on padding.
    """

    reset: Tensor | None = None
    mask: Tensor | None = None

    def at(self, steps: slice) -> "SequenceMasks":
        return SequenceMasks(*(None if each is None else each[:, steps] for each in self))

    def are_absent(self) -> bool:
        return self.reset is None and self.mask is None


def sequence_masks(
    seq_idx: Tensor | None, series: Tensor, cu_seqlens: Tensor | None = None
) -> SequenceMasks:
    """The masks that `seq_idx` and `cu_seqlens` describe.

    A negative index marks padding. A real step starts a document if its index differs from that of
    the real step before, or if one of `cu_seqlens` lies between the two.
    """
    reset = mask = None
    if seq_idx is not None:
        check_integers("seq_idx", seq_idx, series, "batch length", *series.shape[:2])
        mask = seq_idx >= 0
        reset = index_changes(seq_idx, mask)
    if cu_seqlens is not None:
        if seq_idx is None or not torch.compiler.is_compiling():
            document_bounds(cu_seqlens, series)
        steps = torch.arange(series.shape[1], device=series.device)
        bounds = index_changes(torch.isin(steps, cu_seqlens).cumsum(0)[None], mask)
        reset = bounds if reset is None else reset | bounds
    return SequenceMasks(reset, mask)


def index_changes(index: Tensor, mask: Tensor | None) -> Tensor:
    """True at each real step whose `index` differs from that of the real step before it."""
    if mask is None:
        return index.diff(prepend=index[:, :1]) != 0
    previous = previous_real(mask)
    return mask & (previous >= 0) & (index != index.gather(1, previous.clamp(min=0)))


def last_real(mask: Tensor) -> Tensor:
    """For each step, the latest real step up to it, or −1 if there is none."""
    steps = torch.arange(mask.shape[1], device=mask.device)
    return torch.where(mask, steps, -1).cummax(1).values


def previous_real(mask: Tensor) -> Tensor:
    """For each step, the latest real step before it, or −1 if there is none."""
    return functional.pad(last_real(mask), (1, 0), value=-1)[:, :-1]


def document_bounds(cu_seqlens: Tensor, series: Tensor) -> list[int]:
    """`cu_seqlens`, checked, as a list: each document's start, then the last one's end.

    Steps after that end belong to no document.
    """
    count = cu_seqlens.numel() if isinstance(cu_seqlens, Tensor) else 0
    check_integers("cu_seqlens", cu_seqlens, series, "documents+1", count)
    (batch, length), bounds = series.shape[:2], cu_seqlens.tolist()
    if batch != 1:
        raise ValueError(f"cu_seqlens needs a batch of 1, but there are {batch} sequences")
    if count < 2 or bounds[0] != 0 or bounds[-1] > length or bounds != sorted(bounds):
        raise ValueError(
            f"cu_seqlens is {cu_seqlens}; expected it to rise from 0 to {length} or less"
        )
    return bounds
