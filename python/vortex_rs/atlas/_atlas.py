"""The fitted atlas."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass, field, replace
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray

from vortex_rs._core.arrays import is_differentiated
from vortex_rs._core.extras import needs
from vortex_rs._core.files import StrPath
from vortex_rs._core.pickles import State, current_state, with_version
from vortex_rs._migrations.atlas import atlas_state, fields_to_fingerprint
from vortex_rs.atlas import _file
from vortex_rs.atlas._blocks import KINDS, Blocks
from vortex_rs.atlas._config import AtlasConfig
from vortex_rs.atlas._evaluation import Evaluation, Measurement
from vortex_rs.atlas._file import Stored
from vortex_rs.atlas._model import Model
from vortex_rs.atlas._ols import Fit, shares
from vortex_rs.atlas._outliers import norms_of
from vortex_rs.atlas._provenance import Provenance
from vortex_rs.atlas._rows import Batch, Selection
from vortex_rs.atlas._score import NO_ROWS, scored_rows, squares
from vortex_rs.atlas._slices import refuse_missing_sink, refuse_single_steps
from vortex_rs.atlas._tokens import Vocabulary

if TYPE_CHECKING:
    import torch

    from vortex_rs.atlas.torch.attach import AttachedPoint

# The attributes that an atlas file stores under the same names, as JSON fields and as arrays.
_FIGURES = ("variance_absorbed", "rank", "factorization", "n_rows", "sink_positions", "sink_share")
_ARRAYS = ("coefficients", "per_dim_absorbed")


@dataclass(frozen=True, eq=False, repr=False)
class Atlas(Fit):
    """How activations depend on position and token frequency. Immutable; see `fit_atlas`.

    Attributes:
        coefficients: (columns, dims) float64. They apply to `nuisance_design` with this atlas's
            `config` and `frequency_moments`, followed by the raw covariates.
        variance_absorbed: 1 − Σ‖residual‖² / Σ‖x − mean‖² over the regression's rows, which are
            all rows used but the sinks.
        per_dim_absorbed: (dims,): the same for each dim, and 0 for a constant one.
        rank: The rank of the design, whatever the ridge.
        factorization: "llt", "ldlt" or "lblt": the method that solved the normal equations.
        config: The settings of the fit.
        n_rows: The number of rows used, counting the sinks but not outliers or shared prefixes.
        sink_positions: How many leading positions have their own mean.
        sink_share: The share of the variance of all rows used that goes with the sinks.
    """

    config: AtlasConfig
    n_rows: int
    sink_positions: int
    sink_share: float
    _shares: dict[str, float]
    _blocks: Blocks
    _provenance: Provenance = field(default_factory=Provenance)
    _model: Model = field(init=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        vars(self)["_model"] = Model(self._blocks, self.coefficients)

    def __getstate__(self) -> State:
        """A pickle holds the contents of the atlas's file, and so names no private class."""
        return with_version(self._stored()._asdict())

    def __setstate__(self, state: State) -> None:
        stored = Stored(**current_state(self, state, atlas_state))
        vars(self).update(vars(self._restored(stored)))

    @property
    def absorbed_by_block(self) -> dict[str, float]:
        """The share of variance that "position", "frequency" and "covariates" each absorb alone.

        A block that the fit did not have gives 0.0. With token effects, there is also "token".
        """
        return dict(self._shares)

    @property
    def noise_floor(self) -> float:
        """The share of variance that this fit would absorb of pure noise.

        It is (rank − 1) / (the regression's rows − 1), and far more with token effects.
        """
        if self._blocks.token.noise_floor is not None:
            return self._blocks.token.noise_floor
        rows = self.n_rows - int(self._blocks.sinks.counts.sum())
        return (self.rank - 1) / max(rows - 1, 1)

    @property
    def frequency_moments(self) -> tuple[float, float] | None:
        """The mean and SD that standardise log frequency; None with no frequency block."""
        spread = self._blocks.frequency.spread
        return None if spread is None else (spread.mean, spread.sd)

    @property
    def effect_token_ids(self) -> NDArray[np.int64]:
        """(k,): the tokens that have an effect, in ascending order. Empty without token effects."""
        return self._blocks.token.effect_tokens.ids

    @property
    def token_effects(self) -> NDArray[np.float64]:
        """(k, dims): what each of `effect_token_ids` adds to the prediction."""
        return self._blocks.token.table

    @property
    def prefix_pairs(self) -> NDArray[np.int64]:
        """(k, 2): the position and token id of each row that has its own mean because many
        sequences start with the same tokens, such as a system prompt. Empty if they do not."""
        return self._blocks.prefixes.pairs

    @property
    def model(self) -> str | None:
        """The name of the model whose activations were fitted, if the shards recorded one."""
        return self._provenance.model

    @property
    def layer(self) -> int | str | None:
        """That model's `hidden_states` index or module name, if the shards recorded one."""
        return self._provenance.layer

    @property
    def excluded_tokens(self) -> tuple[int, ...]:
        """The tokens whose rows `shards.fit(exclude_tokens=…)` left out of the fit."""
        return self._provenance.excluded_tokens or ()

    @property
    def outlier_threshold(self) -> float | None:
        """The norm above which rows were left out of the fit, or None if there was no limit."""
        return self._provenance.outlier_threshold

    @property
    def held_out(self) -> Evaluation | None:
        """The result on the sequences that `shards.fit(holdout=…)` kept out of the fit, or None."""
        return self._provenance.held_out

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
        range, and an unknown token counts as the rarest and has no effect of its own.

        Args:
            x: (sequences, length, dims) or (rows, dims). The row arguments are those of
                `fit_atlas`, and must supply the same blocks.
            out: Where to write: the shape of `x` in any float dtype, and possibly `x` itself. If
                the call fails, nothing has been written.

        Returns:
            `out`, or a new array in the shape of `x`: float32, or float64 if `x` is. A tensor
            gives a tensor on the same device, which keeps the gradients of `x`, `log_frequency`
            and `covariates`.
        """
        batch = Batch(x, token_ids, positions, log_frequency, covariates, mask)
        self._check(batch)
        return self._apply(batch, -1.0, out, x, log_frequency=log_frequency, covariates=covariates)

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
        self._check(batch, is_cleaned=True)
        return self._apply(batch, 1.0, out, x, log_frequency=log_frequency, covariates=covariates)

    def keep_mask(
        self,
        x: Any,
        token_ids: ArrayLike | None = None,
        *,
        positions: ArrayLike | None = None,
        log_frequency: ArrayLike | None = None,
        covariates: ArrayLike | None = None,
        mask: ArrayLike | None = None,
        exclude: ArrayLike | None = None,
    ) -> Any:
        """Which rows to train a dictionary on: those like the rows of the regression.

        Args:
            x: The raw activations, and not the cleaned ones, since outliers are known by their
                raw norm. The row arguments are those of `fit_atlas`.

        Returns:
            Booleans in the shape of `x` without its last axis, as a tensor on the same device if
            `x` is one. They are False on padding, sinks, shared prefixes, rows above
            `outlier_threshold`, rows of `excluded_tokens`, and the rows that `exclude` marks.
        """
        batch = Batch(x, token_ids, positions, log_frequency, covariates, mask, exclude)
        batch.x.require_dims(len(self.per_dim_absorbed))
        self._refuse_slices(batch)
        rows = self._kept_rows(batch)
        return batch.x.like(rows.scatter(np.ones(len(rows), bool)).reshape(rows.shape))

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
        """The variance absorbed on other data, about its own mean. It can be negative.

        It covers the rows of `keep_mask`. `x` is (sequences, length, dims) or (rows, dims), and the
        row arguments are those of `fit_atlas`.
        """
        batch = Batch(x, token_ids, positions, log_frequency, covariates, mask, exclude)
        self._check(self._model.without_unused(batch) if self.excluded_tokens else batch)
        if not len(rows := self._kept_rows(batch)):
            raise ValueError(f"x {NO_ROWS}")
        found = squares(self._model, batch, rows)
        return shares(found.x.x_squares, found.left, False)[0]

    def evaluate(
        self,
        x: Any,
        token_ids: ArrayLike | None = None,
        *,
        positions: ArrayLike | None = None,
        log_frequency: ArrayLike | None = None,
        covariates: ArrayLike | None = None,
        mask: ArrayLike | None = None,
        exclude: ArrayLike | None = None,
    ) -> Evaluation:
        """Measures how much position and frequency `x` holds, before and after cleaning.

        It compares the means of bins of position and frequency, so it also sees patterns that the
        design cannot express. Give it rows that the fit did not see. The arguments are those of
        `score`. An atlas with no frequency block accepts `token_ids` too, and takes the frequencies
        from their counts.
        """
        batch = Batch(x, token_ids, positions, log_frequency, covariates, mask, exclude)
        if (found := self._measure(self._without_tokens(batch))) is None:
            raise ValueError(f"x {NO_ROWS}")
        return found.evaluation()

    def to_torch(self, beyond: Literal["error", "clamp"] = "error") -> "torch.nn.Module":
        """The prediction that `transform` subtracts, as a module of lookup tables.

        Call it as `nuisance(token_ids, positions, covariates=None, log_frequency=None)`. Ids and
        positions of shape (...), which broadcast, give (..., dims) in float32. It moves with `to`,
        compiles and exports.

        Args:
            beyond: What a position that the fit did not see does: raise an "error", or "clamp" to
                the nearest fitted one.
        """
        from vortex_rs.atlas.torch.nuisance import Nuisance

        return Nuisance(self._model, beyond)

    def attach(
        self,
        model: Any,
        layer: int | str | None = None,
        beyond: Literal["error", "clamp"] = "error",
        *,
        check_origin: bool = True,
    ) -> "AttachedPoint":
        """Adds a hook point to a model: a submodule whose output is the cleaned activations h − ν.

        The output is (batch, length, dims), with 0 on the rows where `keep_mask` is False. Whatever
        a forward hook makes of the other rows goes back into the model, with ν added. With no hook,
        the model computes what it did before. The arguments are those of `splice`.

        Returns:
            A handle. Its `name` is the submodule's name in `model`. Its `remove()` undoes this
            call, and so does the end of a `with` block.
        """
        with needs("hf"):
            from vortex_rs.atlas.torch.attach import attach

        return attach(self._model, self._provenance, model, layer, beyond, check_origin)

    def splice(
        self,
        model: Any,
        edit: Callable[[Any], Any],
        layer: int | str | None = None,
        beyond: Literal["error", "clamp"] = "error",
        *,
        check_origin: bool = True,
    ) -> AbstractContextManager[None]:
        """Within a `with` block, one layer's activations h become `edit(h − ν) + ν`, where ν is the
        prediction. Gradients flow, and token ids, padding and cache positions are followed.

        Args:
            model: A transformers model.
            edit: Takes and returns (rows, dims), in the dtype of h. It is not shown sinks, padding,
                excluded tokens, or rows above the outlier threshold, which stay as they are.
            layer: An index into `hidden_states`, a module's name for its output, or that name and
                ":input". By default, the one that the atlas records.
            beyond: As in `to_torch`.
            check_origin: False allows another model or layer than the one that the atlas records.
        """
        with needs("hf"):
            from vortex_rs.atlas.torch.splice import splice

        return splice(self._model, self._provenance, model, edit, layer, beyond, check_origin)

    def save(self, path: StrPath) -> None:
        """Writes one safetensors file. If that fails, an earlier atlas at `path` is kept.

        Raises:
            FileExistsError: If `path` holds anything other than an atlas.
        """
        _file.save(self._stored(), path)

    @classmethod
    def load(cls, path: StrPath) -> "Atlas":
        """Reads what `save` wrote. It transforms bit for bit as the saved atlas did.

        Raises:
            ValueError: If the file is damaged, is not an atlas, or has a newer format version.
        """
        return _file.load(path, cls._restored)

    def _check(self, batch: Batch, *, is_cleaned: bool = False) -> None:
        self._model.check(batch, batch.used)
        self._refuse_slices(batch, is_cleaned=is_cleaned)

    def _refuse_slices(self, batch: Batch, *, is_cleaned: bool = False) -> None:
        if self.config.positional_harmonics or self.sink_positions:
            refuse_single_steps(batch)
        if not is_cleaned:
            refuse_missing_sink(batch, self._blocks.sinks, self.sink_share, self.n_rows)

    def _apply(self, batch: Batch, sign: float, out: Any, x: Any, **arguments: Any) -> Any:
        """Adds `sign` times the prediction, and connects the result to autograd if that is needed.

        `x` and `arguments` are the user's original objects, from which `batch` was made.
        """
        if not batch.x.is_tensor or not is_differentiated(x, *arguments.values()):
            return self._model.apply(batch, batch.real, sign, out)
        if out is not None:
            raise ValueError(
                "out cannot receive the gradient that an argument requires. Leave out unset, or "
                "call this under torch.no_grad()"
            )
        from vortex_rs.atlas._gradient import with_atlas_gradient

        result = self._model.apply(batch, batch.real, sign)
        return with_atlas_gradient(result, x, self._model, batch, sign, **arguments)

    def _kept_rows(self, batch: Batch) -> Selection:
        return scored_rows(self._model, self._without_outliers(self._without_tokens(batch)))

    def _without_tokens(self, batch: Batch) -> Batch:
        """The batch with the rows of `excluded_tokens` excluded."""
        if not self.excluded_tokens:
            return batch
        if batch.token_ids is None:
            raise ValueError("token_ids is missing, and is needed to find the excluded_tokens")
        return batch.without(np.isin(batch.token_ids, self.excluded_tokens))

    def _without_outliers(self, batch: Batch) -> Batch:
        if self.outlier_threshold is None:
            return batch
        rows = scored_rows(self._model, batch)
        return batch.without(rows.scatter(norms_of(batch.x, rows) > self.outlier_threshold))

    def _measure(self, batch: Batch, vocabulary: Vocabulary | None = None) -> Measurement | None:
        self._check(self._model.without_unused(batch))
        return Measurement.of(self._model, self._without_outliers(batch), vocabulary)

    def _stored(self) -> Stored:
        """The fields and arrays of this atlas's file."""
        fields = {name: getattr(self, name) for name in (*_FIGURES, "absorbed_by_block")}
        fields["config"] = asdict(self.config)
        own = Stored(fields, {name: getattr(self, name) for name in _ARRAYS})
        stored = Stored.joined([own, *(block.stored() for block in self._blocks)])
        if provenance := self._provenance.fields():
            stored.fields["source"] = provenance
        return stored

    @classmethod
    def _restored(cls, stored: Stored) -> "Atlas":
        config = AtlasConfig(**stored.fields["config"])
        blocks: list[Any] = [kind.restored(config, stored) for kind in KINDS.values()]
        values: dict[str, Any] = stored.fields | stored.arrays
        return cls(
            **{name: values[name] for name in (*_FIGURES, *_ARRAYS)},
            config=config,
            _shares=stored.fields["absorbed_by_block"],
            _blocks=Blocks(*blocks),
            _provenance=Provenance.from_fields(stored.fields.get("source", {})),
        )


def fingerprint(atlas: Atlas) -> str:
    """A hash that identifies the atlas in the records of `shards.apply`.

    Saved copies of an atlas have the same hash, and an atlas that predicts differently has another.
    Provenance is left out, since it does not change a prediction.
    """
    fields, arrays = replace(atlas, _provenance=Provenance())._stored()
    return Stored(fields_to_fingerprint(fields), arrays).checksum()
