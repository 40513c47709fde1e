"""Fits an atlas, at once or in pieces."""

import functools
import threading
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from vortex_rs import _native
from vortex_rs._arrays import Array
from vortex_rs.atlas._atlas import Atlas, Support
from vortex_rs.atlas._config import DEFAULT_CONFIG, AtlasConfig, check_config
from vortex_rs.atlas._ols import absorbed
from vortex_rs.atlas._rows import Batch
from vortex_rs.atlas._tally import Layout, Part, Tally, combine
from vortex_rs.atlas._tokens import Vocabulary, count_tokens

# Under "auto", position 0 is a sink when its mean squared distance is this many times the rest's.
_SINK_RATIO = 25.0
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
        self._config = check_config(config)
        self._vocabulary = None if token_counts is None else Vocabulary.from_counts(token_counts)
        self._tally: Tally | None = None

    @property
    def config(self) -> AtlasConfig:
        """The settings of the fit."""
        return self._config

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
        if other._config != self._config:
            raise ValueError(f"other has config {other._config}; expected {self._config}")
        if other._vocabulary != self._vocabulary:
            raise ValueError("other has different token_counts")
        if other._tally is not None:
            self._absorb(other._tally, "other")
        return self

    def finish(self) -> Atlas:
        """Solves for the atlas of the rows so far. The fitter can still be updated."""
        tally, config = self._tally, self._config
        part, sinks = (None, []) if tally is None else _resolve_sinks(tally, config)
        if tally is None or part is None:
            raise ValueError("x has no rows to fit, apart from padding, exclusions and sinks")
        moments, layout = part.moments, tally.layout

        def regress(columns: range) -> tuple[Array, float, Array, int, str]:
            intercept, slopes, *how = moments.regress(columns, layout.fourier, 1.0, config.ridge)
            shares = absorbed(moments, intercept, slopes, config.ridge == 0)
            return np.vstack([intercept, slopes]), *shares, *how  # type: ignore[return-value]

        filled = [sink for sink in sinks if sink is not None]
        everything = functools.reduce(_native.Moments.merged, filled, moments.without_design())
        total = everything.x_squares.sum()
        means = [np.zeros(layout.dims) if sink is None else sink.x_mean for sink in sinks]
        return Atlas(
            *regress(range(layout.blocks[-1].stop)),
            config=config,
            n_rows=everything.count,
            sink_positions=len(sinks),
            sink_share=float(1 - moments.x_squares.sum() / total) if total else 0.0,
            _block_shares=tuple(regress(block)[1] if block else 0.0 for block in layout.blocks),
            _support=Support(
                seen_positions=tally.seen or (0, 0),
                fitted_positions=part.positions,
                frequency=part.frequency,
                vocabulary=self._vocabulary if layout.degree else None,
                n_covariates=layout.n_covariates,
                sink_means=np.reshape(means, (len(sinks), layout.dims)),
                sink_counts=np.array([0 if s is None else s.count for s in sinks], np.int64),
            ),
        )

    def _add(self, batch: Batch) -> Self:
        layout = Layout.of(batch, self._config)
        if self._tally is not None:
            self._tally.layout.check_same(layout, "this batch")
        frequency = self._log_frequency(batch) if layout.degree else None
        self._absorb(Tally.of(batch, self._config, layout, frequency), "this batch")
        return self

    def _absorb(self, tally: Tally, source: str) -> None:
        with _MERGING:
            if self._tally is not None:
                self._tally.layout.check_same(tally.layout, source)
            self._tally = combine(self._tally, tally, Tally.merged)

    def _log_frequency(self, batch: Batch) -> Array | None:
        if batch.token_ids is None:
            return batch.log_frequency
        if self._vocabulary is None:
            raise ValueError(
                "token_ids needs corpus counts: pass token_counts to AtlasFitter, or log_frequency"
            )
        values = self._vocabulary.look_up(batch.token_ids)
        reason = "token_counts has no count for that token"
        batch.used.refuse(values == -np.inf, "token_ids", batch.token_ids, reason)
        return values


def _resolve_sinks(
    tally: Tally, config: AtlasConfig
) -> tuple[Part | None, list[_native.Moments | None]]:
    """The regression's rows, and the rows of each sink position."""
    body, first = tally.body, tally.undecided
    if config.sink_positions != "auto":
        return body, [tally.sinks.get(position) for position in range(config.sink_positions)]
    if body is not None and first is not None:
        rest, zero = body.moments, first.moments
        distance = zero.x_squares.sum() / zero.count + np.square(zero.x_mean - rest.x_mean).sum()
        if distance > _SINK_RATIO * rest.x_squares.sum() / rest.count:
            return body, [zero.without_design()]
    return combine(body, first, Part.merged), []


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
