"""Finds the prefixes that many sequences share, such as a chat template's system prompt.

In a causal model, the rows of a shared prefix are the same in every sequence that has it. Each
sits at one position, so to a regression they look like a large and jagged effect of position.

A token that is merely common at some position is not enough, since its rows still depend on what
came before. So this compares whole starts of sequences, in a sample of bounded size.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from vortex_rs._core.arrays import Array
from vortex_rs.atlas._blocks.prefixes import MAX_PAIRS, Shared, pair_codes
from vortex_rs.atlas._config import MAX_VOCABULARY
from vortex_rs.atlas._rows import Batch, Selection, counted_positions
from vortex_rs.atlas._tokens import Vocabulary

_SAMPLE = 256
# A prefix is shared by at least this many sequences, and by this share of them.
_FEWEST, _LEAST_SHARE = 4, 1 / 32
# It has at least this many rows for each sequence of the sample, and this many that are repeats.
_ROWS_PER_SEQUENCE, _REPEATS = 0.75, 24
# It is this many times commoner than the frequencies of its tokens would make it by chance. The
# log of any further factor, times the number of sequences, is at least this much evidence.
_OVER_CHANCE, _EVIDENCE = 4, 8
# If prefixes leave under this share of the sample's rows, the corpus is a few texts over and over.
# It then has no prefixes, since nothing would be left to fit.
_LEAST_LEFT = 0.02
# This many positions after each prefix get an offset, up to this many in all.
_FOLLOWING, _MAX_FOLLOWING = 8, 64
# Stands for the token of a row that is excluded, or whose position is out of order.
_UNKNOWN = -1


@dataclass(frozen=True)
class Starts:
    """A sample of sequences, each as the ids of its first tokens."""

    # A sample keeps the sequences of lowest rank. A rank is a hash of the number of the sequence's
    # first row, so the sample does not depend on how a corpus is cut into pieces.
    ranks: tuple[int, ...] = ()
    tokens: tuple[Array, ...] = ()

    @classmethod
    def of(
        cls,
        token_ids: Array,
        positions: Array | None,
        real: Selection,
        used: Selection,
        first_row: int = 0,
    ) -> Self:
        """Samples the sequences that start in these rows. The arguments are as on `Batch`."""
        if positions is None and (positions := counted_positions(real)) is None:
            return cls()
        if not len(firsts := np.flatnonzero(real.take(positions) == 0)):
            return cls()
        lengths = np.minimum(np.diff(firsts, append=len(real)), MAX_PAIRS)
        if used.flags is not None:
            is_used = np.logical_or.reduceat(real.take(used.flags), firsts)
            firsts, lengths = firsts[is_used], lengths[is_used]
        ranks = _hashed(real.indices[firsts] + np.uintp(first_row))
        chosen = np.argsort(ranks)[:_SAMPLE]
        firsts, lengths = firsts[chosen], lengths[chosen]

        # One sequence at a time, the temporaries stay in the cache.
        steps, tokens = np.arange(lengths.max(initial=0)), []
        for first, length in zip(firsts.tolist(), lengths.tolist(), strict=True):
            own = slice(first, first + length)
            rows = own if real.flags is None else real.indices[own].view(np.intp)
            ids = token_ids[rows]
            is_known = (positions[rows] == steps[:length]) & (ids < MAX_VOCABULARY)
            if used.flags is not None:
                is_known &= used.flags[rows]
            tokens.append(np.where(is_known, ids, _UNKNOWN).astype(np.int32))
        return cls(tuple(ranks[chosen].tolist()), tuple(tokens))

    @classmethod
    def of_batch(cls, batch: Batch) -> Self:
        if batch.token_ids is None:
            return cls()
        return cls.of(batch.token_ids, batch.positions, batch.real, batch.used)

    def merged(self, other: Self) -> Self:
        """The sample of the sequences of both."""
        ranks, tokens = self.ranks + other.ranks, self.tokens + other.tokens
        kept = sorted(range(len(ranks)), key=ranks.__getitem__)[:_SAMPLE]
        return type(self)(tuple(ranks[i] for i in kept), tuple(tokens[i] for i in kept))

    def followed_by(self, later: Self) -> Self:
        """The latest sequences of a stream."""
        ranks, tokens = self.ranks + later.ranks, self.tokens + later.tokens
        return type(self)(ranks[-_SAMPLE:], tokens[-_SAMPLE:])

    def shared(self, vocabulary: Vocabulary, known: Shared) -> Shared:
        """The prefixes that these sequences share, together with those already `known`."""
        runs = sorted(_shared_runs(self.tokens, vocabulary), key=lambda run: -run.sequences)
        if not runs:
            return known
        rows = np.count_nonzero(np.concatenate([own[1:] for own in self.tokens]) != _UNKNOWN)
        if sum(run.sequences * len(run.pairs) for run in runs) > (1 - _LEAST_LEFT) * rows:
            return known
        # How many sequences leave a prefix at each position, and do not go on in a longer one.
        leaving: Counter[int] = Counter()
        for run in runs:
            leaving.update({run.end: run.sequences, run.start: -run.sequences})
        ends = [end for end, count in leaving.most_common() if count >= _fewest(self.tokens)]
        following = [end + np.arange(_FOLLOWING) for end in ends]
        return Shared(
            _extended(known.pairs, [run.pairs for run in runs], MAX_PAIRS),
            _extended(known.following, following, _MAX_FOLLOWING),
        )


def _extended(known: Array, more: list[Array], limit: int) -> Array:
    """The distinct values of `known`, and the first of `more` that fit under `limit`, sorted."""
    values = np.concatenate([known, *more])
    first_mentions = np.sort(np.unique(values, return_index=True)[1])
    return np.sort(values[first_mentions[: max(limit, len(known))]])


class _Run(NamedTuple):
    """Consecutive rows of a prefix, and how many sequences share them and all before them."""

    pairs: Array
    sequences: int
    # The position of the first row, and the one after the last.
    start: int
    end: int


def _fewest(starts: tuple[Array, ...]) -> float:
    return max(_FEWEST, _LEAST_SHARE * len(starts))


def _shared_runs(starts: tuple[Array, ...], vocabulary: Vocabulary) -> Iterator[_Run]:
    """Walks the trie of the sequences, into the branches that enough of them take."""
    fewest = _fewest(starts)
    # Some sequences, how many tokens they share, where the last run that was accepted for them
    # ends, and how many sequences had that run. Position 0 is left to the sinks.
    pending = [(list(starts), 0, 1, len(starts))]
    while pending:
        group, depth, start, before = pending.pop()
        branches = defaultdict(list)
        for tokens in group:
            if len(tokens) > depth:
                branches[tokens.item(depth)].append(tokens)
        for branch in (each for each in branches.values() if len(each) >= fewest):
            end, count = _common_length(branch, depth + 1), len(branch)
            places = start + np.flatnonzero(branch[0][start:end] != _UNKNOWN)
            ids = branch[0][places].astype(np.int64)
            log_expected = math.log(before) + vocabulary.look_up(ids).sum()
            if (
                count * len(ids) >= _ROWS_PER_SEQUENCE * len(starts)
                and (count - 1) * len(ids) >= _REPEATS
                and count * (math.log(count / _OVER_CHANCE) - log_expected) >= _EVIDENCE
            ):
                yield _Run(pair_codes(places, ids), count, start, end)
                pending.append((branch, end, end, count))
            else:
                pending.append((branch, end, start, before))


def _common_length(branch: list[Array], shared: int) -> int:
    """How many first tokens these sequences share, given that they share `shared` of them."""
    first, end = branch[0], min(map(len, branch))
    for other in branch[1:]:
        if end == shared:
            break
        if len(differences := np.flatnonzero(other[shared:end] != first[shared:end])):
            end = shared + int(differences[0])
    return end


def _hashed(numbers: Array) -> Array:
    found = numbers.astype(np.uint64) + np.uint64(1)
    for _ in range(2):
        found *= np.uint64(0x9E3779B97F4A7C15)
        found ^= found >> np.uint64(32)
    return found
