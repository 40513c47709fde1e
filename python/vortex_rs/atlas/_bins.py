"""Bins of position and of log frequency, and the variance that their means hold."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from vortex_rs import _native
from vortex_rs._core.arrays import Array
from vortex_rs.atlas import _groups

# Positions below this have a bin each, since a wider bin would average the fast waves away.
EXACT_POSITIONS = 4096


def position_bins(positions: Array, exact: int = EXACT_POSITIONS) -> Array:
    """Gives each position below `exact`, a power of two, its own bin.

    Each later doubling of the position has a quarter as many bins, which bounds their memory.
    """
    if positions.max(initial=0) < exact:
        return positions
    first = exact.bit_length()
    bits = first - 3
    length = np.frexp(np.maximum(positions, exact))[1].astype(np.int64)
    later = exact + ((length - first - 1) << bits) + (positions >> (length - 1 - bits))
    return np.where(positions < exact, positions, later)


def first_positions(bins: Array, exact: int) -> Array:
    """The lowest position in each of the bins that `position_bins` gave."""
    per_doubling = exact // 4
    doublings, within = np.divmod(np.maximum(bins - exact, 0), per_doubling)
    return np.where(bins < exact, bins, (per_doubling + within) << (doublings + 2))


def even_bins(values: Array, low: float, high: float, count: int) -> Array:
    """Assigns each value to one of `count` bins of equal width from `low` to `high`.

    A value outside that range goes to the nearer end. NaN, which only padding has, goes to any bin.
    """
    places = (np.fmin(np.fmax(values, low), high) - low) / ((high - low) or 1) * count
    return np.minimum(places.astype(np.int64), count - 1)


@dataclass(frozen=True)
class BinMeans:
    """For each bin that has rows: the bin's number, its count of rows, and their mean."""

    bins: Array
    counts: Array
    means: Array

    @classmethod
    def of(cls, sums: _native.GroupSums) -> Self:
        found = _groups.as_arrays(sums)
        counts, rows = found["counts"].astype(np.float64), found["rows"]
        return cls(found["groups"].astype(np.int64), counts, rows[0] + rows[1:] / counts[:, None])

    def merged(self, other: Self) -> Self:
        parts = zip(vars(self).values(), vars(other).values(), strict=True)
        return self._pooled(*map(np.concatenate, parts))

    @classmethod
    def _pooled(cls, bins: Array, counts: Array, means: Array) -> Self:
        """Joins the entries that have the same bin."""
        distinct, first, places = np.unique(bins, return_index=True, return_inverse=True)
        totals, pooled = np.bincount(places, counts), means[first]
        for i in np.setdiff1d(np.arange(len(bins)), first):
            place = places[i]
            pooled[place] += counts[i] / totals[place] * (means[i] - means[first[place]])
        return cls(distinct, totals, pooled)

    def centred(self) -> Array:
        """The bins' means, about the mean of all rows."""
        centred: Array = self.means - self.means[0]
        centred -= self.counts @ centred / self.counts.sum()
        return centred

    def signal(self, squares: float) -> float:
        """The sum of squares between the bins, less what noise would put there.

        `squares` is the rows' total sum of squares about their mean. The noise is estimated from
        the spread within bins, so neighbouring bins are joined until they have two rows each on
        average.
        """
        found, rows = self, self.counts.sum()
        while len(found.bins) > max(rows / 2, 1):
            found = self._pooled(found.bins // 2, found.counts, found.means)
        if (bins := len(found.bins)) == 1:
            return 0.0
        centred = found.centred()
        between = float(found.counts @ np.einsum("ij,ij->i", centred, centred))
        return max(between - (bins - 1) * max(squares - between, 0) / float(rows - bins), 0.0)
