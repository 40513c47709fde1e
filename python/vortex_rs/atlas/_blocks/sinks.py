"""Sinks: the first positions of a sequence, which are predicted by their own means alone."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from vortex_rs import _native
from vortex_rs._core.arrays import Array
from vortex_rs.atlas._blocks.base import Block
from vortex_rs.atlas._config import AtlasConfig
from vortex_rs.atlas._design import Design, Index, Lookup
from vortex_rs.atlas._file import Stored
from vortex_rs.atlas._rows import Batch, Selection

# With `sink_positions="auto"`, position 0 is a sink if its rows' mean squared distance from the
# other rows' mean is over this many times that of the other rows.
SINK_RATIO = 25.0


@dataclass(frozen=True, eq=False)
class Sinks(Block):
    # The means are (sink_positions, dims). The counts say how many rows made each mean.
    means: Array
    counts: Array

    @classmethod
    def of(cls, positions: list[_native.Moments | None], dims: int) -> Self:
        means = [np.zeros(dims) if rows is None else rows.x_mean for rows in positions]
        counts = [0 if rows is None else rows.count for rows in positions]
        return cls(np.reshape(means, (len(positions), dims)), np.array(counts, np.int64))

    @property
    def entries(self) -> Array:
        """Each position's row of `means`. It is −1 where the fit had no rows."""
        return np.where(self.counts > 0, np.arange(len(self.counts), dtype=np.int64), -1)

    def check(self, batch: Batch, rows: Selection) -> None:
        if len(self.counts):
            batch.require_positions("the sinks")

    def describe(self, design: Design, batch: Batch) -> None:
        if len(self.counts):
            index = Index(batch.require_positions("the sinks"), self.entries)
            design.lookups.append(Lookup(index, self.means[None], replaces=True))

    def stored(self) -> Stored:
        return Stored({}, {"sink_means": self.means, "sink_counts": self.counts})

    @classmethod
    def restored(cls, config: AtlasConfig, stored: Stored) -> Self:
        return cls(stored.arrays["sink_means"], stored.arrays["sink_counts"])
