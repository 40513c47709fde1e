"""Token counts, and what follows from them: log frequencies, and which tokens get effects."""

from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from vortex_rs._core import arrays
from vortex_rs._core.arrays import Array
from vortex_rs.atlas._config import MAX_VOCABULARY
from vortex_rs.atlas._rows import Selection


def count_tokens(token_ids: Array, rows: Selection) -> Array:
    if token_ids.max(initial=0) >= MAX_VOCABULARY:
        reason = f"the limit is {MAX_VOCABULARY - 1:,}. Renumber the ids, or pass log_frequency"
        rows.refuse(token_ids >= MAX_VOCABULARY, "token_ids", token_ids, reason)
    return np.bincount(rows.take(token_ids))


def checked_counts(token_counts: ArrayLike) -> Array:
    """Checks the user's token counts, and returns them as float64 without trailing zeros."""
    counts = arrays.numbers("token_counts", token_counts)
    if counts.ndim != 1:
        raise ValueError(f"token_counts has shape {counts.shape}; expected (vocabulary,)")
    if len(counts) > MAX_VOCABULARY:
        raise ValueError(f"token_counts has more than the limit of {MAX_VOCABULARY:,} entries")
    counts = np.trim_zeros(counts.astype(np.float64), "b")
    bad = ~(counts >= 0) | np.isinf(counts)
    Selection.all(counts.shape).refuse(bad, "token_counts", counts, "expected a count")
    if not len(counts):
        raise ValueError("token_counts has no count above 0")
    return counts


class Vocabulary:
    """The log frequency of each token id. It is −inf for a token that was never counted."""

    def __init__(self, log_frequency: Array) -> None:
        self.log_frequency = arrays.dense(log_frequency, np.float64)

    def __setstate__(self, state: dict[str, Any]) -> None:
        # An unpickled array may be unaligned.
        vars(self).update(state, log_frequency=arrays.dense(state["log_frequency"], np.float64))

    @classmethod
    def from_counts(cls, counts: Array) -> Self:
        with np.errstate(divide="ignore"):
            return cls(np.log(counts / counts.sum()))

    def __eq__(self, other: object) -> bool:
        # Machines' logarithms can differ in the last digit.
        return (
            isinstance(other, Vocabulary)
            and self.log_frequency.shape == other.log_frequency.shape
            and np.allclose(self.log_frequency, other.log_frequency, rtol=0, atol=1e-14)
        )

    def look_up(self, token_ids: Array) -> Array:
        """The log frequency of each id, or −inf for an id past the end of the vocabulary.

        A negative id, which only padding has, gets an arbitrary value.
        """
        found: Array = self.log_frequency.take(token_ids, mode="clip")
        found[token_ids >= len(self.log_frequency)] = -np.inf
        return found


class EffectVocabulary:
    """The tokens that get an effect."""

    def __init__(self, ids: Array) -> None:
        """`ids` must be in ascending order."""
        self.ids = ids
        self.ids.flags.writeable = False
        # For each token id: its index in `ids`, or −1 if it has no effect. The last entry stands
        # for all higher ids.
        self.entries = np.full(ids.max(initial=-1) + 2, -1, np.int64)
        self.entries[ids] = np.arange(len(ids))

    @classmethod
    def commonest(cls, counts: Array, how_many: int | str) -> Self:
        """The `how_many` tokens with the highest counts above 0, or "all". Lower ids win ties."""
        taken = counts > 0
        if not isinstance(how_many, str) and how_many < taken.sum():
            least = np.partition(counts, -how_many)[-how_many]
            taken = counts > least
            taken[np.flatnonzero(counts == least)[: how_many - taken.sum()]] = True
        return cls(np.flatnonzero(taken).astype(np.int64))

    def __len__(self) -> int:
        return len(self.ids)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, EffectVocabulary) and np.array_equal(self.ids, other.ids)

    def __reduce__(self) -> tuple[type[Self], tuple[Array]]:
        return type(self), (self.ids,)
