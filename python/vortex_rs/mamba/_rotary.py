"""The rotation of pairs of channels, which attention and Mamba-3 use to encode position."""

import torch
from torch import Tensor


def rotate(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    """Turns one pair of the leading channels of `x` for each angle, in the angles' dtype.

    A pair is two adjacent channels if `interleaved`, and otherwise one from each half.
    """
    count = cos.shape[-1]
    turned, rest = x.to(cos.dtype).split([2 * count, x.shape[-1] - 2 * count], -1)
    shape, axis = ((count, 2), -1) if interleaved else ((2, count), -2)
    a, b = torch.unflatten(turned, -1, shape).unbind(axis)
    turned = torch.stack([a * cos - b * sin, a * sin + b * cos], axis).flatten(-2)
    return torch.cat([turned, rest], -1)
