"""Measures the variance that position and frequency explain, before and after cleaning."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np

from vortex_rs import _native
from vortex_rs._core.arrays import Array
from vortex_rs._core.pickles import State, current_state, with_version
from vortex_rs.atlas._bins import FREQUENCY_BINS, BinMeans, even_bins, position_bins
from vortex_rs.atlas._design import Design
from vortex_rs.atlas._model import Model
from vortex_rs.atlas._ols import shares
from vortex_rs.atlas._rows import Batch, Selection, as_sequences
from vortex_rs.atlas._score import scored_rows, squares
from vortex_rs.atlas._tokens import Vocabulary, count_tokens

_KINDS = ("position", "frequency")


@dataclass(frozen=True)
class Evaluation:
    """What an atlas removes from some rows, and what it leaves. See `Atlas.evaluate`.

    Attributes:
        absorbed: The share of variance absorbed, as `Atlas.score` gives it.
        before: For "position" and "frequency": the share of the variance of x that lies between
            bins of that quantity, less what noise would put there. NaN if the rows do not give
            that quantity.
        after: The same for the residual, still as a share of the variance of x.
        n_rows: The number of rows measured, which leaves out the sinks.
    """

    absorbed: float
    before: dict[str, float]
    after: dict[str, float]
    n_rows: int

    def __getstate__(self) -> State:
        return with_version(vars(self))

    def __setstate__(self, state: State) -> None:
        vars(self).update(current_state(self, state))


@dataclass(frozen=True)
class Measurement:
    """The sums from which an `Evaluation` is computed. Those of separate batches can be merged."""

    x: _native.Moments
    residual: _native.Moments
    left: Array
    # For "position" and "frequency", if the rows give them: the bin means of x and of the residual.
    bins: dict[str, tuple[BinMeans, BinMeans]]

    @classmethod
    def of(cls, model: Model, batch: Batch, vocabulary: Vocabulary | None = None) -> Self | None:
        """Measures a batch, or returns None if it has no rows to score.

        `vocabulary` gives the token frequencies if the model has none. The caller must have checked
        `model.without_unused(batch)`.
        """
        if not len(rows := scored_rows(model, batch)):
            return None
        groups, x = _bins(model, batch, rows, vocabulary), batch.x
        before, after = ({kind: _native.GroupSums(x.dims, 0) for kind in groups} for _ in range(2))

        def add(first: int, some: Array, residual: Array) -> None:
            data, in_x = as_sequences(x.array), some + first
            for kind, bins in groups.items():
                before[kind].add(data, Design(), bins, in_x, x.threads)
                after[kind].add(residual, Design(), bins[first:], some, x.threads)

        found = squares(model, batch, rows, add)
        assert found.residual is not None
        means = {kind: (BinMeans.of(before[kind]), BinMeans.of(after[kind])) for kind in groups}
        return cls(found.x, found.residual, found.left, means)

    def merged(self, other: Self) -> Self:
        bins = {
            kind: (before.merged(other.bins[kind][0]), after.merged(other.bins[kind][1]))
            for kind, (before, after) in self.bins.items()
            if kind in other.bins
        }
        x, residual = self.x.merged(other.x), self.residual.merged(other.residual)
        return type(self)(x, residual, self.left + other.left, bins)

    def evaluation(self) -> Evaluation:
        total, rest = float(self.x.x_squares.sum()), float(self.residual.x_squares.sum())
        before, after = dict.fromkeys(_KINDS, math.nan), dict.fromkeys(_KINDS, math.nan)
        for kind, (raw, clean) in self.bins.items():
            before[kind] = raw.signal(total) / total if total else 0.0
            after[kind] = clean.signal(rest) / total if total else 0.0
        return Evaluation(
            shares(self.x.x_squares, self.left, False)[0], before, after, self.x.count
        )


def _bins(
    model: Model, batch: Batch, rows: Selection, vocabulary: Vocabulary | None
) -> dict[str, Array]:
    found, frequency = {}, model.blocks.frequency
    if batch.positions is not None:
        found["position"] = position_bins(batch.positions)
    if batch.log_frequency is not None:
        values, known = batch.log_frequency, rows.take(batch.log_frequency)
    elif batch.token_ids is not None:
        vocabulary = frequency.vocabulary or vocabulary
        if vocabulary is None:
            vocabulary = Vocabulary.from_counts(count_tokens(batch.token_ids, batch.used))
        values, known = vocabulary.look_up(batch.token_ids), vocabulary.log_frequency
    else:
        return found
    if frequency.spread is None:
        low, high = known[np.isfinite(known)].min(), known.max()
    else:
        low, high = frequency.spread.low, frequency.spread.high
    return found | {"frequency": even_bins(values, low, high, FREQUENCY_BINS)}
