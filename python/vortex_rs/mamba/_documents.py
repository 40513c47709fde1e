"""Packed documents: several in one row, told apart by `seq_idx`."""

from typing import NamedTuple

from torch import Tensor

from vortex_rs.torch._ops import check_integers


class Flags(NamedTuple):
    """The operators' arguments of these names."""

    reset: Tensor | None = None
    mask: Tensor | None = None

    def at(self, steps: slice) -> "Flags":
        return Flags(*(None if each is None else each[:, steps] for each in self))


def flags_of(seq_idx: Tensor | None, series: Tensor) -> Flags:
    """A change of index starts a document, and a negative one marks padding. The first two axes of
    `series` are batch and length.
    """
    if seq_idx is None:
        return Flags()
    check_integers("seq_idx", seq_idx, series, "batch length", *series.shape[:2])
    return Flags(reset=seq_idx.diff(prepend=seq_idx[:, :1]) != 0, mask=seq_idx >= 0)


def bounds_of(cu_seqlens: Tensor, x: Tensor) -> list[int]:
    count = cu_seqlens.numel() if isinstance(cu_seqlens, Tensor) else 0
    check_integers("cu_seqlens", cu_seqlens, x, "documents+1", count)
    (batch, length), bounds = x.shape[:2], cu_seqlens.tolist()
    if batch != 1:
        raise ValueError(f"cu_seqlens needs a batch of 1, but x has {batch} sequences")
    if count < 2 or (bounds[0], bounds[-1]) != (0, length) or bounds != sorted(bounds):
        raise ValueError(f"cu_seqlens is {cu_seqlens}; expected it to rise from 0 to {length}")
    return bounds
