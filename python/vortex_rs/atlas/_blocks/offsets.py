"""Offsets: a vector that is added to the prediction at each of the first positions after a prefix.

The text after a shared prefix starts at one position in every sequence, and its first tokens differ
sharply from later ones. The Fourier columns are too smooth for that. An offset is the mean of the
regression's residuals at its position, shrunk by as much as noise accounts for.
"""

from dataclasses import dataclass, field
from typing import Self

import numpy as np

from vortex_rs import _native
from vortex_rs._core.arrays import Array, dense
from vortex_rs.atlas._blocks.base import Block, Columns
from vortex_rs.atlas._blocks.prefixes import pair_codes
from vortex_rs.atlas._blocks.tokens import Tokens
from vortex_rs.atlas._config import MAX_VOCABULARY, AtlasConfig
from vortex_rs.atlas._design import Design, Index, Lookup, Waves, angles
from vortex_rs.atlas._file import Stored
from vortex_rs.atlas._means import KeyedMeans
from vortex_rs.atlas._rows import Batch, Selection

# Activations have heavy tails, so the mean of fewer rows is not told from noise.
_FEWEST_ROWS = 8


@dataclass(frozen=True)
class OffsetSums:
    """What gives the mean residual at some positions, once the coefficients are known."""

    # By position: the means of x, then of the covariates.
    rows: KeyedMeans = field(default_factory=KeyedMeans.empty)
    # By `pair_codes`: the count of each token at each position.
    tokens: KeyedMeans = field(default_factory=KeyedMeans.empty)

    @classmethod
    def of(cls, batch: Batch, rows: Selection, wanted: Array) -> Self:
        """The sums of those of `rows` that are at the `wanted` positions."""
        if not len(wanted) or batch.positions is None or batch.token_ids is None:
            return cls()
        rows = rows.where(np.isin(batch.positions, wanted))
        positions = rows.take(batch.positions)
        ids = rows.take(batch.token_ids).clip(max=MAX_VOCABULARY - 1)
        means = KeyedMeans.of(batch.x, batch.covariates, positions, rows)
        return cls(means, KeyedMeans.counting(pair_codes(positions, ids)))

    def merged(self, other: Self) -> Self:
        return type(self)(self.rows.merged(other.rows), self.tokens.merged(other.tokens))

    def residuals(
        self, config: AtlasConfig, frequency: Columns, tokens: Tokens, coefficients: Array
    ) -> Array:
        """(positions, dims): the mean residual at each position."""
        positions, dims = self.rows.keys, coefficients.shape[1]
        waves = _native.design_matrix(Design(Waves(angles(config), positions)), len(positions))
        places, every_id = np.divmod(self.tokens.keys, MAX_VOCABULARY)
        found = np.empty((len(positions), dims))
        for i, (position, means) in enumerate(zip(positions, self.rows.means, strict=True)):
            ids, counts = every_id[places == position], self.tokens.counts[places == position]
            shares = counts / counts.sum()
            powers = [shares @ column for column in frequency.by_token(ids) if column is not None]
            entries = tokens.effect_tokens.entries.take(ids, mode="clip")
            effects = shares[entries >= 0] @ tokens.table[entries[entries >= 0]]
            columns = np.r_[waves[i], powers, means[dims:]]
            found[i] = means[:dims] - columns @ coefficients - effects
        return found


@dataclass(frozen=True, eq=False)
class Offsets(Block):
    # In ascending order. The table is (positions, dims).
    positions: Array
    table: Array

    @classmethod
    def off(cls) -> Self:
        return cls(np.empty(0, np.int64), np.empty((0, 0)))

    @classmethod
    def of(cls, sums: OffsetSums, residuals: Array, variance: float) -> tuple[Self, Array]:
        """The block, and what it takes off each dim's sum of squared residuals.

        `variance` is the mean squared norm of a row's residual.
        """
        counts = sums.rows.counts
        squares = counts * np.square(residuals).sum(1)
        is_kept = (counts >= _FEWEST_ROWS) & (squares > variance)
        counts, residuals = counts[is_kept], residuals[is_kept]
        table = residuals * (1 - variance / squares[is_kept])[:, None]
        return cls(sums.rows.keys[is_kept], table), counts @ (table * (2 * residuals - table))

    def check(self, batch: Batch, rows: Selection) -> None:
        if len(self.positions):
            batch.require_positions("the position block")

    def describe(self, design: Design, batch: Batch) -> None:
        if len(self.positions):
            entries = np.full(self.positions[-1] + 1, -1, np.int64)
            entries[self.positions] = np.arange(len(self.positions))
            index = Index(batch.require_positions("the position block"), entries)
            design.lookups.append(Lookup(index, self.table[None], replaces=False))

    def stored(self) -> Stored:
        arrays = {"offset_positions": self.positions, "position_offsets": self.table}
        return Stored({}, arrays if len(self.positions) else {})

    @classmethod
    def restored(cls, config: AtlasConfig, stored: Stored) -> Self:
        if (positions := stored.arrays.get("offset_positions")) is None:
            return cls.off()
        return cls(positions, dense(stored.arrays["position_offsets"], np.float64))
