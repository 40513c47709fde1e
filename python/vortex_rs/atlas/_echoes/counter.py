"""`echoes` and `EchoCounter`."""

from collections.abc import Iterator
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from vortex_rs._core.arrays import Array
from vortex_rs._core.pickles import State, current_state, with_version
from vortex_rs.atlas._across_tokens import (
    FREQUENCY_BINS,
    GroupsById,
    GroupsByValue,
    JoinedBins,
    TokenGroups,
    groups_per_bin,
    limits_of,
)
from vortex_rs.atlas._bins import EXACT_POSITIONS, first_positions, position_bins
from vortex_rs.atlas._config import MAX_VOCABULARY
from vortex_rs.atlas._echoes.latents import Latents
from vortex_rs.atlas._echoes.result import N_CURVES, Curves, Echoes
from vortex_rs.atlas._echoes.sums import LatentSums, position_squares
from vortex_rs.atlas._echoes.top_tokens import TopTokens
from vortex_rs.atlas._rows import Batch
from vortex_rs.atlas._slices import refuse_single_steps
from vortex_rs.atlas._tokens import Vocabulary, checked_counts, count_tokens

# The positions that have a bin each have about `_CELLS` sums in all, but are at least `_FEWEST`.
_CELLS, _FEWEST = 1 << 24, 32
# How many latents' shares are computed at a time.
_BLOCK = 512
# A variance below this share of the mean square may be the rounding error of a constant latent.
_ROUNDING = 1e-9
_NO_ROWS = "no rows to measure, apart from padding and exclusions"
# The attributes of a counter that hold sums, which it pickles as plain data.
_SUMS = {"_by_position": LatentSums, "_by_group": LatentSums, "_top_tokens": TopTokens}


class EchoCounter:
    """Finds what `echoes` does, batch by batch, in bounded memory.

    Args:
        token_counts: (vocabulary,): each token's count in the corpus, which `token_ids` needs. A
            token with no count is taken as the rarest.
    """

    def __init__(self, token_counts: ArrayLike | None = None) -> None:
        self._log_frequency = None
        if token_counts is not None:
            self._log_frequency = Vocabulary.from_counts(checked_counts(token_counts)).log_frequency
        self._is_updating = False
        # The first batch that has rows decides these, and `_start` then makes the sums.
        self._n_latents, self._source = 0, ""

    def __getstate__(self) -> State:
        state = vars(self)
        return with_version(state | {name: vars(state[name]) for name in _SUMS if name in state})

    def __setstate__(self, state: State) -> None:
        state = current_state(self, state)
        sums = {name: kind(**state[name]) for name, kind in _SUMS.items() if name in state}
        vars(self).update(state | sums)

    def update(
        self,
        latents: Any,
        token_ids: ArrayLike | None = None,
        *,
        indices: ArrayLike | None = None,
        n_latents: int | None = None,
        positions: ArrayLike | None = None,
        log_frequency: ArrayLike | None = None,
        mask: ArrayLike | None = None,
        exclude: ArrayLike | None = None,
    ) -> Self:
        """Adds a batch, with the arguments of `echoes`. A batch that is refused changes nothing."""
        given = Latents(latents, indices, n_latents)
        return self._add(given, _batch(given, token_ids, positions, log_frequency, mask, exclude))

    def finish(self) -> Echoes:
        """The result for the rows so far. More batches can be added afterwards."""
        self._refuse_if_interrupted()
        if not self._n_latents:
            raise ValueError(f"this EchoCounter has {_NO_ROWS}")
        n_rows = int(self._by_position.counts.sum())
        sums, squares = self._by_position.table.sum(0)
        variation = squares - sums**2 / n_rows
        # Dividing by this gives 0 for a latent that is dead or constant.
        variation[variation <= _ROUNDING * squares] = np.inf

        parts = [position_squares(*self._position_sums(block)) for block in self._blocks()]
        position = (np.concatenate(parts) / variation).clip(0, 1)
        curves = {"position": self._position_curves(_worst(position))}
        frequency, top_share = np.full((2, self._n_latents), np.nan)
        top_token = np.full(self._n_latents, -1)
        if self._source:
            frequency = (self._frequency_squares(sums / n_rows) / variation).clip(0, 1)
            curves["frequency"] = self._frequency_curves(_worst(frequency))
        if self._source == "token_ids":
            self._is_updating = True
            top_token, largest = self._top_tokens.result()
            self._is_updating = False
            top_share = (largest / np.where(squares > 0, squares, np.inf)).clip(0, 1)
        return Echoes(position, frequency, top_token, top_share, n_rows, curves)

    def _add(self, given: Latents, batch: Batch) -> Self:
        self._refuse_if_interrupted()
        source = self._checked_source(batch, given.n_latents)
        given.check(batch.used)
        if not len(batch.used):
            return self
        # Copying the sums, so as to restore them after Ctrl-C, would double the memory.
        self._is_updating = True
        if not self._n_latents:
            self._start(given.n_latents, source)
        bins = {"position": position_bins(batch.require_positions("echoes"), self._exact_positions)}
        tables, places = {"position": self._by_position}, {}
        if source:
            bins["frequency"], tables["frequency"] = self._groups_of(batch), self._by_group
        for kind, table in tables.items():
            places[kind] = np.zeros(len(bins[kind]), np.int64)
            places[kind][batch.used.indices] = table.count_rows(batch.used.take(bins[kind]))
        for firings in given.firings(batch.used):
            for kind, table in tables.items():
                table.add(places[kind], firings)
            if batch.token_ids is not None:
                tokens = batch.token_ids[firings.rows]
                self._top_tokens.add(firings.latents, tokens, firings.values**2)
        self._is_updating = False
        return self

    def _checked_source(self, batch: Batch, n_latents: int) -> str:
        """The argument that gives this batch's frequencies, if any."""
        source = "log_frequency" if batch.log_frequency is not None else ""
        if (ids := batch.token_ids) is not None:
            source = "token_ids"
            if self._log_frequency is None:
                raise ValueError(
                    "token_ids needs corpus counts: pass token_counts to EchoCounter, or "
                    "log_frequency"
                )
            reason = f"the limit is {MAX_VOCABULARY - 1:,}. Renumber the ids, or pass log_frequency"
            batch.used.refuse(ids >= MAX_VOCABULARY, "token_ids", ids, reason)
        if self._n_latents and n_latents != self._n_latents:
            raise ValueError(
                f"this batch has {n_latents:,} latents; earlier ones had {self._n_latents:,}"
            )
        if self._n_latents and source != self._source:
            now, before = (
                each or "no token_ids or log_frequency" for each in (source, self._source)
            )
            raise ValueError(f"this batch has {now}; earlier ones had {before}")
        return source

    def _refuse_if_interrupted(self) -> None:
        if self._is_updating:
            raise RuntimeError(
                "this EchoCounter has part of a batch, because a call was interrupted or is "
                "running in another thread. Start again with a new one"
            )

    def _start(self, n_latents: int, source: str) -> None:
        self._n_latents, self._source = n_latents, source
        self._by_position = LatentSums.empty(2, n_latents)
        self._by_group = LatentSums.empty(1, n_latents)
        self._top_tokens = TopTokens.empty(n_latents)
        groups = self._token_groups()
        if isinstance(groups, GroupsById) and self._log_frequency is not None:
            self._group_of_token = groups.table(Vocabulary(self._log_frequency))

    @property
    def _exact_positions(self) -> int:
        return min(max(_CELLS >> (self._n_latents - 1).bit_length(), _FEWEST), EXACT_POSITIONS)

    def _token_groups(self) -> TokenGroups:
        size = groups_per_bin(self._n_latents)
        if self._source == "token_ids" and self._log_frequency is not None:
            return GroupsById(size, limits_of(self._log_frequency))
        return GroupsByValue(size, None)

    def _groups_of(self, batch: Batch) -> Array:
        groups = self._token_groups()
        if isinstance(groups, GroupsById):
            assert batch.token_ids is not None
            return groups.of(batch.token_ids, self._group_of_token)
        assert batch.log_frequency is not None
        return groups.of(batch.log_frequency)

    def _blocks(self) -> Iterator[slice]:
        return (slice(start, start + _BLOCK) for start in range(0, self._n_latents, _BLOCK))

    def _position_sums(self, latents: slice | Array) -> tuple[Array, Array, Array, Array]:
        bins, counts, (sums, squares) = self._by_position.in_order(latents)
        return bins, counts, sums, squares

    def _position_curves(self, latents: Array) -> Curves:
        bins, counts, sums, _ = self._position_sums(latents)
        return latents, first_positions(bins, self._exact_positions), sums / counts[:, None]

    def _frequency_squares(self, means: Array) -> Array:
        joined, parts = JoinedBins.of(self._token_groups().bins(np.sort(self._by_group.bins))), []
        for block in self._blocks():
            _, counts, (sums,) = self._by_group.in_order(block)
            parts.append(joined.shared_squares(counts, sums - np.outer(counts, means[block])))
        return np.concatenate(parts)

    def _frequency_curves(self, latents: Array) -> Curves:
        groups, counts, (sums,) = self._by_group.in_order(latents)
        bins, starts = np.unique(self._token_groups().bins(groups), return_index=True)
        low, high = self._token_groups().limits_for(groups)
        means = np.add.reduceat(sums, starts) / np.add.reduceat(counts, starts)[:, None]
        return latents, low + (bins + 0.5) * (high - low) / FREQUENCY_BINS, means


