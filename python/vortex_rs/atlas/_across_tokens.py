"""Measures frequency as what different tokens of one frequency share.

The obvious measure, the variance between the means of frequency bins, fails because a bin near the
top holds only a few tokens. Its mean is then mostly those tokens' identity. So only products of
rows of *different* tokens are summed, in which a token's own direction cancels.

That needs a sum of rows for each token. To bound the memory, tokens are pooled into *groups*. A
token stays in one group, so pooling only leaves some pairs of tokens out, and adds no bias.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from vortex_rs._core.arrays import Array
from vortex_rs.atlas._bins import even_bins
from vortex_rs.atlas._tokens import Vocabulary

FREQUENCY_BINS = 16
# The groups of one bin have about `_VALUES` sums in all, but there may always be `_FEWEST` groups.
_VALUES, _FEWEST = 1 << 17, 16
# Group numbers cannot be negative, so this is the number of the group at log frequency 0.
_ZERO = 1 << 40

# The lowest and the highest log frequency, between which the bins have equal widths.
Limits = tuple[float, float]


def groups_per_bin(width: int) -> int:
    """A power of two, for rows of `width` values."""
    return max(_VALUES >> (width - 1).bit_length(), _FEWEST)


def limits_of(log_frequency: Array) -> Limits:
    counted = log_frequency[np.isfinite(log_frequency)]
    return float(counted.min()), float(counted.max())


@dataclass(frozen=True)
class GroupsById:
    """Deals the tokens of each bin out to `per_bin` groups in turn.

    The commonest tokens are in bins with fewer tokens than that, so each has its own group. Tokens
    that were never counted have another `per_bin` groups, in the rarest bin.
    """

    per_bin: int
    limits: Limits

    def table(self, vocabulary: Vocabulary) -> Array:
        """The group of each counted token, by id. The rest, and one entry past the end, are −1."""
        ids = np.flatnonzero(np.isfinite(vocabulary.log_frequency))
        bins = even_bins(vocabulary.log_frequency[ids], *self.limits, FREQUENCY_BINS)
        order = np.argsort(bins.astype(np.uint8), kind="stable")
        table = np.full(len(vocabulary.log_frequency) + 1, -1)
        table[ids[order]] = 2 * self.per_bin * bins[order] + np.arange(len(ids)) % self.per_bin
        return table

    def of(self, token_ids: Array, table: Array) -> Array:
        groups = table.take(token_ids, mode="clip")
        return np.where(groups < 0, self.per_bin + token_ids % self.per_bin, groups)

    def bins(self, groups: Array) -> Array:
        return groups // (2 * self.per_bin)

    def limits_for(self, groups: Array) -> Limits:
        return self.limits


@dataclass(frozen=True)
class GroupsByValue:
    """Without ids, rows count as one token if their log frequency rounds to one multiple of
    1 / `per_unit`. With no `limits`, the bins span the groups that have rows.
    """

    per_unit: int
    limits: Limits | None

    def of(self, log_frequency: Array) -> Array:
        """NaN, which only padding has, goes to any group."""
        reach = _ZERO / self.per_unit
        steps = np.rint(np.fmin(np.fmax(log_frequency, -reach), reach) * self.per_unit)
        groups: Array = steps.astype(np.int64) + _ZERO
        return groups

    def bins(self, groups: Array) -> Array:
        return even_bins(self._values(groups), *self.limits_for(groups), FREQUENCY_BINS)

    def limits_for(self, groups: Array) -> Limits:
        return self.limits or limits_of(self._values(groups))

    def _values(self, groups: Array) -> Array:
        values: Array = (groups - _ZERO) / self.per_unit
        return values


TokenGroups = GroupsById | GroupsByValue


@dataclass(frozen=True)
class JoinedBins:
    """Bins of frequency that each have two groups or more, unless there is only one group.

    Attributes:
        starts: The index of each bin's first group, among the groups in ascending order.
    """

    starts: Array

    @classmethod
    def of(cls, bins: Array) -> Self:
        """Joins any bin of one group to its rarer neighbour, or to the other if it is the rarest.

        `bins` has the bin of each group, in ascending order.
        """
        kept = [len(bins)]
        for start in np.unique(bins, return_index=True)[1][::-1]:
            if kept[-1] - start > 1:
                kept.append(start)
        return cls(np.array([0, *kept[-2:0:-1]]))

    def shared_squares(self, counts: Array, sums: Array) -> Array:
        """For each column: the part of its sum of squares that goes with frequency.

        `counts` is each group's number of rows, and `sums` is (groups, columns), about the mean of
        all rows. The result is an estimate, and can be negative.
        """
        if len(counts) < 2:
            return np.zeros(sums.shape[1])

        def by_bin(values: Array) -> Array:
            return np.add.reduceat(values, self.starts)

        rows = by_bin(counts)
        pairs, products = rows**2 - by_bin(counts**2), by_bin(sums) ** 2 - by_bin(sums**2)
        found: Array = (rows / pairs) @ products
        return found
