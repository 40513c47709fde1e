"""Powers of the standardised log token frequency."""

import dataclasses
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from vortex_rs import _native
from vortex_rs._core.arrays import Array
from vortex_rs.atlas._blocks.base import Columns, Setup
from vortex_rs.atlas._config import AtlasConfig
from vortex_rs.atlas._design import Design, FrequencyStats
from vortex_rs.atlas._file import Stored
from vortex_rs.atlas._rows import Batch, Selection
from vortex_rs.atlas._tokens import Vocabulary


@dataclass(frozen=True, eq=False)
class Frequency(Columns):
    label = "frequency columns (from token_ids or log_frequency)"
    follows_token = True

    # The config's `token_frequency_degree`. Whatever its value, the block is off if `spread` is
    # None.
    degree: int
    spread: FrequencyStats | None = None
    vocabulary: Vocabulary | None = None

    @property
    def width(self) -> int:
        return 0 if self.spread is None else self.degree

    @classmethod
    def width_for(cls, batch: Batch, config: AtlasConfig) -> int:
        return config.token_frequency_degree if batch.has_frequency else 0

    @classmethod
    def of(cls, batch: Batch, rows: Selection, setup: Setup) -> Self:
        degree, ids, vocabulary = (
            setup.config.token_frequency_degree,
            batch.token_ids,
            setup.vocabulary,
        )
        if degree and batch.log_frequency is not None:
            return cls(degree, FrequencyStats.of(batch.log_frequency, rows)).with_setup(setup)
        if not degree or ids is None:
            return cls(degree).with_setup(setup)
        if vocabulary is None:
            raise ValueError(
                "token_ids needs corpus counts: pass token_counts to AtlasFitter, or log_frequency"
            )
        spread = FrequencyStats.of(vocabulary.log_frequency, rows, ids)
        if spread.low == -np.inf:
            # A token with no count is as rare as the rarest that has one.
            table = np.r_[vocabulary.log_frequency, -np.inf]
            table = table.clip(min=table[np.isfinite(table)].min())
            spread = FrequencyStats.of(table, rows, ids.clip(max=len(table) - 1))
        return cls(degree, spread).with_setup(setup)

    def merged(self, other: Self, share: float) -> Self:
        if self.spread is None or other.spread is None:
            return self
        return replace(self, spread=self.spread.merged(other.spread, share))

    def with_setup(self, setup: Setup) -> Self:
        # With token effects, the counts are kept for `evaluate`.
        keeps_counts = self.spread is not None or setup.config.token_effects
        return replace(self, vocabulary=setup.vocabulary if keeps_counts else None)

    def converted(self, moments: _native.Moments, first: int, new: Self) -> _native.Moments:
        old, both = self.spread, new.spread
        if old is None or both is None or both.sd == 0:
            return moments
        shift, scale = (old.mean - both.mean) / both.sd, old.sd / both.sd
        return moments.restandardised(first, self.degree, shift, scale)

    def by_token(self, ids: Array) -> list[Array | None]:
        if self.spread is None or self.vocabulary is None:
            return []
        design = Design(dense=[self.spread.powers(self.degree, self.vocabulary.look_up(ids))])
        return list(_native.design_matrix(design, len(ids)).T[1:].copy())

    def check(self, batch: Batch, rows: Selection) -> None:
        if self.spread is None:
            if batch.has_frequency and self.degree:
                raise ValueError("token_ids or log_frequency is given, but the fit had neither")
        elif not batch.has_frequency:
            raise ValueError("token_ids or log_frequency is missing; the fit had a frequency block")
        elif batch.log_frequency is None and self.vocabulary is None:
            raise ValueError("token_ids is given, but the fit had no counts; pass log_frequency")

    def describe(self, design: Design, batch: Batch) -> None:
        if self.spread is None:
            return
        if batch.log_frequency is not None:
            design.dense.append(self.spread.powers(self.degree, batch.log_frequency))
        elif self.vocabulary is not None:
            table = self.vocabulary.log_frequency
            design.dense.append(self.spread.powers(self.degree, table, batch.token_ids))

    def stored(self) -> Stored:
        known = self.vocabulary
        return Stored(
            {"log_frequency": self.spread and dataclasses.asdict(self.spread)},
            {} if known is None else {"token_log_frequency": known.log_frequency},
        )

    @classmethod
    def restored(cls, config: AtlasConfig, stored: Stored) -> Self:
        spread, table = stored.fields["log_frequency"], stored.arrays.get("token_log_frequency")
        return cls(
            config.token_frequency_degree,
            None if spread is None else FrequencyStats(**spread),
            None if table is None else Vocabulary(table),
        )
