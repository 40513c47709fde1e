"""Masks and resets, for backends in plain torch."""

import torch
from torch import Tensor


def unmasked(series: Tensor, mask: Tensor | None) -> Tensor:
    """Zero on masked steps, even where they hold NaN, and so is the gradient."""
    if mask is None:
        return series
    return torch.where(mask.reshape(*mask.shape, *[1] * (series.ndim - 2)), series, 0)


def real_resets(reset: Tensor | None, mask: Tensor | None) -> Tensor | None:
    return reset if reset is None or mask is None else reset & mask
