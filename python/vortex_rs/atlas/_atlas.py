"""The fitted atlas."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from vortex_rs import _native
from vortex_rs._arrays import Array, dense
from vortex_rs._files import StrPath
from vortex_rs.atlas._apply import Predictor, apply
from vortex_rs.atlas._config import AtlasConfig
from vortex_rs.atlas._design import Design, Spread, angles, standardise
from vortex_rs.atlas._ols import Fit, absorbed
from vortex_rs.atlas._rows import Batch, Selection, as_sequences
from vortex_rs.atlas._tokens import Vocabulary

BLOCKS = ("position", "frequency", "covariates")


@dataclass(frozen=True, eq=False)
class Support:
    """What an atlas needs, besides its coefficients, to predict a row."""

    # The lowest and highest position of any real row, and of the regression's rows.
    seen_positions: tuple[int, int]
    fitted_positions: tuple[int, int]
    frequency: Spread | None
    vocabulary: Vocabulary | None
    n_covariates: int
    # (sink_positions, dims), and how many rows made each mean.
    sink_means: Array
    sink_counts: Array


@dataclass(frozen=True, eq=False, repr=False)
class Atlas(Fit):
    """How activations depend on position and token frequency. Immutable; see `fit_atlas`.

    Attributes:
        coefficients: (columns, dims) float64. They apply to `nuisance_design` with this atlas's
            `config` and `frequency_moments`, followed by the raw covariates.
        variance_absorbed: 1 − Σ‖residual‖² / Σ‖x − mean‖² over the regression's rows, which are
            all rows used but the sinks.
        per_dim_absorbed: (dims,): the same for each dim, and 0 for a constant one.
        rank: That of the design, whatever the ridge.
        factorization: "llt", "ldlt" or "lblt": the rung that solved the normal equations.
        config: The settings of the fit.
        n_rows: The rows used, sinks included.
        sink_positions: How many leading positions have their own mean.
        sink_share: The share of the variance of all rows used that goes with the sinks.
    """

    config: AtlasConfig
    n_rows: int
    sink_positions: int
    sink_share: float
    _block_shares: tuple[float, ...]
    _support: Support

    @property
    def absorbed_by_block(self) -> dict[str, float]:
        """What "position", "frequency" and "covariates" each absorb alone; 0.0 if absent."""
        return dict(zip(BLOCKS, self._block_shares, strict=True))

    @property
    def noise_floor(self) -> float:
        """What pure noise would absorb: (rank − 1) / (the regression's rows − 1)."""
        rows = self.n_rows - int(self._support.sink_counts.sum())
        return (self.rank - 1) / max(rows - 1, 1)

    @property
    def frequency_moments(self) -> tuple[float, float] | None:
        """The mean and SD that standardise log frequency; None with no frequency block."""
        spread = self._support.frequency
        return None if spread is None else (spread.mean, spread.sd)

    def transform(
        self,
        x: Any,
        token_ids: ArrayLike | None = None,
        *,
        positions: ArrayLike | None = None,
        log_frequency: ArrayLike | None = None,
        covariates: ArrayLike | None = None,
        mask: ArrayLike | None = None,
        out: Any = None,
    ) -> Any:
        """Subtracts the prediction from `x`, in float64, rounding once. Padding passes through.

        Positions must lie in the range that the fit saw. Log frequency is clamped to the fitted
        range, and an unknown token counts as the rarest.

        Args:
            x: (sequences, length, dims) or (rows, dims). The row arguments are those of
                `fit_atlas`, and must supply the same blocks.
            out: Where to write: the shape of `x` in any float dtype, and possibly `x` itself. If
                the call fails, nothing has been written.

        Returns:
            `out`, or a new array in the shape of `x`: float32, or float64 if `x` is. A tensor
            gives a tensor, with no gradient.
        """
        batch = Batch(x, token_ids, positions, log_frequency, covariates, mask)
        return apply(self._predictor(batch, -1.0), batch.x, batch.real, out)

    def inverse_transform(
        self,
        x: Any,
        token_ids: ArrayLike | None = None,
        *,
        positions: ArrayLike | None = None,
        log_frequency: ArrayLike | None = None,
        covariates: ArrayLike | None = None,
        mask: ArrayLike | None = None,
        out: Any = None,
    ) -> Any:
        """Adds the prediction back to cleaned `x`. Shapes and arguments are as in `transform`."""
        batch = Batch(x, token_ids, positions, log_frequency, covariates, mask)
        return apply(self._predictor(batch, 1.0), batch.x, batch.real, out)

    def score(
        self,
        x: Any,
        token_ids: ArrayLike | None = None,
        *,
        positions: ArrayLike | None = None,
        log_frequency: ArrayLike | None = None,
        covariates: ArrayLike | None = None,
        mask: ArrayLike | None = None,
        exclude: ArrayLike | None = None,
    ) -> float:
        """The variance absorbed on other data, about its own mean and without its sinks.

        It can be negative. `x` is (sequences, length, dims) or (rows, dims), and the row arguments
        are those of `fit_atlas`.
        """
        batch = Batch(x, token_ids, positions, log_frequency, covariates, mask, exclude)
        design, rows = self._design(batch, batch.used), batch.used
        if self.sink_positions:
            rows = rows.where(design.positions >= self.sink_positions)
        if not len(rows):
            raise ValueError("x has no rows to score, apart from padding, exclusions and sinks")
        data = as_sequences(batch.x.array)
        moments = _native.accumulate(data, design, rows.indices, batch.x.threads)
        return absorbed(moments, self.coefficients[0], self.coefficients[1:], False)[0]

    def save(self, path: StrPath) -> None:
        """Writes one safetensors file. If that fails, an earlier file at `path` is kept."""
        from vortex_rs.atlas import _file

        _file.save(self, path)

    @classmethod
    def load(cls, path: StrPath) -> "Atlas":
        """Reads what `save` wrote. It transforms bit for bit as the saved atlas did.

        Raises:
            ValueError: If the file is damaged, is not an atlas, or has a newer format version.
        """
        from vortex_rs.atlas import _file

        return _file.load(path)

    def _predictor(self, batch: Batch, sign: float) -> Predictor:
        support = self._support
        pairs = zip(dense(support.sink_means, np.float64), support.sink_counts, strict=True)
        sinks = [mean if count else None for mean, count in pairs]
        design = self._design(batch, batch.real)
        return Predictor(design, self.coefficients[0], self.coefficients[1:], sinks, sign)

    def _design(self, batch: Batch, rows: Selection) -> Design:
        support = self._support
        self._check_dims(batch.x)
        if batch.n_covariates != support.n_covariates:
            raise ValueError(
                f"covariates has {batch.n_covariates} columns; the fit had {support.n_covariates}"
            )
        degree = 0 if support.frequency is None else self.config.token_frequency_degree
        return Design(
            angles(self.config),
            self._positions(batch, rows),
            support.fitted_positions,
            degree,
            self._frequency(batch),
            batch.covariates,
        )

    def _positions(self, batch: Batch, rows: Selection) -> Array:
        if not self.config.positional_harmonics:
            sinks = self.sink_positions
            return batch.require_positions("the sinks") if sinks else np.empty(0, np.int64)
        positions = batch.require_positions("the position block")
        low, high = self._support.seen_positions
        reason = f"the fit saw only positions {low} to {high}, and cannot extrapolate"
        rows.refuse((positions < low) | (positions > high), "positions", positions, reason)
        return positions

    def _frequency(self, batch: Batch) -> Array:
        spread, vocabulary = self._support.frequency, self._support.vocabulary
        if spread is None:
            if batch.has_frequency and self.config.token_frequency_degree:
                raise ValueError("token_ids or log_frequency is given, but the fit had neither")
            return np.empty(0)
        if batch.log_frequency is not None:
            values = batch.log_frequency
        elif batch.token_ids is None:
            raise ValueError("token_ids or log_frequency is missing; the fit had a frequency block")
        elif vocabulary is None:
            raise ValueError("token_ids is given, but the fit had no counts; pass log_frequency")
        else:
            values = vocabulary.look_up(batch.token_ids)
        return standardise(values.clip(spread.low, spread.high), spread.mean, spread.sd)
