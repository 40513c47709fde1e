"""The sufficient statistics of a fit's rows. They are immutable, and can be merged.

The sums by token are kept apart, in `_groups.py`, because those are updated in place.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self, TypeVar

import numpy as np

from vortex_rs import _native
from vortex_rs._core.arrays import Array
from vortex_rs.atlas._blocks import COLUMNS
from vortex_rs.atlas._blocks.base import Columns, Setup, design_of
from vortex_rs.atlas._blocks.offsets import OffsetSums
from vortex_rs.atlas._blocks.position import uses_positions
from vortex_rs.atlas._blocks.prefixes import Prefixes, Shared
from vortex_rs.atlas._blocks.tokens import TokenSums
from vortex_rs.atlas._config import AtlasConfig, check_size
from vortex_rs.atlas._design import Design
from vortex_rs.atlas._rows import Batch, Extent, Selection, as_sequences, span

T = TypeVar("T")
# The strata of ordinary rows. `BODY` has the rows past the possible sinks. With
# `sink_positions="auto"`, `FIRST` has those of position 0, which join the body unless that position
# proves to be a sink. `_outliers.py` explains strata, and numbers the others.
BODY, FIRST = 0, 1


def combine(a: T | None, b: T | None, merge: Callable[[T, T], T]) -> T | None:
    """Merges two values, either of which may be missing."""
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
        """Each block's range of design columns, not counting the intercept."""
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
class Stratum:
    """The sums of one set of rows, and the blocks of columns that those rows alone define."""

    blocks: dict[str, Columns]
    moments: _native.Moments
    # The rows' norms. It is empty if the fit keeps every row.
    norms: _native.Histogram
    offsets: OffsetSums

    @classmethod
    def of(
        cls,
        batch: Batch,
        rows: Selection,
        setup: Setup,
        tokens: TokenSums | None,
        stratum: int,
        counts_norms: bool,
        shared: Shared,
    ) -> Self:
        blocks = {name: kind.of(batch, rows, setup) for name, kind in COLUMNS.items()}
        design, x = design_of(blocks.values(), batch), batch.x
        groups = None if tokens is None else tokens.include(rows, blocks, stratum)
        data = as_sequences(x.array)
        found = _native.accumulate_for_fit(
            data, design, rows.indices, x.threads, groups, counts_norms
        )
        return cls(blocks, *found, OffsetSums.of(batch, rows, shared.following))

    def merged(self, other: Self) -> Self:
        share = other.moments.count / (self.moments.count + other.moments.count)
        blocks = {name: own.merged(other.blocks[name], share) for name, own in self.blocks.items()}
        moments = self._moments_for(blocks).merged(other._moments_for(blocks))
        norms, offsets = self.norms.merged(other.norms), self.offsets.merged(other.offsets)
        return type(self)(blocks, moments, norms, offsets)

    def with_setup(self, setup: Setup) -> Self:
        blocks = {name: block.with_setup(setup) for name, block in self.blocks.items()}
        return replace(self, blocks=blocks)

    def _moments_for(self, blocks: dict[str, Columns]) -> _native.Moments:
        moments, first = self.moments, 0
        for name, block in self.blocks.items():
            moments = block.converted(moments, first, blocks[name])
            first += block.width
        return moments


Strata = dict[int, Stratum]
# Splits the rows of `BODY` or `FIRST` into strata.
Split = Callable[[int, Selection], dict[int, Selection]]


def of_population(strata: Strata, population: int) -> Strata:
    """The stratum `BODY` or `FIRST` and those that were set aside from it, in order of number."""
    return {number: strata[number] for number in sorted(strata) if number % 2 == population}


@dataclass(frozen=True)
class SufficientStats:
    """Everything that a fitter remembers of its rows, apart from the sums by token."""

    layout: Layout
    # The range of positions in all rows but padding, so excluded rows count.
    seen: Extent | None
    strata: Strata
    # With a fixed number of sinks: the moments of x alone at each of their positions.
    sinks: dict[int, _native.Moments]
    prefixes: Prefixes

    @classmethod
    def of(
        cls,
        batch: Batch,
        setup: Setup,
        layout: Layout,
        tokens: TokenSums | None,
        split: Split | None,
        shared: Shared,
    ) -> Self:
        """Sums one batch, and registers its rows with `tokens`.

        Without `split`, no row is set aside and no norm is taken.
        """
        prefixes = Prefixes.of_batch(batch, shared.pairs)
        batch = batch.using(prefixes.others(batch, batch.used))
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
        strata = {}
        for population, rows in ((BODY, body), (FIRST, first)):
            if rows is not None and len(rows):
                for number, some in (
                    split(population, rows) if split else {population: rows}
                ).items():
                    strata[number] = Stratum.of(
                        batch, some, setup, tokens, number, split is not None, shared
                    )
        return cls(layout, seen, strata, sinks, prefixes)

    def merged(self, other: Self) -> Self:
        strata = _merged(self.strata, other.strata, Stratum.merged)
        if strata.keys() - {BODY, FIRST}:
            # Sums that overflow when joined must fail now, while the fitter can stay as it was.
            functools.reduce(_native.Moments.merged, (part.moments for part in strata.values()))
        return type(self)(
            self.layout,
            combine(self.seen, other.seen, span),
            strata,
            _merged(self.sinks, other.sinks, _native.Moments.merged),
            self.prefixes.merged(other.prefixes),
        )

    @property
    def shared(self) -> Shared:
        """The shared prefixes that these rows had."""
        if not self.prefixes:
            return Shared()
        following = [part.offsets.rows.keys for part in self.strata.values()]
        return Shared(
            self.prefixes.keys, functools.reduce(np.union1d, following, Shared().following)
        )

    def with_setup(self, setup: Setup) -> Self:
        return replace(self, strata={n: part.with_setup(setup) for n, part in self.strata.items()})


def _merged(a: dict[int, T], b: dict[int, T], merge: Callable[[T, T], T]) -> dict[int, T]:
    return a | b | {key: merge(a[key], b[key]) for key in a.keys() & b.keys()}


def _sink_moments(batch: Batch, positions: Array, count: int) -> dict[int, _native.Moments]:
    rows = batch.used.where(positions < count).indices
    at, x = positions[rows], as_sequences(batch.x.array)
    return {
        int(position): _native.accumulate(x, Design(), rows[at == position], batch.x.threads)
        for position in np.unique(at)
    }
