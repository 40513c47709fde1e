"""Fits an atlas, at once or in pieces."""

import os
import threading
from collections.abc import Callable
from typing import Any, Self

from numpy.typing import ArrayLike

from vortex_rs import _native
from vortex_rs._core.pickles import State, current_state, with_version
from vortex_rs._core.threads import threads_for
from vortex_rs._migrations.atlas import fitter_state
from vortex_rs.atlas import _groups
from vortex_rs.atlas._atlas import Atlas
from vortex_rs.atlas._blocks.base import Setup, finds_prefixes
from vortex_rs.atlas._blocks.prefixes import Shared
from vortex_rs.atlas._blocks.tokens import TokenSums
from vortex_rs.atlas._config import DEFAULT_CONFIG, AtlasConfig, check_config
from vortex_rs.atlas._fitter_state import FitterState
from vortex_rs.atlas._outliers import NO_LIMITS, Limits, MaxNorm, OutlierRule, checked_max_norm
from vortex_rs.atlas._rows import Batch
from vortex_rs.atlas._slices import refuse_single_steps
from vortex_rs.atlas._solve import solve
from vortex_rs.atlas._starts import Starts
from vortex_rs.atlas._stats import Layout, Strata, SufficientStats, combine
from vortex_rs.atlas._tokens import count_tokens

_Sums = _native.GroupSums | None
# Updates release the GIL, so threads may share a fitter. This one lock guards every fitter's sums.
# A fork waits for it, so that the child inherits neither a held lock nor half of a merge.
_LOCK = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_LOCK.acquire, after_in_parent=_LOCK.release, after_in_child=_LOCK.release
    )


class AtlasFitter:
    """Fits an atlas batch by batch, in memory that does not grow with the data. It pickles.

    With token effects, it holds a float64 row for each of those tokens that it has seen.

    Args:
        token_counts: (vocabulary,): each token's count in the corpus. Needed to use `token_ids`.
            A token that has no count is treated as the rarest that has one.
        max_norm: As in `fit_atlas`. A fitter sees each row once, so it compares a row with the
            median of the rows so far. Where outliers are clear-cut, the atlas is the same.
    """

    # The latest sequences, in which to look for shared prefixes. They are the user's text, so a
    # pickle leaves them out.
    _starts = Starts()
    # The shared prefixes, if the caller has found them already.
    _shared: Shared | None = None

    def __init__(
        self,
        config: AtlasConfig = DEFAULT_CONFIG,
        token_counts: ArrayLike | None = None,
        *,
        max_norm: MaxNorm = "auto",
    ) -> None:
        self._setup = Setup.of(config, token_counts)
        self._rule = OutlierRule(checked_max_norm(max_norm))
        self._stats: SufficientStats | None = None
        self._sums: _Sums = None

    def __copy__(self) -> Self:
        copy = object.__new__(type(self))
        with _LOCK:
            vars(copy).update(vars(self), _sums=self._sums and _groups.copied(self._sums))
        return copy

    def __getstate__(self) -> State:
        with _LOCK:
            contents = FitterState(self._setup, self._rule, self._stats, self._sums)
            return with_version(contents.to_plain())

    def __setstate__(self, state: State) -> None:
        contents = FitterState.from_plain(current_state(self, state, fitter_state))
        self._setup, self._rule, self._stats, self._sums = contents

    @property
    def config(self) -> AtlasConfig:
        """The settings of the fit."""
        return self._setup.config

    def update(
        self,
        x: Any,
        token_ids: ArrayLike | None = None,
        *,
        positions: ArrayLike | None = None,
        log_frequency: ArrayLike | None = None,
        covariates: ArrayLike | None = None,
        mask: ArrayLike | None = None,
        exclude: ArrayLike | None = None,
    ) -> Self:
        """Adds a batch and returns this fitter. If it fails, the fitter stays as it was.

        `x` is (sequences, length, dims) or (rows, dims). The row arguments are those of
        `fit_atlas`, and every call must supply the same blocks.
        """
        return self._add(Batch(x, token_ids, positions, log_frequency, covariates, mask, exclude))

    def merge(self, other: "AtlasFitter") -> Self:
        """Adds the rows of `other`, which is unchanged, and returns this fitter.

        Both need the same config, token counts, max_norm, dims and blocks.
        """
        if not isinstance(other, AtlasFitter):
            raise TypeError(f"other is a {type(other).__name__}; expected an AtlasFitter")
        if other.config != self.config:
            raise ValueError(f"other has config {other.config}; expected {self.config}")
        if other._setup != self._setup:
            raise ValueError("other has different token_counts")

        def add_sums(own: _Sums) -> _Sums:
            more = other._sums
            if more is None or own is None:
                return own or (more and _groups.copied(more))
            own.merge(_groups.copied(more) if more is own else more, threads_for(is_torch=False))
            return own

        with _LOCK:
            rule = self._rule.merged(other._rule, self._strata, other._strata)
            if other._stats is not None:
                self._absorb(other._stats, add_sums, "other")
                self._rule = rule
        return self

    def finish(self) -> Atlas:
        """Solves for the atlas of the rows so far. The fitter can still be updated."""
        with _LOCK:
            if self._sums is not None:
                return solve(self._stats, self._sums, self._setup, self._rule)
            stats = self._stats
        return solve(stats, None, self._setup, self._rule)

    @property
    def _strata(self) -> Strata:
        return {} if self._stats is None else self._stats.strata

    def _with_setup(self, setup: Setup) -> Self:
        """Replaces the vocabulary's tables in place, and returns this fitter."""
        self._setup, self._stats = setup, self._stats and self._stats.with_setup(setup)
        return self

    def _emptied(self, limits: Limits) -> Self:
        """A fitter with the same settings and no rows, for a caller that can read its rows twice.

        The new fitter sets aside the rows whose norm is above `limits`. It does not compare rows
        with the median so far.
        """
        empty = object.__new__(type(self))
        rule = self._rule.with_limits(limits)
        vars(empty).update(vars(self), _rule=rule, _stats=None, _sums=None, _starts=Starts())
        return empty

    def _limits_for_second_pass(self) -> Limits | None:
        return self._rule.limits_for_second_pass(self._strata)

    def _add(self, batch: Batch) -> Self:
        layout, earlier = Layout.of(batch, self.config), self._strata
        starts, shared = self._find_prefixes(batch)
        # The first try assumes that the batch has no outliers, which saves reading it twice.
        for optimistic in (True, False):
            tokens = None
            if self.config.token_effects:
                tokens = TokenSums(batch, self._setup, sum(layout.widths.values()))
            if self._stats is not None:
                self._stats.layout.check_same(layout, "this batch")
            if layout.has_positions:
                refuse_single_steps(batch)
            split = self._rule.splitter(batch.x, earlier, optimistic)
            stats = SufficientStats.of(batch, self._setup, layout, tokens, split, shared)
            if not self._rule.missed_suspects(earlier, stats.strata):
                break
        with _LOCK:
            self._absorb(stats, None if tokens is None else tokens.add_to, "this batch")
            self._starts = starts
        return self

    def _find_prefixes(self, batch: Batch) -> tuple[Starts, Shared]:
        """The latest sequences with those of `batch`, and all shared prefixes so far."""
        if self._shared is not None:
            return self._starts, self._shared
        known = Shared() if self._stats is None else self._stats.shared
        vocabulary = self._setup.vocabulary
        if vocabulary is None or not finds_prefixes(self.config):
            return self._starts, known
        if not (new := Starts.of_batch(batch)).tokens:
            return self._starts, known
        starts = self._starts.followed_by(new)
        return starts, starts.shared(vocabulary, known)

    def _absorb(
        self, stats: SufficientStats, add_sums: Callable[[_Sums], _Sums] | None, source: str
    ) -> None:
        """Adds a batch's statistics and its sums by token together. On failure, it adds neither."""
        if self._stats is not None:
            self._stats.layout.check_same(stats.layout, source)
        merged, own = combine(self._stats, stats, SufficientStats.merged), self._sums
        before = own and own.count
        try:
            self._sums, self._stats = add_sums(own) if add_sums else None, merged
        finally:
            # Ctrl-C can be raised after the sums by token have changed. The statistics must then
            # change too, or the two would describe different rows.
            if before != (own and own.count):
                self._stats = merged


