"""Gathers what a report plots, from rows before and after cleaning."""

import numpy as np

from vortex_rs._core.arrays import Array
from vortex_rs.atlas._atlas import Atlas
from vortex_rs.atlas._bins import even_bins
from vortex_rs.atlas._design import nuisance_design
from vortex_rs.atlas._evaluation import Evaluation, Measurement
from vortex_rs.atlas._outliers import norms_of
from vortex_rs.atlas._rows import Activations, Batch
from vortex_rs.atlas._tally import combine

_POSITION_BINS, _FREQUENCY_BINS, _FIRST_POSITIONS = 256, 24, 16


class Means:
    """The mean of some values in each bin, before and after cleaning."""

    def __init__(self, bins: int, values: int) -> None:
        self._sums, self._counts = np.zeros((bins, 1 + 2 * values)), np.zeros(bins)

    def add(self, bins: Array, where: Array, before: Array, after: Array) -> None:
        np.add.at(self._sums, bins, np.column_stack([where, before, after]))
        np.add.at(self._counts, bins, 1)

    def result(self) -> tuple[Array, Array, Array]:
        """For bins that have rows: their mean place on the axis, then (bins, values) twice."""
        means = self._sums[self._counts > 0] / self._counts[self._counts > 0, None]
        before, after = np.hsplit(means[:, 1:], 2)
        return means[:, 0], before, after


class Survey:
    def __init__(self, atlas: Atlas) -> None:
        self.atlas, self.n_rows = atlas, 0
        self.helix = Means(_POSITION_BINS, 3)
        self.trend = Means(_FREQUENCY_BINS, 1)
        self.norms = Means(_FIRST_POSITIONS, 1)
        self._directions = _directions(atlas)
        self._sums: Measurement | None = None

    @property
    def evaluation(self) -> Evaluation | None:
        """That of the atlas's held-out sequences, or else of the rows added."""
        return self.atlas.held_out if self._sums is None else self._sums.evaluation()

    def add(self, batch: Batch) -> None:
        atlas, frequency = self.atlas, self.atlas._blocks.frequency
        if atlas.held_out is None:
            self._sums = combine(self._sums, atlas._measure(batch), Measurement.merged)
        atlas._model.check(batch, batch.used)
        batch = atlas._without_outliers(batch)
        clean = atlas._model.apply(batch, batch.used, -1.0)
        both, body = (batch.x.array.astype(clean.dtype, copy=False), clean), batch.used
        self.n_rows += len(body)
        if (places := batch.positions) is not None:
            first = body.where(places < _FIRST_POSITIONS)
            at = first.take(places)
            self.norms.add(at, at, *(norms_of(Activations(each), first) for each in both))
            body = body.where(places >= atlas.sink_positions)
        with np.errstate(all="ignore"):
            directions = self._directions.astype(clean.dtype)
            seen = [body.take(each.reshape(-1, batch.x.dims) @ directions) for each in both]
        if places is not None and atlas.config.positional_harmonics:
            at = body.take(places)
            bins = even_bins(at, *atlas._blocks.position.fitted, _POSITION_BINS)
            self.helix.add(bins, at, *(each[:, :3] for each in seen))
        if frequency.spread and frequency.vocabulary and batch.token_ids is not None:
            low, high = frequency.spread.low, frequency.spread.high
            at = frequency.vocabulary.look_up(body.take(batch.token_ids)).clip(low, high)
            self.trend.add(even_bins(at, low, high, _FREQUENCY_BINS), at, *(e[:, 3] for e in seen))


def _directions(atlas: Atlas) -> Array:
    """(dims, 4): three main axes of the fitted position curve, and one of the frequency one."""
    fourier, spread = atlas._blocks.position.width, atlas._blocks.frequency.spread
    positions = np.linspace(*atlas._blocks.position.fitted, _POSITION_BINS).astype(np.int64)
    logs = None if spread is None else np.linspace(spread.low, spread.high, _POSITION_BINS)
    z = nuisance_design(
        positions, logs, config=atlas.config, frequency_moments=atlas.frequency_moments
    )
    found = np.zeros((atlas.coefficients.shape[1], 4))
    for columns, place in (
        (np.s_[1 : 1 + fourier], found[:, :3]),
        (np.s_[1 + fourier : z.shape[1]], found[:, 3:]),
    ):
        curve = z[:, columns] @ atlas.coefficients[columns]
        axes = np.linalg.svd(curve - curve.mean(0), full_matrices=False)[2][: place.shape[1]]
        place[:, : len(axes)] = axes.T
    return found
