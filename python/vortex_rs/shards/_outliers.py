"""Rows whose norm is far above the rest, such as sinks at the start of a document."""

from dataclasses import dataclass, field
from typing import Self

import numpy as np

from vortex_rs import _native
from vortex_rs._arrays import Array
from vortex_rs.atlas._bulk import AtlasConfig, Batch, as_sequences

# A bin is a float64 without this many of its last bits, which leaves a width of 1 part in 2,048.
_DROPPED_BITS = 41


def norms_of(batch: Batch, config: AtlasConfig, every: int = 1) -> Array:
    """The norms of every so many rows of each sequence. They are NaN for rows that can never be
    outliers: unused ones, sink positions, and rows that are not finite, which a fit has to refuse.
    """
    x, eligible = as_sequences(batch.x.array), batch.used
    if batch.positions is not None:
        sinks = 1 if config.sink_positions == "auto" else config.sink_positions
        eligible = eligible.where(batch.positions >= sinks)
    norms = np.empty(x[:, ::every].shape[:2])
    _native.norms(x[:, ::every], norms.reshape(-1), batch.x.threads)
    flags = True if eligible.flags is None else eligible.flags.reshape(x.shape[:2])[:, ::every]
    return np.where(np.isfinite(norms) & flags, norms, np.nan).reshape(-1)


def without_outliers(batch: Batch, config: AtlasConfig, threshold: float | None) -> Batch:
    return batch if threshold is None else batch.without(norms_of(batch, config) > threshold)


@dataclass(frozen=True)
class Histogram:
    """Counts of norms. It is small, and the same in whatever order parts are merged."""

    bins: Array = field(default_factory=lambda: np.empty(0, np.int64))
    counts: Array = field(default_factory=lambda: np.empty(0))

    @classmethod
    def of(cls, norms: Array) -> Self:
        bins = norms[~np.isnan(norms)].view(np.int64) >> _DROPPED_BITS
        return cls(*np.unique(bins, return_counts=True))

    def merged(self, other: Self) -> Self:
        bins, places = np.unique(np.r_[self.bins, other.bins], return_inverse=True)
        return type(self)(bins, np.bincount(places, np.r_[self.counts, other.counts]))

    @property
    def _upper_edges(self) -> Array:
        edges: Array = ((self.bins + 1) << _DROPPED_BITS).view(np.float64)
        return edges

    @property
    def median(self) -> float:
        """Infinite if there are no rows."""
        if not len(self.bins):
            return np.inf
        return float(self._upper_edges[self.counts.cumsum().searchsorted(self.counts.sum() / 2)])
