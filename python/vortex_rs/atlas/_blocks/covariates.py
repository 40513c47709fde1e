"""The user's own columns."""

from dataclasses import dataclass
from typing import Self

from vortex_rs.atlas._blocks.base import Columns, Setup
from vortex_rs.atlas._config import AtlasConfig
from vortex_rs.atlas._design import Design, Given
from vortex_rs.atlas._file import Stored
from vortex_rs.atlas._rows import Batch, Selection


@dataclass(frozen=True)
class Covariates(Columns):
    label = "columns of covariates"

    count: int

    @property
    def width(self) -> int:
        return self.count

    @classmethod
    def width_for(cls, batch: Batch, config: AtlasConfig) -> int:
        return 0 if batch.covariates is None else batch.covariates.shape[-1]

    @classmethod
    def of(cls, batch: Batch, rows: Selection, setup: Setup) -> Self:
        return cls(cls.width_for(batch, setup.config))

    def check(self, batch: Batch, rows: Selection) -> None:
        given = 0 if batch.covariates is None else batch.covariates.shape[-1]
        if given != self.count:
            raise ValueError(f"covariates has {given} columns; the fit had {self.count}")

    def describe(self, design: Design, batch: Batch) -> None:
        if batch.covariates is not None:
            design.dense.append(Given("covariates", batch.covariates))

    def stored(self) -> Stored:
        return Stored({"n_covariates": self.count}, {})

    @classmethod
    def restored(cls, config: AtlasConfig, stored: Stored) -> Self:
        return cls(stored.fields["n_covariates"])
