"""What a fitter remembers of its rows, apart from sums by token: immutable values that merge."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self, TypeVar

import numpy as np

from vortex_rs import _native
from vortex_rs._arrays import Array
from vortex_rs.atlas._blocks import COLUMNS
from vortex_rs.atlas._blocks.base import Columns, Setup, design_of
from vortex_rs.atlas._blocks.position import uses_positions
from vortex_rs.atlas._blocks.tokens import TokenSums
from vortex_rs.atlas._config import AtlasConfig, check_size
from vortex_rs.atlas._design import Design
from vortex_rs.atlas._rows import Batch, Extent, Selection, as_sequences, span

T = TypeVar("T")


def combine(a: T | None, b: T | None, merge: Callable[[T, T], T]) -> T | None:
    return b if a is None else a if b is None else merge(a, b)


@dataclass(frozen=True)
class Layout:
    """What every batch of one fit must agree on."""

    dims: int
    # The number of columns in each block that has them.
    widths: dict[str, int]
    has_positions: bool

    @classmethod
    def of(cls, batch: Batch, config: AtlasConfig) -> Self:
        widths = {name: kind.width_for(batch, config) for name, kind in COLUMNS.items()}
        if config.sink_positions not in (0, "auto"):
            batch.require_positions("sink_positions")
        check_size("config and covariates", 1 + sum(widths.values()), batch.x.dims)
        return cls(batch.x.dims, widths, uses_positions(config) and batch.positions is not None)

    @property
    def columns(self) -> dict[str, range]:
        """Those of each block, not counting the intercept."""
        found, start = {}, 0
        for name, width in self.widths.items():
            found[name], start = range(start, start + width), start + width
        return found

    def check_same(self, new: Self, source: str) -> None:
        widths = (
            (kind.label, self.widths[name], new.widths[name]) for name, kind in COLUMNS.items()
        )
        for what, before, now in (("dims in x", self.dims, new.dims), *widths):
            if before != now:
                raise ValueError(f"{source} has {now} {what}; earlier rows had {before}")
        if self.has_positions != new.has_positions:
            raise ValueError(
                f"positions must be known for both {source} and earlier rows, or neither"
            )


@dataclass(frozen=True)
class Part:
    """Rows that a regression can use, with the columns that these rows alone define."""

    blocks: dict[str, Columns]
    moments: _native.Moments

    @classmethod
    def of(
        cls, batch: Batch, rows: Selection, setup: Setup, tokens: TokenSums | None, layer: int
    ) -> Self | None:
        if not len(rows):
            return None
        blocks = {name: kind.of(batch, rows, setup) for name, kind in COLUMNS.items()}
        design, x = design_of(blocks.values(), batch), batch.x
        groups = None if tokens is None else tokens.include(rows, blocks, layer)
        data = as_sequences(x.array)
        return cls(blocks, _native.accumulate(data, design, rows.indices, x.threads, groups))

    def merged(self, other: Self) -> Self:
        share = other.moments.count / (self.moments.count + other.moments.count)
        blocks = {name: own.merged(other.blocks[name], share) for name, own in self.blocks.items()}
        return type(self)(blocks, self._moments_for(blocks).merged(other._moments_for(blocks)))

    def with_setup(self, setup: Setup) -> Self:
        blocks = {name: block.with_setup(setup) for name, block in self.blocks.items()}
        return type(self)(blocks, self.moments)

    def _moments_for(self, blocks: dict[str, Columns]) -> _native.Moments:
        moments, first = self.moments, 0
        for name, block in self.blocks.items():
            moments = block.converted(moments, first, blocks[name])
            first += block.width
        return moments


@dataclass(frozen=True)
class Tally:
    layout: Layout
    # The positions of real rows, excluded ones too.
    seen: Extent | None
    # Rows past the possible sinks.
    body: Part | None
    # Position 0 under "auto", which joins the body unless it proves to be a sink.
    undecided: Part | None
    # With a fixed number of sinks: the moments of x alone at each of their positions.
    sinks: dict[int, _native.Moments]

    @classmethod
    def of(cls, batch: Batch, setup: Setup, layout: Layout, tokens: TokenSums | None) -> Self:
        """Also fills `tokens`: layer 0 from the body, and layer 1 from the undecided rows."""
        seen, body, first, sinks = None, batch.used, None, {}
        if layout.has_positions and len(batch.real):
            positions, count = batch.require_positions("the fit"), setup.config.sink_positions
            seen = batch.real.extent(positions)
            if count == "auto":
                first = batch.used.where(positions == 0)
                body = batch.used.where(positions > 0)
            elif count:
                sinks = _sink_moments(batch, positions, count)
                body = batch.used.where(positions >= count)
        # The body comes first, so that a sink is not the origin of the sums by token.
        main = Part.of(batch, body, setup, tokens, 0)
        undecided = None if first is None else Part.of(batch, first, setup, tokens, 1)
        return cls(layout, seen, main, undecided, sinks)

    def merged(self, other: Self) -> Self:
        shared = self.sinks.keys() & other.sinks.keys()
        sinks = {
            position: self.sinks[position].merged(other.sinks[position]) for position in shared
        }
        return type(self)(
            self.layout,
            combine(self.seen, other.seen, span),
            combine(self.body, other.body, Part.merged),
            combine(self.undecided, other.undecided, Part.merged),
            self.sinks | other.sinks | sinks,
        )

    def with_setup(self, setup: Setup) -> Self:
        body, undecided = (part and part.with_setup(setup) for part in (self.body, self.undecided))
        return replace(self, body=body, undecided=undecided)


def _sink_moments(batch: Batch, positions: Array, count: int) -> dict[int, _native.Moments]:
    rows = batch.used.where(positions < count).indices
    at, x = positions[rows], as_sequences(batch.x.array)
    return {
        int(position): _native.accumulate(x, Design(), rows[at == position], batch.x.threads)
        for position in np.unique(at)
    }
