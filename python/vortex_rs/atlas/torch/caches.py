"""Counts the rows that a model's cache holds, and how many of them are padding."""

import itertools
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import Cache

# The names that models use for their cache, as an argument and in their output.
NAMES = ("cache", "past_key_values", "cache_params", "state", "mems", "past_buckets_states")
# The attribute in which a cache carries its `_Note`, so that a copy of the cache has it too.
_NOTE = "_vortex_rs_note"
_TRACKER_IDS = itertools.count()


class _Note(NamedTuple):
    """What a `CacheTracker` records on a cache: its own number, and the rows and padding so far."""

    tracker: int
    rows: int
    padding: Tensor


class CacheTracker:
    """Counts a cache's rows and padding, by noting on the cache what it does not record itself.

    A recurrent model gets no mask after its first call, although its cache's length includes the
    padding. RWKV's state does not even record its length.
    """

    def __init__(self) -> None:
        self._number = next(_TRACKER_IDS)

    def rows(self, cache: Any) -> int | None:
        """The number of rows in each cached sequence, padding included, or None if unknown."""
        if cache is None:
            return 0
        if isinstance(cache, Cache):
            layers = getattr(cache, "self_attention_cache", cache).layers
            # In hybrids, some layers have no cache, and some keep their state elsewhere.
            counts = (each.get_seq_length() for each in layers if hasattr(each, "get_seq_length"))
            count = next(filter(None, map(int, counts)), 0)
            if count or not any(map(_has_recurrent_state, layers)):
                return count
            # In transformers 5.23, a recurrent layer has no length. One that records its past may
            # have been cropped since it was noted.
            if any(getattr(each, "record_past", False) for each in layers):
                return None
        if hasattr(cache, "seqlen_offset"):
            return int(cache.seqlen_offset)
        note = _note_on(cache)
        # An older tracker's note may be stale, since the model may have run with no tracker since.
        # A newer one wrote its note while this one was following every call too.
        return note.rows if note and note.tracker >= self._number else None

    def padding(self, cache: Any, batch: int) -> Tensor:
        """(batch, 1): how many of each sequence's cached rows were padding."""
        note = _note_on(cache)
        if note is None or not note.padding.any():
            return torch.zeros(batch, 1, dtype=torch.long)
        if len(note.padding) != batch:
            raise ValueError(
                "the cache's batch has changed, so each sequence's padding is unknown; "
                "pass the whole attention_mask"
            )
        return note.padding

    def remember(self, cache: Any, rows: int, padding: Tensor) -> None:
        if hasattr(carrier := _carrier(cache), "__dict__"):
            # A plain tuple, so that a pickle of the cache names no private class.
            setattr(carrier, _NOTE, tuple(_Note(self._number, rows, padding)))


def _has_recurrent_state(layer: Any) -> bool:
    return any(getattr(layer, "has_previous_state", {}).values())


def _note_on(cache: Any) -> _Note | None:
    note = getattr(_carrier(cache), _NOTE, None)
    return None if note is None else _Note(*note)


def _carrier(cache: Any) -> Any:
    """The object that holds a cache's note. A list has no attributes, so its first tensor does."""
    return cache[0] if isinstance(cache, list | tuple) and cache else cache


def counts_rows(value: Any) -> bool:
    """Whether this is a cache that may know its own length. xLSTM's is not a `Cache`."""
    return isinstance(value, Cache) or hasattr(value, "seqlen_offset")
