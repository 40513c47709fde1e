"""Fits an atlas, at once or in pieces."""

import threading
from typing import Any, Self

from numpy.typing import ArrayLike

from vortex_rs.atlas import _released
from vortex_rs.atlas._atlas import Atlas
from vortex_rs.atlas._blocks.base import Setup
from vortex_rs.atlas._config import DEFAULT_CONFIG, AtlasConfig, check_config
from vortex_rs.atlas._rows import Batch
from vortex_rs.atlas._solve import solve
from vortex_rs.atlas._tally import Layout, Tally, combine
from vortex_rs.atlas._tokens import Vocabulary, count_tokens

# Updates release the GIL, so threads may share a fitter. One lock for all keeps fitters picklable.
_MERGING = threading.Lock()


class AtlasFitter:
    """Fits an atlas batch by batch, in memory that does not grow with the data. It pickles.

    Args:
        token_counts: (vocabulary,): each token's count in the corpus. Needed to use `token_ids`.
    """

    def __init__(
        self, config: AtlasConfig = DEFAULT_CONFIG, token_counts: ArrayLike | None = None
    ) -> None:
        check_config(config)
        vocabulary = None if token_counts is None else Vocabulary.from_counts(token_counts)
        self._setup = Setup(config, vocabulary)
        self._tally: Tally | None = None

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(_released.fitter_state(state) if "_config" in state else state)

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

        Both need the same config, token counts, dims and blocks.
        """
        if not isinstance(other, AtlasFitter):
            raise TypeError(f"other is a {type(other).__name__}; expected an AtlasFitter")
        if other.config != self.config:
            raise ValueError(f"other has config {other.config}; expected {self.config}")
        if other._setup.vocabulary != self._setup.vocabulary:
            raise ValueError("other has different token_counts")
        if other._tally is not None:
            self._absorb(other._tally, "other")
        return self

    def finish(self) -> Atlas:
        """Solves for the atlas of the rows so far. The fitter can still be updated."""
        return solve(self._tally, self._setup)

    def _add(self, batch: Batch) -> Self:
        layout = Layout.of(batch, self.config)
        if self._tally is not None:
            self._tally.layout.check_same(layout, "this batch")
        self._absorb(Tally.of(batch, self._setup, layout), "this batch")
        return self

    def _absorb(self, tally: Tally, source: str) -> None:
        with _MERGING:
            if self._tally is not None:
                self._tally.layout.check_same(tally.layout, source)
            self._tally = combine(self._tally, tally, Tally.merged)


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
) -> Atlas:
    """Regresses position and token frequency out of activations, reading them once.

    Row arguments have the shape of `x` without its last axis. Errors number rows in C order.

    Args:
        x: (sequences, length, dims) or (rows, dims): a NumPy array, memmap or CPU tensor of
            float16, bfloat16, float32 or float64, with any strides.
        token_ids: Each row's token. Give this, `log_frequency`, or neither for no frequency block.
        positions: Each row's position. For sequences it may be (length,), and by default it counts
            the real rows of each sequence from 0.
        log_frequency: Each row's log token frequency.
        covariates: Your own columns: (..., columns).
        mask: False on padding, which may hold anything.
        exclude: True on real rows to leave out of the fit. They keep their position.
        token_counts: (vocabulary,): each token's count in the corpus. By default, the counts in
            the rows used.
    """
    batch = Batch(x, token_ids, positions, log_frequency, covariates, mask, exclude)
    if not len(batch.used):
        raise ValueError("x has no rows to fit, apart from padding and exclusions")
    needs_counts = token_counts is None and check_config(config).token_frequency_degree
    if needs_counts and batch.token_ids is not None:
        token_counts = count_tokens(batch.token_ids, batch.used)
    return AtlasFitter(config, token_counts)._add(batch).finish()
