"""Checks the `layer` argument, and names each layer's folder."""

import re
from typing import Any

import numpy as np

from vortex_rs._core import checks
from vortex_rs._core.extras import needs

# An index into `hidden_states`, a module's name for its output, or that name and ":input".
Layer = int | str


def checked_layers(layer: Any) -> list[Layer]:
    """The distinct layers: indices in order, and then names in alphabetical order."""
    is_many = np.iterable(layer) and not isinstance(layer, str | bytes)
    found = set(map(_checked, layer if is_many else [layer]))
    if not found:
        raise ValueError("layer is empty; expected at least one index or module's name")
    layers = sorted(found, key=lambda each: (isinstance(each, str), each))
    folders: dict[str, Layer] = {}
    for each in layers:
        if (other := folders.setdefault(folder_name(each).casefold(), each)) != each:
            raise ValueError(
                f"layer has {other!r} and {each!r}, which would share the folder "
                f"{folder_name(each)}. Harvest each on its own"
            )
    return layers


def folder_name(layer: Layer) -> str:
    """Windows allows no colon in a name, so ":input" becomes "-input"."""
    return "layer-" + re.sub(r"[^\w.]", "-", str(layer))


def _checked(layer: object) -> Layer:
    if not isinstance(layer, str):
        return checks.integer("layer", layer, 0)
    with needs("hf"):
        from vortex_rs.atlas.torch.interface import checked_layer

    return checked_layer(str(layer))
