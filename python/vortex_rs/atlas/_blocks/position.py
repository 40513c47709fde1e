"""Fourier columns of the position."""

from dataclasses import dataclass, replace
from typing import Self

from vortex_rs.atlas._blocks.base import Columns, Setup
from vortex_rs.atlas._config import AtlasConfig
from vortex_rs.atlas._design import Design, Waves, angles
from vortex_rs.atlas._file import Stored
from vortex_rs.atlas._rows import Batch, Extent, Selection, span


@dataclass(frozen=True)
class Position(Columns):
    label = "Fourier columns"

    angles: tuple[float, ...]
    # The lowest and highest position of the regression's rows, and of any real row.
    fitted: Extent
    seen: Extent = (0, 0)

    @property
    def width(self) -> int:
        return 2 * len(self.angles)

    @classmethod
    def width_for(cls, batch: Batch, config: AtlasConfig) -> int:
        if config.positional_harmonics:
            batch.require_positions("the position block")
        return 2 * config.positional_harmonics

    @classmethod
    def of(cls, batch: Batch, rows: Selection, setup: Setup) -> Self:
        if batch.positions is None or not uses_positions(setup.config):
            return cls((), (0, 0))
        return cls(angles(setup.config), rows.extent(batch.positions))

    def merged(self, other: Self, share: float) -> Self:
        return replace(self, fitted=span(self.fitted, other.fitted))

    def check(self, batch: Batch, rows: Selection) -> None:
        if self.angles:
            positions, (low, high) = batch.require_positions("the position block"), self.seen
            reason = f"the fit saw only positions {low} to {high}, and cannot extrapolate"
            rows.refuse((positions < low) | (positions > high), "positions", positions, reason)

    def describe(self, design: Design, batch: Batch) -> None:
        if self.angles:
            design.waves = Waves(self.angles, batch.require_positions("the fit"), self.fitted)

    def stored(self) -> Stored:
        return Stored({"seen_positions": self.seen, "fitted_positions": self.fitted}, {})

    @classmethod
    def restored(cls, config: AtlasConfig, stored: Stored) -> Self:
        fitted, seen = stored.fields["fitted_positions"], stored.fields["seen_positions"]
        return cls(angles(config), tuple(fitted), tuple(seen))


def uses_positions(config: AtlasConfig) -> bool:
    return bool(config.positional_harmonics or config.sink_positions)