def echoes(
    latents: Any,
    token_ids: ArrayLike | None = None,
    *,
    indices: ArrayLike | None = None,
    n_latents: int | None = None,
    positions: ArrayLike | None = None,
    log_frequency: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    exclude: ArrayLike | None = None,
    token_counts: ArrayLike | None = None,
) -> Echoes:
    """Measures how much each latent of a dictionary follows position, frequency or one token.

    It needs no atlas. The arguments that are not listed here are those of `fit_atlas`.

    Args:
        latents: The dictionary's activations: (sequences, length, latents) or (rows, latents).
            With `indices`, the last axis holds only each row's active latents.
        indices: In the shape of `latents`: the latent that each value belongs to, as a TopK encoder
            gives it. Values of one latent in one row are added.
        n_latents: The size of the dictionary, which `indices` needs.
    """
    given = Latents(latents, indices, n_latents)
    batch = _batch(given, token_ids, positions, log_frequency, mask, exclude)
    if not len(batch.used):
        raise ValueError(f"latents has {_NO_ROWS}")
    if token_counts is None and batch.token_ids is not None:
        token_counts = count_tokens(batch.token_ids, batch.used)
    return EchoCounter(token_counts)._add(given, batch).finish()


def _batch(
    given: Latents,
    token_ids: ArrayLike | None,
    positions: ArrayLike | None,
    log_frequency: ArrayLike | None,
    mask: ArrayLike | None,
    exclude: ArrayLike | None,
) -> Batch:
    batch = Batch(given.values, token_ids, positions, log_frequency, None, mask, exclude)
    if batch.positions is None:
        raise ValueError(
            "positions is missing: pass it with (rows, latents) activations, or pass latents as "
            "(sequences, length, latents)"
        )
    refuse_single_steps(batch, "latents")
    return batch


def _worst(shares: Array) -> Array:
    return np.argsort(-shares, kind="stable")[:N_CURVES]
