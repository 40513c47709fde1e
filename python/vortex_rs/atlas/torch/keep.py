"""Decides which rows a hook point shows: those of the kinds that the atlas was fitted on."""

import torch
from torch import Tensor

from vortex_rs.atlas._model import Model
from vortex_rs.atlas._provenance import Provenance
from vortex_rs.atlas.torch.terms import find_pairs


class KeepRule:
    """The torch form of `Atlas.keep_mask`."""

    def __init__(self, atlas: Model, provenance: Provenance) -> None:
        self._sinks, self._threshold = len(atlas.blocks.sinks.counts), provenance.outlier_threshold
        self._excluded = torch.tensor(provenance.excluded_tokens or (), dtype=torch.long)
        self._prefixes = torch.tensor(atlas.blocks.prefixes.keys)

    @property
    def needs_token_ids(self) -> bool:
        return bool(len(self._excluded) or len(self._prefixes))

    def mask(self, h: Tensor, token_ids: Tensor | None, positions: Tensor, real: Tensor) -> Tensor:
        """(batch, length): False on padding, sinks, shared prefixes, excluded tokens and outliers.

        Args:
            h: (batch, length, dims). The other arguments are (batch, length), on its device.
            token_ids: None only if `needs_token_ids` is False.
            real: False on padding.
        """
        keep = real & (positions >= self._sinks)
        if token_ids is not None and len(self._excluded):
            keep &= ~torch.isin(token_ids, self._excluded.to(h.device))
        if token_ids is not None and len(self._prefixes):
            keep &= ~find_pairs(self._prefixes.to(h.device), positions, token_ids)[1]
        if self._threshold is not None:
            wide = torch.promote_types(h.dtype, torch.float32)
            keep &= ~(torch.linalg.vector_norm(h.detach(), dim=-1, dtype=wide) > self._threshold)
        return keep
