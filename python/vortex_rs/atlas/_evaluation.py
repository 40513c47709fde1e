"""Measures the variance that position and frequency explain, before and after cleaning."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np

from vortex_rs import _native
from vortex_rs._core.arrays import Array
from vortex_rs._core.pickles import State, current_state, with_version
from vortex_rs._migrations.atlas import evaluation_fields
from vortex_rs.atlas._across_tokens import (
    GroupsById,
    GroupsByValue,
    JoinedBins,
    TokenGroups,
    groups_per_bin,
    limits_of,
)
from vortex_rs.atlas._bins import BinMeans, position_bins
from vortex_rs.atlas._design import Design
from vortex_rs.atlas._model import Model
from vortex_rs.atlas._ols import shares
from vortex_rs.atlas._rows import Batch, as_sequences
from vortex_rs.atlas._score import scored_rows, squares
from vortex_rs.atlas._tokens import Vocabulary, count_tokens

_KINDS = ("position", "frequency")


@dataclass(frozen=True)
class Evaluation:
    """What an atlas removes from some rows, and what it leaves. See `Atlas.evaluate`.

    Attributes:
        absorbed: The share of variance absorbed, as `Atlas.score` gives it.
        before: Shares of the variance of x, or NaN if the rows do not give that quantity.
            "position" is what lies between bins of position, less what noise would put there.
            "frequency" is what different tokens in a bin of frequency have in common, so a
            token's identity does not count.
        after: The same for the residual, still as a share of the variance of x.
        n_rows: The number of rows measured, which leaves out the sinks.
        frequency_measure: "across tokens", which is described above. Figures that an older release
            stored have "bin means". They count token identity as frequency, so they are higher.
    """

    absorbed: float
    before: dict[str, float]
    after: dict[str, float]
    n_rows: int
    frequency_measure: str = "across tokens"

    def __getstate__(self) -> State:
        return with_version(vars(self))

    def __setstate__(self, state: State) -> None:
        vars(self).update(evaluation_fields(current_state(self, state)))


@dataclass(frozen=True)
class Measurement:
    """The sums from which an `Evaluation` is computed. Those of separate batches can be merged."""

    x: _native.Moments
    residual: _native.Moments
    left: Array
    # The means of x and of the residual: by bin for "position", and by group of tokens for
    # "frequency". Either is absent if the rows do not give it.
    bins: dict[str, tuple[BinMeans, BinMeans]]
    token_groups: TokenGroups | None

    @classmethod
    def of(cls, model: Model, batch: Batch, vocabulary: Vocabulary | None = None) -> Self | None:
        """Measures a batch, or returns None if it has no rows to score.

        `vocabulary` gives the token frequencies if the model has none. The caller must have checked
        `model.without_unused(batch)`.
        """
        if not len(rows := scored_rows(model, batch)):
            return None
        groups, x, token_groups = {}, batch.x, None
        if batch.positions is not None:
            groups["position"] = position_bins(batch.positions)
        if batch.has_frequency:
            token_groups, groups["frequency"] = _token_groups(model, batch, vocabulary)
        before, after = ({kind: _native.GroupSums(x.dims, 0) for kind in groups} for _ in range(2))

        def add(first: int, some: Array, residual: Array) -> None:
            data, in_x = as_sequences(x.array), some + first
            for kind, bins in groups.items():
                before[kind].add(data, Design(), bins, in_x, x.threads)
                after[kind].add(residual, Design(), bins[first:], some, x.threads)

        found = squares(model, batch, rows, add)
        assert found.residual is not None
        means = {kind: (BinMeans.of(before[kind]), BinMeans.of(after[kind])) for kind in groups}
        return cls(found.x, found.residual, found.left, means, token_groups)

    def merged(self, other: Self) -> Self:
        # Otherwise a token would be in two groups, and its identity would count as frequency.
        are_grouped_alike = self.token_groups == other.token_groups
        bins = {
            kind: (before.merged(other.bins[kind][0]), after.merged(other.bins[kind][1]))
            for kind, (before, after) in self.bins.items()
            if kind in other.bins and (kind == "position" or are_grouped_alike)
        }
        x, residual = self.x.merged(other.x), self.residual.merged(other.residual)
        return type(self)(x, residual, self.left + other.left, bins, self.token_groups)

    def evaluation(self) -> Evaluation:
        total, rest = float(self.x.x_squares.sum()), float(self.residual.x_squares.sum())
        before, after = dict.fromkeys(_KINDS, math.nan), dict.fromkeys(_KINDS, math.nan)
        for kind, (raw, clean) in self.bins.items():
            before[kind] = self._signal(kind, raw, total) / total if total else 0.0
            after[kind] = self._signal(kind, clean, rest) / total if total else 0.0
        return Evaluation(
            shares(self.x.x_squares, self.left, False)[0], before, after, self.x.count
        )

    def _signal(self, kind: str, means: BinMeans, squares: float) -> float:
        """The part of the rows' sum of squares, `squares`, that goes with position or frequency."""
        if kind == "position":
            return means.signal(squares)
        assert self.token_groups is not None
        order = np.argsort(means.bins)
        counts, joined = (
            means.counts[order],
            JoinedBins.of(self.token_groups.bins(means.bins[order])),
        )
        sums = counts[:, None] * means.centred()[order]
        return max(float(joined.shared_squares(counts, sums).sum()), 0.0)


def _token_groups(
    model: Model, batch: Batch, vocabulary: Vocabulary | None
) -> tuple[TokenGroups, Array]:
    """How the tokens are grouped, which is alike in all batches, and the group of each row."""
    spread, size = model.blocks.frequency.spread, groups_per_bin(batch.x.dims)
    limits = None if spread is None else (spread.low, spread.high)
    if batch.log_frequency is not None:
        by_value = GroupsByValue(size, limits)
        return by_value, by_value.of(batch.log_frequency)
    assert batch.token_ids is not None
    vocabulary = model.blocks.frequency.vocabulary or vocabulary
    if vocabulary is None:
        vocabulary = Vocabulary.from_counts(count_tokens(batch.token_ids, batch.used))
    by_id = GroupsById(size, limits or limits_of(vocabulary.log_frequency))
    return by_id, by_id.of(batch.token_ids, by_id.table(vocabulary))
