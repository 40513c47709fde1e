"""A small table of the mean row for each key. It is immutable, and tables can be merged."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from vortex_rs import _native
from vortex_rs._core.arrays import Array
from vortex_rs.atlas import _groups
from vortex_rs.atlas._design import Design, Given
from vortex_rs.atlas._rows import Activations, Selection, as_sequences


@dataclass(frozen=True, eq=False)
class KeyedMeans:
    # For each key, in ascending order: the mean of its rows, and their number.
    keys: Array
    means: Array
    counts: Array

    def __len__(self) -> int:
        return len(self.keys)

    @classmethod
    def empty(cls) -> Self:
        return cls(np.empty(0, np.int64), np.empty((0, 0)), np.empty(0, np.int64))

    @classmethod
    def of(cls, x: Activations, covariates: Array | None, keys: Array, rows: Selection) -> Self:
        """The means of x and then of any covariates. `keys` has one for each of `rows`."""
        if not len(rows):
            return cls.empty()
        groups, data = np.zeros(len(x.rows), np.int64), as_sequences(x.array)
        distinct, groups[rows.indices] = np.unique(keys, return_inverse=True)
        design = Design(dense=[] if covariates is None else [Given("covariates", covariates)])
        # This raises for a row that is not finite, which the sums by group would take in.
        _native.accumulate(data, design, rows.indices, x.threads)
        sums = _native.GroupSums(x.dims, 0 if covariates is None else covariates.shape[-1])
        sums.add(data, design, groups, rows.indices, x.threads)
        found = _groups.as_arrays(sums)
        order, counts = found["groups"].argsort(), found["counts"].astype(np.int64)
        means = found["rows"][0] + found["rows"][1:] / counts[:, None]
        return cls(distinct, means[order], counts[order])

    @classmethod
    def counting(cls, keys: Array) -> Self:
        """A table of counts alone, whose means have no columns."""
        distinct, counts = np.unique(keys, return_counts=True)
        return cls(distinct, np.empty((len(distinct), 0)), counts)

    def merged(self, other: Self) -> Self:
        if not self or not other:
            return self or other
        keys = np.union1d(self.keys, other.keys)
        means, counts = np.zeros((len(keys), self.means.shape[1])), np.zeros(len(keys), np.int64)
        for part in (self, other):
            places = keys.searchsorted(part.keys)
            counts[places] += part.counts
            means[places] += (part.means - means[places]) * (part.counts / counts[places])[:, None]
        return type(self)(keys, means, counts)
