"""Packed documents: several in one row, told apart by `seq_idx` or `cu_seqlens`."""

from typing import NamedTuple

import torch
from torch import Tensor

from vortex_rs.torch._ops import check_integers


class Flags(NamedTuple):
    """The operators' arguments of these names."""

    reset: Tensor | None = None
    mask: Tensor | None = None

    def at(self, steps: slice) -> "Flags":
        return Flags(*(None if each is None else each[:, steps] for each in self))


def flags_of(seq_idx: Tensor | None, series: Tensor, cu_seqlens: Tensor | None = None) -> Flags:
    """A change of index starts a document, and a negative one marks padding. `cu_seqlens` serves if
    there is no index. The first two axes of `series` are batch and length.
    """
    if seq_idx is not None:
        check_integers("seq_idx", seq_idx, series, "batch length", *series.shape[:2])
        return Flags(reset=seq_idx.diff(prepend=seq_idx[:, :1]) != 0, mask=seq_idx >= 0)
    if cu_seqlens is None:
        return Flags()
    bounds_of(cu_seqlens, series)
    steps = torch.arange(series.shape[1], device=series.device)
    return Flags(reset=(torch.isin(steps, cu_seqlens) & (steps > 0))[None])


def bounds_of(cu_seqlens: Tensor, series: Tensor) -> list[int]:
    """Where each document starts, and the last one ends. Steps after that belong to none."""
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
