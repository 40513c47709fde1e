"""Token counts, and the log frequencies that follow from them."""

from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from vortex_rs import _arrays
from vortex_rs._arrays import Array
from vortex_rs.atlas._config import MAX_VOCABULARY
from vortex_rs.atlas._rows import Selection


def count_tokens(token_ids: Array, rows: Selection) -> Array:
    if token_ids.max(initial=0) >= MAX_VOCABULARY:
        reason = f"the limit is {MAX_VOCABULARY - 1:,}. Renumber the ids, or pass log_frequency"
        rows.refuse(token_ids >= MAX_VOCABULARY, "token_ids", token_ids, reason)
    return np.bincount(rows.take(token_ids))


class Vocabulary:
    """The log frequency of each token id. It is −inf for a token that was never counted."""

    def __init__(self, log_frequency: Array) -> None:
        self.log_frequency = log_frequency

    @classmethod
    def from_counts(cls, token_counts: ArrayLike) -> Self:
        counts = _arrays.numbers("token_counts", token_counts)
        if counts.ndim != 1:
            raise ValueError(f"token_counts has shape {counts.shape}; expected (vocabulary,)")
        if len(counts) > MAX_VOCABULARY:
            raise ValueError(f"token_counts has more than the limit of {MAX_VOCABULARY:,} entries")
        counts = np.trim_zeros(counts.astype(np.float64), "b")
        bad = ~(counts >= 0) | np.isinf(counts)
        Selection.all(counts.shape).refuse(bad, "token_counts", counts, "expected a count")
        if not len(counts):
            raise ValueError("token_counts has no count above 0")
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
        """Ids past the end get −inf. Negative ones, which only padding has, get anything."""
        found: Array = self.log_frequency.take(token_ids, mode="clip")
        found[token_ids >= len(self.log_frequency)] = -np.inf
        return found
