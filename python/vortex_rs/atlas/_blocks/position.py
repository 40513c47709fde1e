"""Fourier columns of the position."""

from dataclasses import dataclass, replace
from typing import Self

from vortex_rs.atlas._blocks.base import Columns, Setup
from vortex_rs.atlas._config import AtlasConfig
from vortex_rs.atlas._design import Design, Waves, angles
from vortex_rs.atlas._file import Stored
from vortex_rs.atlas._gaps import Gaps, gaps_in, shared_gaps
from vortex_rs.atlas._rows import Batch, Extent, Selection, span


@dataclass(frozen=True)
class Position(Columns):
    label = "Fourier columns"

    angles: tuple[float, ...]
    # The range of positions in the regression's rows (`fitted`), and in all rows but padding
    # (`seen`).
    fitted: Extent
    seen: Extent = (0, 0)
    # The runs of positions within `fitted` that had no rows. A finished atlas keeps only the gaps
    # in which its prediction is unusable.
    gaps: Gaps = ()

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
        block = cls(angles(setup.config), rows.extent(batch.positions))
        if not block.angles or (batch.positions_are_assumed and batch.used is batch.real):
            return block
        return replace(block, gaps=gaps_in(batch.positions, rows, block.fitted))

    def merged(self, other: Self, share: float) -> Self:
        gaps = shared_gaps((self.fitted, self.gaps), (other.fitted, other.gaps))
        return replace(self, fitted=span(self.fitted, other.fitted), gaps=gaps)

    def check(self, batch: Batch, rows: Selection) -> None:
        if self.angles:
            positions, (low, high) = batch.require_positions("the position block"), self.seen
            reason = f"the fit saw only positions {low} to {high}, and cannot extrapolate"
            rows.refuse((positions < low) | (positions > high), "positions", positions, reason)
            for low, high in self.gaps:
                reason = f"the fit had no rows at positions {low} to {high}, and cannot bridge them"
                rows.refuse(
                    (positions >= low) & (positions <= high), "positions", positions, reason
                )

    def describe(self, design: Design, batch: Batch) -> None:
        if self.angles:
            design.waves = Waves(self.angles, batch.require_positions("the fit"), self.fitted)

    def stored(self) -> Stored:
        fields = {"seen_positions": self.seen, "fitted_positions": self.fitted}
        return Stored(fields | ({"position_gaps": self.gaps} if self.gaps else {}), {})

    @classmethod
    def restored(cls, config: AtlasConfig, stored: Stored) -> Self:
        fitted, seen = stored.fields["fitted_positions"], stored.fields["seen_positions"]
        gaps = tuple(map(tuple, stored.fields.get("position_gaps", ())))
        return cls(angles(config), tuple(fitted), tuple(seen), gaps)


def uses_positions(config: AtlasConfig) -> bool:
    return bool(config.positional_harmonics or config.sink_positions)
