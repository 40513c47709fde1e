"""Tokenises records, and cuts the tokens into windows."""

import itertools
import sys
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from vortex_rs._harvest.chat import chat_tokens
from vortex_rs._harvest.records import Chat, TokenIds
from vortex_rs._harvest.texts import Record, Text
from vortex_rs.shards._interface import ShardError

# How many characters at the end of a block are tokenised again with the next block, and how many
# consecutive tokens among them must agree. See `Chunker._tokens`.
_OVERLAP, _AGREEMENT = 1 << 10, 16


class _Stream(NamedTuple):
    """Tokens to cut into windows, and the special tokens to put before and after each window."""

    before: list[int]
    ids: Iterator[int]
    after: list[int]


class Chunker:
    """Cuts records into windows of at most `context` tokens, special tokens included."""

    def __init__(
        self,
        tokenizer: Any,
        context: int,
        pack: bool,
        max_tokens: int | None,
        vocabulary_size: int = 1 << 31,
    ) -> None:
        self._tokenizer, self._pack, self._max_tokens = tokenizer, pack, max_tokens
        self._context, self._vocabulary_size = context, vocabulary_size
        # Whatever the tokenizer puts around a text goes around each window.
        probe = tokenizer("a", return_special_tokens_mask=True)
        own = [i for i, special in enumerate(probe["special_tokens_mask"]) if not special]
        if not own or len(tokenizer) <= len(set(tokenizer.all_special_ids)):
            raise ValueError(f"model {tokenizer.name_or_path} has no tokenizer saved with it")
        ids = probe["input_ids"]
        self._before, self._after = ids[: own[0]], ids[own[-1] + 1 :]
        if context <= len(self._before) + len(self._after):
            raise ValueError(
                f"context is {context}, which the tokenizer's special tokens alone fill"
            )
        ends = (tokenizer.eos_token_id, tokenizer.sep_token_id)
        self._end = next((end for end in ends if end is not None), None)
        if pack and self._end is None:
            raise ValueError("pack is set, but the tokenizer has no end token to join records with")
        self.n_tokenised = 0

    def windows(self, records: Iterable[Record]) -> Iterator[list[int]]:
        """Yields windows lazily, and reads a record only when a window needs it."""
        streams: Iterator[_Stream] = map(self._stream, records)
        if self._pack and (first := next(streams, None)):
            streams = iter([first._replace(ids=self._joined(itertools.chain([first], streams)))])
        left = self._max_tokens or sys.maxsize
        for before, ids, after in streams:
            n_special = len(before) + len(after)
            while True:
                room = max(min(self._context, left) - n_special, 1)
                # A start token within a record can fall at the start of a window.
                own = list(itertools.islice(itertools.dropwhile(before.__contains__, ids), room))
                if not own:
                    break
                window = (before + own + after)[:left]
                yield window
                if not (left := left - len(window)):
                    return

    def _stream(self, record: Record) -> _Stream:
        """Tokenises a record, and strips the special tokens that each window will get anyway."""
        before, after = self._before, self._after
        chunks: Iterable[list[int]]
        if isinstance(record, Chat | TokenIds):
            if isinstance(record, TokenIds):
                whole = self._given_ids(record)
            else:
                whole = chat_tokens(self._tokenizer, record)
                # A chat model expects the special tokens of its template, and no others.
                before = before if whole[: len(before)] == before else []
                after = after if whole[len(whole) - len(after) :] == after else []
            self.n_tokenised += len(whole)
            chunks = [whole]
        else:
            chunks = self._tokens(record)
        ids = itertools.chain.from_iterable(_without_suffix(chunks, after))
        return _Stream(before, itertools.dropwhile(before.__contains__, ids), after)

    def _joined(self, streams: Iterable[_Stream]) -> Iterator[int]:
        """Puts exactly one end token between records, counting any that they already have there."""
        last = None
        for _, ids, _ in streams:
            if (first := next(ids, None)) is None:
                continue
            if self._end is not None and last is not None and self._end not in (last, first):
                yield self._end
            if not first == last == self._end:
                yield first
            last = first
            for token in ids:
                yield (last := token)

    def _given_ids(self, record: TokenIds) -> list[int]:
        ids, tokenizer = record.ids, self._tokenizer
        for extreme in (min(ids), max(ids)):
            if not 0 <= extreme < self._vocabulary_size:
                raise ShardError(
                    f"{record.place} has the token id {extreme}, but the model's vocabulary is 0 "
                    f"to {self._vocabulary_size - 1}. Make the ids with this model's tokenizer"
                )
        if record.is_masked:
            return ids
        # With no mask, padding is recognised by its token id. The end token often serves as the
        # pad token too, so one token of a run of end tokens is kept.
        for _ in ("start", "end"):
            if ids and ids[0] in (tokenizer.pad_token_id, self._end):
                run = _common_prefix_length(ids, ids[:1] * len(ids))
                ids = ids[run - (ids[0] in (self._end, tokenizer.bos_token_id)) :]
            ids = ids[::-1]
        return ids

    def _tokens(self, record: Text) -> Iterator[list[int]]:
        """Yields the tokens of the whole text, while tokenising only a block at a time.

        Cutting a text can change the tokens beside the cut. So the end of each block is tokenised
        three times: with what precedes it, alone, and with what follows. The output switches from
        one block's tokens to the next block's in the middle of a stretch where all three agree. If
        there is no such stretch, as in a very long word, the block grows.
        """
        text, done = next(record, ""), 0
        ids = self._encode(text)
        self.n_tokenised += len(ids)
        for block in record:
            tail = text[-_OVERLAP:]
            alone, onward = self._encode(tail), self._encode(tail + block)
            first = len(alone) - _common_prefix_length(ids[done:][::-1], alone[::-1])
            last = _common_prefix_length(alone, onward)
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


def _without_suffix(chunks: Iterable[list[int]], suffix: list[int]) -> Iterator[list[int]]:
    held: list[int] = []
    for chunk in chunks:
        held += chunk
        cut = max(len(held) - len(suffix), 0)
        yield held[:cut]
        held = held[cut:]
    if held != suffix:
        yield held


def _common_prefix_length(a: list[int], b: list[int]) -> int:
    differences = (i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y)
    return next(differences, min(len(a), len(b)))
