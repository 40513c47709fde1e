"""The rows of shared prefixes, which are predicted by their own means alone.

`atlas/_starts.py` finds the prefixes. A row of one is recognised by its *pair* of a position and a
token id, and not by the tokens before it, so that shuffled rows and cached decoding work too.
"""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from vortex_rs._core.arrays import Array, dense
from vortex_rs.atlas._blocks.base import Block
from vortex_rs.atlas._config import MAX_VOCABULARY, AtlasConfig
from vortex_rs.atlas._design import Design, Index, Lookup
from vortex_rs.atlas._file import Stored
from vortex_rs.atlas._means import KeyedMeans
from vortex_rs.atlas._rows import Batch, Selection

MAX_PAIRS = 4096
_NEEDS_IDS = "token_ids is missing, and is needed to find the rows of shared prefixes"


class Shared(NamedTuple):
    """Where a corpus's shared prefixes are. Both arrays are in ascending order."""

    # The `pair_codes` of their rows.
    pairs: Array = np.empty(0, np.int64)
    # The first positions after them, which get offsets.
    following: Array = np.empty(0, np.int64)


def pair_codes(positions: Array, token_ids: Array) -> Array:
    """One number for each pair, in order of position. The ids are below `MAX_VOCABULARY`."""
    return np.asarray(positions * MAX_VOCABULARY + token_ids)


def entries_of(batch: Batch, codes: Array) -> Array:
    """Each row's index in `codes`, which must be ascending, or `len(codes)` if it is not there."""
    if batch.token_ids is None:
        raise ValueError(_NEEDS_IDS)
    positions = batch.require_positions("the shared prefixes")
    rows = batch.real.where(positions <= codes[-1] // MAX_VOCABULARY).indices
    ids = batch.token_ids[rows]
    own = pair_codes(positions[rows], ids)
    places = codes.searchsorted(own).clip(max=len(codes) - 1)
    is_there = (codes[places] == own) & (ids >= 0) & (ids < MAX_VOCABULARY)
    entries = np.full(len(positions), len(codes), np.int64)
    entries[rows[is_there]] = places[is_there]
    return entries


@dataclass(frozen=True, eq=False)
class Prefixes(KeyedMeans, Block):
    """The mean row of each pair. The keys are `pair_codes`."""

    @classmethod
    def of_batch(cls, batch: Batch, codes: Array) -> Self:
        """The block of those of these pairs that the batch's used rows have."""
        if not len(codes):
            return cls.empty()
        entries = entries_of(batch, codes)
        rows = batch.used.where(entries < len(codes))
        return cls.of(batch.x, None, codes[rows.take(entries)], rows)

    @property
    def pairs(self) -> Array:
        """(pairs, 2): each position and token id."""
        return np.stack(np.divmod(self.keys, MAX_VOCABULARY), axis=1)

    @property
    def last_position(self) -> int:
        return int(self.keys.max(initial=0)) // MAX_VOCABULARY

    def others(self, batch: Batch, rows: Selection) -> Selection:
        """Those of `rows` that are in no prefix."""
        return rows.where(entries_of(batch, self.keys) == len(self)) if self else rows

    def check(self, batch: Batch, rows: Selection) -> None:
        if self:
            batch.require_positions("the shared prefixes")
            if batch.token_ids is None:
                raise ValueError(_NEEDS_IDS)

    def describe(self, design: Design, batch: Batch) -> None:
        if self:
            index = Index(entries_of(batch, self.keys), np.arange(len(self), dtype=np.int64))
            design.lookups.append(Lookup(index, self.means[None], replaces=True, pairs=self.pairs))

    def stored(self) -> Stored:
        if not self:
            return Stored({}, {})
        arrays = {"pairs": self.pairs, "means": self.means, "counts": self.counts}
        return Stored({}, {f"prefix_{name}": array for name, array in arrays.items()})

    @classmethod
    def restored(cls, config: AtlasConfig, stored: Stored) -> Self:
        if (pairs := stored.arrays.get("prefix_pairs")) is None:
            return cls.empty()
        means = dense(stored.arrays["prefix_means"], np.float64)
        return cls(pair_codes(*pairs.T), means, stored.arrays["prefix_counts"])
