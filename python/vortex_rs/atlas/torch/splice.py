"""Runs a function on a layer's cleaned activations, inside a transformers model."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor

from vortex_rs.atlas._model import Model
from vortex_rs.atlas._provenance import Provenance
from vortex_rs.atlas.torch import origin
from vortex_rs.atlas.torch.calls import Call, CallTracker
from vortex_rs.atlas.torch.eager import FORCE_EAGER
from vortex_rs.atlas.torch.nuisance import Nuisance
from vortex_rs.atlas.torch.site import BY_HAND, Layer, Stack, checked_layer
from vortex_rs.atlas.torch.text_model import unwrapped

Edit = Callable[[Tensor], Tensor]


def splice(
    atlas: Model,
    provenance: Provenance,
    model: Any,
    edit: Edit,
    layer: int | str | None,
    beyond: str,
    check_origin: bool,
) -> AbstractContextManager[None]:
    """Checks the arguments now, and returns a context that adds the hooks when it is entered."""
    if not callable(edit):
        raise TypeError(f"edit is a {type(edit).__name__}; expected a function or a module")
    frequency = atlas.blocks.frequency
    if atlas.blocks.covariates.width or (frequency.width and frequency.vocabulary is None):
        raise ValueError(
            "this atlas needs covariates or log_frequency, which a model's call does not give. "
            + BY_HAND
        )
    if layer is None and provenance.layer is None:
        raise ValueError("layer is missing, and this atlas does not record one")
    index = checked_layer(provenance.layer if layer is None else layer)
    if check_origin:
        origin.check_model(provenance, model)
    stack = Stack.of(model)
    found = stack.layer(index)
    if check_origin:
        origin.check_layer(provenance, index, stack)
    if found.width != len(atlas.constant):
        raise ValueError(
            f"layer {index} has a width of {found.width}; the fit had {len(atlas.constant)} dims"
        )
    tracker = CallTracker(unwrapped(model), stack.owner)
    state = _Splice(atlas, provenance, edit, beyond, found)
    return _hooked(tracker, stack.hook(index, lambda h: state.change(h, tracker.current())))


@contextmanager
def _hooked(
    tracker: CallTracker, start: Callable[[], AbstractContextManager[None]]
) -> Iterator[None]:
    with FORCE_EAGER, tracker.tracking(), start():
        yield


class _Splice:
    def __init__(
        self, atlas: Model, provenance: Provenance, edit: Edit, beyond: str, layer: Layer
    ) -> None:
        self._atlas, self._edit, self._beyond, self._layer = atlas, edit, beyond, layer
        self._sinks, self._threshold = len(atlas.blocks.sinks.counts), provenance.outlier_threshold
        self._excluded = torch.tensor(provenance.excluded_tokens or (), dtype=torch.long)
        self._tables: dict[torch.device, Nuisance] = {}
        self._tables_on(torch.device("cpu"))

    def change(self, h: Tensor, call: Call) -> Tensor:
        if call.token_ids is None and (self._atlas.uses_tokens or len(self._excluded)):
            raise ValueError(
                "this atlas needs the token id of every row, so call the model with input_ids. If "
                "the model adds rows of its own, hook the layer yourself, with atlas.to_torch()"
            )
        unpadded = h[:, : call.real.shape[1]] if self._layer.is_padded else h
        if unpadded.shape != (expected := (*call.real.shape, self._layer.width)):
            raise ValueError(
                f"the layer's activations have shape {tuple(h.shape)}; expected {expected}, with "
                f"one row for each token. {BY_HAND}"
            )
        where = self._keep_mask(unpadded, call).nonzero(as_tuple=True)
        if not len(where[0]):
            return h

        ids = None if call.token_ids is None else call.token_ids.to(h.device)[where]
        nuisance = self._tables_on(h.device)(ids, call.positions.to(h.device)[where])
        wide = torch.promote_types(h.dtype, torch.float32)
        rows = h[where].to(wide)
        clean = (rows - nuisance).to(h.dtype)
        # A copy, since `edit` may work in place.
        edited = self._edit(clean.clone())
        if not isinstance(edited, Tensor):
            raise TypeError(f"edit returned a {type(edited).__name__}; expected a tensor")
        if edited.shape != clean.shape:
            raise ValueError(
                f"edit returned shape {tuple(edited.shape)}; expected {tuple(clean.shape)}"
            )
        # This equals `edited + nuisance`, in an order that returns `h` bit for bit if nothing
        # changed.
        return h.index_put(where, (rows + (edited.to(wide) - clean.to(wide))).to(h.dtype))

    def _keep_mask(self, h: Tensor, call: Call) -> Tensor:
        """False on the rows that the fit left out: padding, sinks, excluded tokens and outliers."""
        keep = (call.real & (call.positions >= self._sinks)).to(h.device)
        if call.token_ids is not None and len(self._excluded):
            keep &= ~torch.isin(call.token_ids.to(h.device), self._excluded.to(h.device))
        if self._threshold is not None:
            wide = torch.promote_types(h.dtype, torch.float32)
            keep &= ~(torch.linalg.vector_norm(h.detach(), dim=-1, dtype=wide) > self._threshold)
        return keep

    def _tables_on(self, device: torch.device) -> Nuisance:
        if device not in self._tables:
            self._tables[device] = Nuisance(self._atlas, self._beyond).to(device)
        return self._tables[device]
