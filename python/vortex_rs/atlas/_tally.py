"""Everything that a fitter remembers of its rows, as immutable values that merge."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self, TypeVar

import numpy as np

from vortex_rs import _native
from vortex_rs._arrays import Array
from vortex_rs.atlas._config import AtlasConfig, check_size
from vortex_rs.atlas._design import Design, Spread, angles, standardise
from vortex_rs.atlas._rows import Batch, Selection, as_sequences

T = TypeVar("T")
Extent = tuple[int, int]


def combine(a: T | None, b: T | None, merge: Callable[[T, T], T]) -> T | None:
    return b if a is None else a if b is None else merge(a, b)


def _span(a: Extent, b: Extent) -> Extent:
    return min(a[0], b[0]), max(a[1], b[1])


@dataclass(frozen=True)
class Layout:
    """What every batch of one fit must agree on."""

    dims: int
    fourier: int
    degree: int
    n_covariates: int
    has_positions: bool

    @classmethod
    def of(cls, batch: Batch, config: AtlasConfig) -> Self:
        if config.positional_harmonics:
            batch.require_positions("the position block")
        if config.sink_positions not in (0, "auto"):
            batch.require_positions("sink_positions")
        uses_positions = bool(config.positional_harmonics or config.sink_positions)
        layout = cls(
            batch.x.dims,
            2 * config.positional_harmonics,
            config.token_frequency_degree if batch.has_frequency else 0,
            batch.n_covariates,
            uses_positions and batch.positions is not None,
        )
        check_size("config and covariates", 1 + sum(map(len, layout.blocks)), layout.dims)
        return layout

    @property
    def blocks(self) -> tuple[range, range, range]:
        """The columns of position, frequency and covariates, not counting the intercept."""
        dense = self.fourier + self.degree
        return (
            range(self.fourier),
            range(self.fourier, dense),
            range(dense, dense + self.n_covariates),
        )

    def check_same(self, new: Self, source: str) -> None:
        for what, before, now in (
            ("dims in x", self.dims, new.dims),
            ("frequency columns (from token_ids or log_frequency)", self.degree, new.degree),
            ("columns of covariates", self.n_covariates, new.n_covariates),
        ):
            if before != now:
                raise ValueError(f"{source} has {now} {what}; earlier rows had {before}")
        if self.has_positions != new.has_positions:
            raise ValueError(
                f"positions must be known for both {source} and earlier rows, or neither"
            )


@dataclass(frozen=True)
class Part:
    """Rows that a regression can use. Frequency is standardised by these rows' own spread."""

    layout: Layout
    moments: _native.Moments
    positions: Extent
    frequency: Spread | None

    @classmethod
    def of(
        cls, batch: Batch, rows: Selection, layout: Layout, design: Design, frequency: Array | None
    ) -> Self | None:
        if not len(rows):
            return None
        spread = None
        if frequency is not None:
            spread = Spread.of(values := rows.take(frequency))
            if len(rows) < len(frequency) // 8:
                scores = np.empty_like(frequency)
                scores[rows.indices] = standardise(values, spread.mean, spread.sd)
            else:
                scores = standardise(frequency, spread.mean, spread.sd)
            design = replace(design, frequency=scores)
        x = batch.x
        moments = _native.accumulate(as_sequences(x.array), design, rows.indices, x.threads)
        extent = rows.extent(design.positions) if layout.has_positions else (0, 0)
        return cls(layout, moments, extent, spread)

    def merged(self, other: Self) -> Self:
        share = other.moments.count / (self.moments.count + other.moments.count)
        spread = combine(self.frequency, other.frequency, lambda a, b: a.merged(b, share))
        moments = self._moments_for(spread).merged(other._moments_for(spread))
        return type(self)(self.layout, moments, _span(self.positions, other.positions), spread)

    def _moments_for(self, new: Spread | None) -> _native.Moments:
        old = self.frequency
        if old is None or new is None or new.sd == 0:
            return self.moments
        shift, scale = (old.mean - new.mean) / new.sd, old.sd / new.sd
        return self.moments.restandardised(self.layout.fourier, self.layout.degree, shift, scale)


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
    def of(cls, batch: Batch, config: AtlasConfig, layout: Layout, frequency: Array | None) -> Self:
        design = Design(angles(config), degree=layout.degree, covariates=batch.covariates)
        seen, body, undecided, sinks = None, batch.used, None, {}
        if layout.has_positions and len(batch.real):
            positions = batch.require_positions("the fit")
            design = replace(design, positions=positions)
            seen = batch.real.extent(positions)
            if config.sink_positions == "auto":
                first = batch.used.where(positions == 0)
                undecided = Part.of(batch, first, layout, design, frequency)
                body = batch.used.where(positions > 0)
            elif config.sink_positions:
                sinks = _sink_moments(batch, positions, config.sink_positions)
                body = batch.used.where(positions >= config.sink_positions)
        return cls(layout, seen, Part.of(batch, body, layout, design, frequency), undecided, sinks)

    def merged(self, other: Self) -> Self:
        shared = self.sinks.keys() & other.sinks.keys()
        sinks = {
            position: self.sinks[position].merged(other.sinks[position]) for position in shared
        }
        return type(self)(
            self.layout,
            combine(self.seen, other.seen, _span),
            combine(self.body, other.body, Part.merged),
            combine(self.undecided, other.undecided, Part.merged),
            self.sinks | other.sinks | sinks,
        )


def _sink_moments(batch: Batch, positions: Array, count: int) -> dict[int, _native.Moments]:
    rows = batch.used.where(positions < count).indices
    at, x = positions[rows], as_sequences(batch.x.array)
    return {
        int(position): _native.accumulate(x, Design(), rows[at == position], batch.x.threads)
        for position in np.unique(at)
    }