def fit_atlas(
    x: Any,
    token_ids: ArrayLike | None = None,
    *,
    positions: ArrayLike | None = None,
    log_frequency: ArrayLike | None = None,
    covariates: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    exclude: ArrayLike | None = None,
    token_counts: ArrayLike | None = None,
    config: AtlasConfig = DEFAULT_CONFIG,
    max_norm: MaxNorm = "auto",
) -> Atlas:
    """Regresses position and token frequency out of activations. It reads them once, and again
    only if they have outliers.

    Row arguments have the shape of `x` without its last axis. Errors number rows in C order.

    Args:
        x: (sequences, length, dims) or (rows, dims): a NumPy array, memmap or tensor of
            float16, bfloat16, float32 or float64, with any strides. A tensor on another device
            is copied to the CPU.
        token_ids: Each row's token. Give this, `log_frequency`, or neither for no frequency block.
            Token effects need it.
        positions: Each row's position. For sequences it may be (length,) or (1, length), and by
            default it counts the real rows of each sequence from 0.
        log_frequency: Each row's log token frequency.
        covariates: Your own columns: (..., columns).
        mask: False on padding, which may hold anything.
        exclude: True on real rows to leave out of the fit. They keep their position.
        token_counts: (vocabulary,): each token's count in the corpus. By default, the counts in
            the rows that are neither padding nor excluded.
        max_norm: Leaves out the rows whose norm is over this many times the median, sinks aside.
            "auto" leaves out those over 4 times the median if they are under 5% of the rows and
            hold over a tenth of the variance. None keeps every row.
    """
    batch = Batch(x, token_ids, positions, log_frequency, covariates, mask, exclude)
    if not len(batch.used):
        raise ValueError("x has no rows to fit, apart from padding and exclusions")
    needs_counts = check_config(config).token_frequency_degree or config.token_effects
    if needs_counts and token_counts is None and batch.token_ids is not None:
        token_counts = count_tokens(batch.token_ids, batch.used)
    fitter = AtlasFitter(config, token_counts, max_norm=max_norm)._emptied(NO_LIMITS)._add(batch)
    if limits := fitter._limits_for_second_pass():
        fitter = fitter._emptied(limits)
        fitter._add(batch)
    return fitter.finish()
