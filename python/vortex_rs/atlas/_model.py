"""Blocks with their coefficients: all that it takes to predict a row."""

from typing import Any

from vortex_rs import _native
from vortex_rs._arrays import Array
from vortex_rs.atlas._apply import apply
from vortex_rs.atlas._blocks import Blocks
from vortex_rs.atlas._design import Design
from vortex_rs.atlas._rows import Batch, Selection


class Model:
    def __init__(self, blocks: Blocks, coefficients: Array) -> None:
        self.blocks, self.constant, self.slopes = blocks, coefficients[0], coefficients[1:]
        self._predictor: _native.Predictor | None = None

    def check(self, batch: Batch, rows: Selection) -> None:
        batch.x.require_dims(len(self.constant))
        for block in self.blocks:
            block.check(batch, rows)

    def design(self, batch: Batch) -> Design:
        design = Design()
        for block in self.blocks:
            block.describe(design, batch)
        return design

    def apply(self, batch: Batch, rows: Selection, sign: float, out: Any = None) -> Any:
        """Adds `sign` times the prediction to these rows, which have been checked."""
        design = self.design(batch)
        if self._predictor is None:
            self._predictor = _native.Predictor(design, self.constant, self.slopes, batch.x.threads)
        return apply(self._predictor, design, batch.x, rows, sign, out)
