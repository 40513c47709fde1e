"""Checks that a module's input or output has one row for each token, once in each pass.

One run cannot show which axis is which, since the length may happen to equal the number of heads
or the width. So the model is run on two inputs that differ in both batch and length.
"""

from typing import Any

from torch import Tensor

from vortex_rs.atlas.torch.hooks import Site
from vortex_rs.atlas.torch.probe import LENGTH, watch

_SHAPES = ((2, LENGTH), (3, LENGTH + 2))


def measure(model: Any, layer: str, site: Site, may_pad: bool) -> tuple[int, bool]:
    """Returns the width at `site`, and whether padding rows follow the tokens' rows there.

    Args:
        layer: The user's name for the site, for errors.
        may_pad: Whether the model is known to pad its input, as Longformer does.
    """
    widths, is_padded = set(), False
    for batch, length in _SHAPES:
        found = _only_tensor(model, layer, site, (batch, length))
        shape = tuple(found.shape)
        has_rows = len(shape) == 3 and shape[0] == batch and shape[1] >= length
        if has_rows:
            widths.add(shape[2])
            is_padded |= shape[1] > length
        if not has_rows or len(widths) > 1 or (is_padded and not may_pad):
            raise ValueError(
                f"layer is {layer!r}, whose {site.side} has shape {shape} for {batch} sequences of "
                f"{length} tokens; expected (batch={batch}, length={length}, dims)"
            )
        if not found.is_floating_point():
            raise ValueError(
                f"layer is {layer!r}, whose {site.side} has dtype {found.dtype}; expected floats"
            )
    return widths.pop(), is_padded


def _only_tensor(model: Any, layer: str, site: Site, shape: tuple[int, int]) -> Tensor:
    [(calls, tensors)] = watch(model, [site], shape)
    if calls > 1:
        raise ValueError(
            f"layer is {layer!r}, which runs {calls} times in a forward pass; expected once"
        )
    if not calls:
        kind = type(model.get_submodule(site.module)).__name__
        raise ValueError(f"layer is {layer!r}, a {kind} that the model never calls on text")
    if not tensors:
        raise ValueError(
            f"layer is {layer!r}, whose {site.side} is not a tensor and does not start with one; "
            "expected (batch, length, dims)"
        )
    return tensors[0]
