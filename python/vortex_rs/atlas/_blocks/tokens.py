"""Token effects: a table with a vector for each common token, fitted jointly with the columns."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from vortex_rs import _native
from vortex_rs._core.arrays import Array, dense
from vortex_rs._core.threads import threads_for
from vortex_rs.atlas._blocks.base import Block, Columns, Setup, design_of
from vortex_rs.atlas._config import AtlasConfig, check_effects_size
from vortex_rs.atlas._design import Design, Index, Lookup
from vortex_rs.atlas._file import Stored
from vortex_rs.atlas._groups import Groups
from vortex_rs.atlas._rows import Batch, Selection, as_sequences
from vortex_rs.atlas._tokens import EffectVocabulary

_NEEDS_IDS = "token_ids is missing, and token_effects needs it"
# A batch with at most this many values counts as small. See `TokenSums`.
_SMALL = 1 << 23


@dataclass(frozen=True, eq=False)
class Tokens(Block):
    effect_tokens: EffectVocabulary
    # (len(effect_tokens), dims), read-only.
    table: Array
    # What the whole model would absorb of pure noise; None if the block is off.
    noise_floor: float | None

    def __post_init__(self) -> None:
        vars(self)["table"] = dense(self.table, np.float64)
        self.table.flags.writeable = False

    @classmethod
    def off(cls, dims: int) -> Self:
        return cls(EffectVocabulary(np.empty(0, np.int64)), np.empty((0, dims)), None)

    def check(self, batch: Batch, rows: Selection) -> None:
        if len(self.effect_tokens) and batch.token_ids is None:
            raise ValueError(_NEEDS_IDS)

    def describe(self, design: Design, batch: Batch) -> None:
        if len(self.effect_tokens) and batch.token_ids is not None:
            index = Index(batch.token_ids, self.effect_tokens.entries)
            design.lookups.append(Lookup(index, self.table[None], replaces=False))

    def stored(self) -> Stored:
        if not len(self.effect_tokens):
            return Stored({}, {})
        arrays = {"effect_token_ids": self.effect_tokens.ids, "token_effects": self.table}
        return Stored({"noise_floor": self.noise_floor}, arrays)

    @classmethod
    def restored(cls, config: AtlasConfig, stored: Stored) -> Self:
        fields, arrays = stored
        if not config.token_effects:
            return cls.off(arrays["coefficients"].shape[1])
        return cls(
            EffectVocabulary(arrays["effect_token_ids"]),
            arrays["token_effects"],
            fields["noise_floor"],
        )


class TokenSums:
    """Adds one batch to the fitter's sums by token, but only once the whole batch has proved valid.

    A large batch is summed into temporary sums during the fit's pass over it. A small batch is
    still in cache after that pass, so it is read again and added straight to the fitter's sums.

    The sums have one group for each token with an effect. Each stratum of rows has its own *layer*
    of such groups, so that the fit can leave a stratum out.
    """

    def __init__(self, batch: Batch, setup: Setup, columns: int) -> None:
        if batch.token_ids is None:
            raise ValueError(_NEEDS_IDS)
        if setup.effect_tokens is None:
            raise ValueError("token_effects needs corpus counts: pass token_counts to AtlasFitter")
        check_effects_size(len(setup.effect_tokens), batch.x.dims, columns)
        self._batch, self._layer_size = batch, len(setup.effect_tokens)
        self._groups = setup.effect_tokens.entries.take(batch.token_ids, mode="clip")
        self._is_small = len(batch.used) * batch.x.dims <= _SMALL
        self._pending_rows: list[Array] = []
        self._blocks: list[Columns] = []
        self._sums: _native.GroupSums | None = None

    def include(self, rows: Selection, blocks: dict[str, Columns], layer: int) -> Groups | None:
        """Registers the rows of one stratum, whose number is `layer`.

        Returns the sums that the fit's pass over these rows must fill, or None for a small batch.
        """
        if layer:
            own = self._groups[rows.indices]
            self._groups[rows.indices] = np.where(own < 0, own, own + layer * self._layer_size)
        summed = [block for block in blocks.values() if not block.follows_token]
        if self._is_small:
            self._pending_rows.append(rows.indices)
            # Merging only widens these blocks' bounds, to cover every layer's rows.
            self._blocks = [
                a.merged(b, 0) for a, b in zip(summed, self._blocks or summed, strict=True)
            ]
            return None
        self._sums = self._sums or self._new_sums(summed)
        return Groups(self._sums, design_of(summed, self._batch), self._groups)

    def add_to(self, sums: _native.GroupSums | None) -> _native.GroupSums | None:
        """Adds the batch to `sums` and returns them, or returns new sums if `sums` is None.

        If it fails, no row has been added.
        """
        x = self._batch.x
        if self._pending_rows:
            sums, rows = sums or self._new_sums(self._blocks), np.concatenate(self._pending_rows)
            design = design_of(self._blocks, self._batch)
            sums.add(as_sequences(x.array), design, self._groups, rows, x.threads)
        elif sums is not None and self._sums is not None:
            sums.merge(self._sums, x.threads)
        return sums or self._sums

    def _new_sums(self, blocks: list[Columns]) -> _native.GroupSums:
        return _native.GroupSums(self._batch.x.dims, sum(block.width for block in blocks))


@dataclass
class Problem:
    """The inputs of the joint fit of columns and token effects, as the extension reads them."""

    moments: _native.Moments
    sums: _native.GroupSums
    # The layers of `sums` whose rows are in `moments`, which are the strata that the fit keeps.
    layers: list[int]
    # For each design column: its value for each token, or None if it varies within a token, in
    # which case `sums` holds its totals.
    constants: list[Array | None]
    fourier: int
    ridge: float
    shrinkage: float


def fit_jointly(
    blocks: dict[str, Columns],
    moments: _native.Moments,
    sums: _native.GroupSums,
    layers: list[int],
    setup: Setup,
) -> tuple[Tokens, _native.JointFit]:
    config, effect_tokens = setup.config, setup.effect_tokens
    assert effect_tokens is not None
    constants = [
        column for block in blocks.values() for column in block.by_token(effect_tokens.ids)
    ]
    fourier = blocks["position"].width
    problem = Problem(
        moments, sums, layers, constants, fourier, config.ridge, config.token_shrinkage
    )
    table = np.empty((len(effect_tokens), sums.shape[0]))
    fit = _native.regress_jointly(problem, table, threads_for(is_torch=False))
    floor = 1 - fit.noise_left / (moments.count - 1) if moments.count > 1 else 0.0
    return Tokens(effect_tokens, table, floor), fit
