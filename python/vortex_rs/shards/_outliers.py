"""Rows whose norm is far above the rest, such as sinks at the start of a document."""

from dataclasses import dataclass, field
from typing import Self

import numpy as np

from vortex_rs import _native
from vortex_rs._arrays import Array
from vortex_rs.atlas._bulk import AtlasConfig, Batch, Moments, as_sequences

# A bin is a float64 without this many of its last bits, which leaves a width of 1 part in 2,048.
_DROPPED_BITS = 41
# Rows are worth a warning if they are this many times the median, and at most this share of all.
_FAR, _FEW = 4, 0.05


class OutlierWarning(UserWarning):
    """A handful of rows hold most of the variance, so the fit is mostly about them."""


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
    def _lower_edges(self) -> Array:
        edges: Array = (self.bins << _DROPPED_BITS).view(np.float64)
        return edges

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

    def accounts_for(self, moments: Moments) -> bool:
        """Whether ordinary rows like those of this sample make up most of these rows' variance."""
        near, variance = self._upper_edges <= _FAR * self.median, moments.x_squares.sum()
        if not near.any():
            return False
        typical = np.average(self._lower_edges[near] ** 2, weights=self.counts[near])
        expected = moments.count * (typical - moments.x_mean @ moments.x_mean)
        return bool(expected > 0.75 * variance)

    def warning(self, moments: Moments) -> str | None:
        """`moments` are those of the rows that were counted."""
        mean_norm, total_squares = np.linalg.norm(moments.x_mean), moments.x_squares.sum()
        far = self._upper_edges > _FAR * self.median
        count = int(self.counts[far].sum())
        if not 0 < count <= _FEW * self.counts.sum() or not total_squares:
            return None
        # By the triangle inequality, a row is at least this far from the mean.
        distances = np.maximum(self._upper_edges[far] - mean_norm, 0)
        share = min(self.counts[far] @ distances**2 / total_squares, 1.0)
        if share < 0.5:
            return None
        return (
            f"{count:,} of {int(self.counts.sum()):,} rows are outliers, with norms over {_FAR} "
            f"times the median, and hold about {share:.0%} of the variance. --max-norm {_FAR} "
            "leaves them out of the fit"
        )
