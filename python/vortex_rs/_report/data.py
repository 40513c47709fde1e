"""Gathers what a report plots, from rows before and after cleaning."""

import numpy as np

from vortex_rs._core.arrays import Array
from vortex_rs.atlas._distributed import (
    Atlas,
    Batch,
    Evaluation,
    Fitted,
    Measurement,
    combine,
    even_bins,
    nuisance_design,
    row_norms,
)

_POSITION_BINS, _FREQUENCY_BINS, _FIRST_POSITIONS = 256, 24, 16


class BinnedMeans:
    """The mean of some values in each bin, before and after cleaning."""

    def __init__(self, bins: int, values: int) -> None:
        self._sums, self._counts = np.zeros((bins, 1 + 2 * values)), np.zeros(bins)

    def add(self, bins: Array, where: Array, before: Array, after: Array) -> None:
        np.add.at(self._sums, bins, np.column_stack([where, before, after]))
        np.add.at(self._counts, bins, 1)

    def result(self) -> tuple[Array, Array, Array]:
        """The means of `where`, `before` and `after`, for the bins that have rows."""
        means = self._sums[self._counts > 0] / self._counts[self._counts > 0, None]
        before, after = np.hsplit(means[:, 1:], 2)
        return means[:, 0], before, after


class ReportData:
    """Running means for the report's plots.

    Attributes:
        helix: By position, the rows' projections on the fitted position curve's three main axes.
        trend: By log frequency, their projection on the fitted frequency curve's main axis.
        norms: Their norm at each of the first positions, where an attention sink shows.
    """

    def __init__(self, atlas: Atlas) -> None:
        self.atlas, self._fitted, self.n_rows = atlas, Fitted(atlas), 0
        self.helix = BinnedMeans(_POSITION_BINS, 3)
        self.trend = BinnedMeans(_FREQUENCY_BINS, 1)
        self.norms = BinnedMeans(_FIRST_POSITIONS, 1)
        self._directions = _directions(self._fitted)
        self._sums: Measurement | None = None

    @property
    def evaluation(self) -> Evaluation | None:
        """The atlas's held-out evaluation or, if it has none, the evaluation on the rows added."""
        return self.atlas.held_out if self._sums is None else self._sums.evaluation()

    def add(self, batch: Batch) -> None:
        atlas, fitted = self.atlas, self._fitted
        if atlas.held_out is None:
            self._sums = combine(self._sums, fitted.measure(batch, None), Measurement.merged)
        batch, clean = fitted.clean(batch)
        both, body = (batch.x.array.astype(clean.dtype, copy=False), clean), batch.used
        self.n_rows += len(body)
        if (positions := batch.positions) is not None:
            first = body.where(positions < _FIRST_POSITIONS)
            at = first.take(positions)
            self.norms.add(at, at, *(row_norms(each, first) for each in both))
            body = body.where(positions >= atlas.sink_positions)
        with np.errstate(all="ignore"):
            directions = self._directions.astype(clean.dtype)
            projected = [body.take(each.reshape(-1, batch.x.dims) @ directions) for each in both]
        if positions is not None and atlas.config.positional_harmonics:
            at = body.take(positions)
            bins = even_bins(at, *fitted.position_range, _POSITION_BINS)
            self.helix.add(bins, at, *(each[:, :3] for each in projected))
        limits, vocabulary = fitted.log_frequency_range, fitted.vocabulary
        if limits and vocabulary and batch.token_ids is not None:
            at = vocabulary.look_up(body.take(batch.token_ids)).clip(*limits)
            bins = even_bins(at, *limits, _FREQUENCY_BINS)
            self.trend.add(bins, at, *(each[:, 3] for each in projected))


def _directions(fitted: Fitted) -> Array:
    """(dims, 4): three main axes of the fitted position curve, then one of the frequency curve."""
    atlas, limits = fitted.atlas, fitted.log_frequency_range
    n_fourier = 2 * atlas.config.positional_harmonics
    positions = np.linspace(*fitted.position_range, _POSITION_BINS).astype(np.int64)
    logs = None if limits is None else np.linspace(*limits, _POSITION_BINS)
    z = nuisance_design(
        positions, logs, config=atlas.config, frequency_moments=atlas.frequency_moments
    )
    directions = np.zeros((atlas.coefficients.shape[1], 4))
    for columns, target in (
        (np.s_[1 : 1 + n_fourier], directions[:, :3]),
        (np.s_[1 + n_fourier : z.shape[1]], directions[:, 3:]),
    ):
        curve = z[:, columns] @ atlas.coefficients[columns]
        axes = np.linalg.svd(curve - curve.mean(0), full_matrices=False)[2][: target.shape[1]]
        target[:, : len(axes)] = axes.T
    return directions
