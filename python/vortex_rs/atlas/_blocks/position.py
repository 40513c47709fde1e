"""Fourier columns of the position."""

from dataclasses import dataclass, replace
from typing import Self

from vortex_rs.atlas._blocks.base import Columns, Setup
from vortex_rs.atlas._config import AtlasConfig
from vortex_rs.atlas._design import Design, Waves, angles
from vortex_rs.atlas._file import Stored
from vortex_rs.atlas._gaps import Gaps, gaps_in, outside_gaps, shared_gaps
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
    # Shared prefixes leave gaps that other text must be able to cross. So a position in a gap is
    # refused only past this one, which is the last of any prefix.
    bridged_to: int = 0

    @property
    def width(self) -> int:
        return 2 * len(self.angles)

    @property
    def refused_gaps(self) -> Gaps:
        first = self.bridged_to + 1
        return tuple((max(low, first), high) for low, high in self.gaps if high >= first)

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
            for low, high in self.refused_gaps:
                reason = f"the fit had no rows at positions {low} to {high}, and cannot bridge them"
                rows.refuse(
                    (positions >= low) & (positions <= high), "positions", positions, reason
                )

    def describe(self, design: Design, batch: Batch) -> None:
        if self.angles:
            positions = batch.require_positions("the fit")
            if self.bridged_to:
                positions = outside_gaps(positions, self.gaps)
            design.waves = Waves(self.angles, positions, self.fitted)

    def stored(self) -> Stored:
        fields = {"seen_positions": self.seen, "fitted_positions": self.fitted}
        optional = {"position_gaps": self.gaps, "gaps_bridged_to": self.bridged_to}
        return Stored(fields | {name: value for name, value in optional.items() if value}, {})

    @classmethod
    def restored(cls, config: AtlasConfig, stored: Stored) -> Self:
        fitted, seen = stored.fields["fitted_positions"], stored.fields["seen_positions"]
        gaps = tuple(map(tuple, stored.fields.get("position_gaps", ())))
        bridged_to = stored.fields.get("gaps_bridged_to", 0)
        return cls(angles(config), tuple(fitted), tuple(seen), gaps, bridged_to)


def uses_positions(config: AtlasConfig) -> bool:
    return bool(config.positional_harmonics or config.sink_positions)
