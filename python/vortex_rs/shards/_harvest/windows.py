"""Tokenises records, and cuts the tokens into windows."""

import itertools
import sys
from collections.abc import Iterable, Iterator
from typing import Any

from vortex_rs.shards._harvest.texts import Record

# The characters at the end of a block that are tokenised again with the next, and the number of
# tokens in them that have to come out the same.
_OVERLAP, _AGREEMENT = 1 << 10, 16


class Cutter:
    def __init__(self, tokenizer: Any, context: int, pack: bool, max_tokens: int | None) -> None:
        self._tokenizer, self._pack, self._max_tokens = tokenizer, pack, max_tokens
        # Whatever the tokenizer puts around a text goes around each window.
        probe = tokenizer("a", return_special_tokens_mask=True)
        own = [i for i, special in enumerate(probe["special_tokens_mask"]) if not special]
        if not own or len(tokenizer) <= len(set(tokenizer.all_special_ids)):
            raise ValueError(f"model {tokenizer.name_or_path} has no tokenizer saved with it")
        ids = probe["input_ids"]
        self._before, self._after = ids[: own[0]], ids[own[-1] + 1 :]
        self._n_special = len(self._before) + len(self._after)
        self._room = context - self._n_special
        if self._room < 1:
            raise ValueError(
                f"context is {context}, which the tokenizer's special tokens alone fill"
            )
        ends = (tokenizer.eos_token_id, tokenizer.sep_token_id)
        self._end = [end for end in ends if end is not None][:1]
        if pack and not self._end:
            raise ValueError("pack is set, but the tokenizer has no end token to join records with")
        self.n_tokenised = 0

    def windows(self, records: Iterable[Record]) -> Iterator[list[int]]:
        """Reads no record that the windows given so far do not need."""
        streams: Iterable[Iterable[list[int]]] = map(self._tokens, records)
        left = self._max_tokens or sys.maxsize
        for stream in [self._joined(streams)] if self._pack else streams:
            ids = itertools.chain.from_iterable(stream)
            while own := list(
                itertools.islice(ids, min(self._room, max(left - self._n_special, 1)))
            ):
                window = (self._before + own + self._after)[:left]
                yield window
                if not (left := left - len(window)):
                    return

    def _joined(self, streams: Iterable[Iterable[list[int]]]) -> Iterator[list[int]]:
        for index, stream in enumerate(streams):
            if index:
                yield self._end
            yield from stream

    def _tokens(self, record: Record) -> Iterator[list[int]]:
        """The tokens of the whole text, from a block at a time.

        A cut anywhere can change the tokens beside it. So the end of one block is tokenised three
        times: with what precedes it, alone, and with what follows. The tokens switch from one
        block's to the next's in the middle of a stretch where all agree. If there is none, as in
        an endless word, the block grows.
        """
        text, done = next(record, ""), 0
        ids = self._encode(text)
        self.n_tokenised += len(ids)
        for block in record:
            tail = text[-_OVERLAP:]
            alone, onward = self._encode(tail), self._encode(tail + block)
            first = len(alone) - _common_start(ids[done:][::-1], alone[::-1])
            last = _common_start(alone, onward)
            if last - first >= _AGREEMENT:
                switch = (first + last) // 2
                self.n_tokenised += len(onward) - len(alone)
                yield ids[done : len(ids) - len(alone) + switch]
                text, ids, done = tail + block, onward, switch
            else:
                text = "".join([text, block, *itertools.islice(record, len(text) // len(block))])
                grown = self._encode(text)
                self.n_tokenised += len(grown) - len(ids)
                ids = grown
        yield ids[done:]

    def _encode(self, text: str) -> list[int]:
        ids: list[int] = self._tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
        return ids


def _common_start(a: list[int], b: list[int]) -> int:
    differences = (i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y)
    return next(differences, min(len(a), len(b)))
