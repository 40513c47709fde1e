"""An atlas's blocks with their coefficients, which is everything needed to predict a row."""

import copy
from collections.abc import Iterator
from typing import Any

import numpy as np

from vortex_rs import _native
from vortex_rs._core.arrays import Array
from vortex_rs.atlas._apply import Target, apply
from vortex_rs.atlas._blocks import Blocks
from vortex_rs.atlas._blocks.base import design_of
from vortex_rs.atlas._design import Design
from vortex_rs.atlas._rows import Batch, Selection, as_sequences

# How many values of residuals are computed at a time.
_CHUNK_VALUES = 1 << 22


class Model:
    def __init__(self, blocks: Blocks, coefficients: Array) -> None:
        self.blocks, self.constant, self.slopes = blocks, coefficients[0], coefficients[1:]
        self._predictor: _native.Predictor | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_predictor": None}

    def check(self, batch: Batch, rows: Selection) -> None:
        batch.x.require_dims(len(self.constant))
        for block in self.blocks:
            block.check(batch, rows)

    @property
    def uses_tokens(self) -> bool:
        """Whether a prediction needs each row's token id, or else its log frequency."""
        return bool(self.blocks.frequency.width or len(self.blocks.token.effect_tokens))

    def without_unused(self, batch: Batch) -> Batch:
        """The batch without token ids or log frequency, if this model would refuse them."""
        if not self.uses_tokens:
            batch = copy.copy(batch)
            batch.token_ids = batch.log_frequency = None
        return batch

    def apply(self, batch: Batch, rows: Selection, sign: float, out: Any = None) -> Any:
        """Adds `sign` times the prediction to these rows, which have been checked."""
        design = design_of(self.blocks, batch)
        return apply(self._predictor_for(design, batch), design, batch.x, rows, sign, out)

    def residuals(self, batch: Batch, rows: Selection) -> Iterator[tuple[int, Array, Array]]:
        """The float64 residuals of rows that have been checked, a chunk of adjacent rows at a time.

        For each chunk it yields the number of the first row, the indices within the chunk of the
        selected rows, and a (1, rows, dims) buffer of residuals. Every chunk reuses that buffer.
        """
        design, x, indices = design_of(self.blocks, batch), batch.x, rows.indices
        size = min(len(x.rows), max(1, _CHUNK_VALUES // x.dims))
        buffer, predictor = np.empty((1, size, x.dims)), self._predictor_for(design, batch)
        while len(indices):
            first = int(indices[0])
            some, indices = np.split(indices, [indices.searchsorted(np.uintp(first + size))])
            target = Target(buffer, x.threads, first_row=first)
            predictor.apply(as_sequences(x.array), design, some, -1.0, target)
            yield first, some - first, buffer

    def _predictor_for(self, design: Design, batch: Batch) -> _native.Predictor:
        if self._predictor is None:
            self._predictor = _native.Predictor(design, self.constant, self.slopes, batch.x.threads)
        return self._predictor
