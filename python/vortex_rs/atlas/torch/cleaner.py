"""Subtracts an atlas's prediction ν from a layer's activations, and adds it back after an edit."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor

from vortex_rs.atlas._model import Model
from vortex_rs.atlas._provenance import Provenance
from vortex_rs.atlas.torch.calls import Call
from vortex_rs.atlas.torch.keep import KeepRule
from vortex_rs.atlas.torch.nuisance import Nuisance
from vortex_rs.atlas.torch.site import BY_HAND, Layer


class Cleaner:
    """Holds the atlas's tables outside the model, so that they are not in its state dict."""

    def __init__(self, atlas: Model, provenance: Provenance, beyond: str, layer: Layer) -> None:
        self._atlas, self._beyond, self._layer = atlas, beyond, layer
        self._rule = KeepRule(atlas, provenance)
        self._tables: dict[torch.device, Nuisance] = {}
        self._tables_on(torch.device("cpu"))

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """The tables never change, so copies of a model share them."""
        return self

    def through(self, edit: Callable[[Tensor, Tensor], Any], h: Tensor, call: Call) -> Tensor:
        """Gives `edit(h − ν, keep) + ν` on the kept rows, and `h` on the others."""
        if call.token_ids is None and (self._atlas.uses_tokens or self._rule.needs_token_ids):
            raise ValueError(
                "this atlas needs the token id of every row, so call the model with input_ids. If "
                "the model adds rows of its own, hook the layer yourself, with atlas.to_torch()"
            )
        unpadded = h[:, : call.real.shape[1]] if self._layer.is_padded else h
        if unpadded.shape != (shape := (*call.real.shape, self._layer.width)):
            raise ValueError(
                f"the layer's activations have shape {tuple(h.shape)}; expected {shape}, with "
                f"one row for each token. {BY_HAND}"
            )
        ids = None if call.token_ids is None else call.token_ids.to(h.device)
        positions = call.positions.to(h.device)
        keep = self._rule.mask(unpadded, ids, positions, call.real.to(h.device))
        where = keep.nonzero(as_tuple=True)

        nuisance = self._tables_on(h.device)(None if ids is None else ids[where], positions[where])
        wide = torch.promote_types(h.dtype, torch.float32)
        rows = h[where].to(wide)
        clean = (rows - nuisance).to(h.dtype)
        edited = edit(h.new_zeros(shape).index_put_(where, clean), keep)
        if not isinstance(edited, Tensor):
            raise TypeError(f"a hook returned a {type(edited).__name__}; expected a tensor")
        if edited.shape != shape:
            raise ValueError(f"a hook returned shape {tuple(edited.shape)}; expected {shape}")
        # This equals `edited + nuisance`, in an order that returns `h` bit for bit if nothing
        # changed. The gradients of the two detached terms would only cancel.
        change = edited.to(h.device)[where].to(wide) - clean.detach()
        return h.index_put(where, (rows.detach() + change).to(h.dtype))

    def _tables_on(self, device: torch.device) -> Nuisance:
        if device not in self._tables:
            self._tables[device] = Nuisance(self._atlas, self._beyond).to(device)
        return self._tables[device]
