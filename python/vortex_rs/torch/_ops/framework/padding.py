"""Masks and resets, for backends in plain torch."""

import torch
from torch import Tensor


def unmasked(series: Tensor, mask: Tensor | None) -> Tensor:
    """Zeroes the steps where `mask` is false, and their gradients, even if they hold NaN."""
    if mask is None:
        return series
    return torch.where(mask.reshape(*mask.shape, *[1] * (series.ndim - 2)), series, 0)


def real_resets(reset: Tensor | None, mask: Tensor | None) -> Tensor | None:
    """The resets that take effect: one on a masked step is ignored."""
    return reset if reset is None or mask is None else reset & mask
