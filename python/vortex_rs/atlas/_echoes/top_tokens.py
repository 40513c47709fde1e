"""Finds the token on which each latent has most of its squared activation, in bounded memory.

A table of latents by tokens would not fit, so only the pairs that occur are kept. If even those are
too many, each latent keeps only its largest, as in Misra and Gries's count of frequent items. The
largest sum that a latent drops is subtracted from the sums that it keeps, so that a token that
comes late can still overtake them, and is added back at the end. The result is exact for a token
that has been kept from the start. For any other, it is too high by less than the latent's total
divided by the number of tokens kept.
"""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np

from vortex_rs._core.arrays import Array
from vortex_rs.atlas._config import MAX_VOCABULARY
from vortex_rs.atlas._echoes.latents import sum_by_key

# Sums are dropped only when there are over `_PAIRS`. A latent then keeps its share of that number,
# or `_FEWEST` if that is more.
_PAIRS, _FEWEST = 1 << 24, 64
# A merge reads all sums, so new ones wait until there are this many, or this many chunks of them.
_WAITING, _WAITING_CHUNKS = 1 << 22, 256
# Latents are kept in blocks, so that a merge needs little extra memory. The key of a pair is 32
# bits: the latent's number within its block, and then the token id.
_TOKEN_BITS = (MAX_VOCABULARY - 1).bit_length()
_BLOCK_BITS = 32 - _TOKEN_BITS
_BLOCK = 1 << _BLOCK_BITS


@dataclass
class TopTokens:
    # For each block: its keys in ascending order, and their sums.
    blocks: list[tuple[Array, Array]]
    # The same for each chunk not yet merged, with the index at which each block starts.
    waiting: list[tuple[Array, Array, Array]]
    # For each latent: what has been subtracted from its sums.
    subtracted: Array

    @classmethod
    def empty(cls, n_latents: int) -> Self:
        block = (np.zeros(0, np.uint32), np.zeros(0))
        return cls([block] * math.ceil(n_latents / _BLOCK), [], np.zeros(n_latents))

    def add(self, latents: Array, token_ids: Array, squares: Array) -> None:
        keys, sums = sum_by_key(latents << _TOKEN_BITS | token_ids, squares)
        starts = keys.searchsorted(np.arange(len(self.blocks) + 1) << 32)
        self.waiting.append((keys.astype(np.uint32), sums, starts))
        n_waiting = sum(len(keys) for keys, _, _ in self.waiting)
        if n_waiting >= _WAITING or len(self.waiting) >= _WAITING_CHUNKS:
            self._merge()
            if sum(len(keys) for keys, _ in self.blocks) > _PAIRS:
                self._drop_small_sums()

    def result(self) -> tuple[Array, Array]:
        """Each latent's top token and its sum, or −1 and 0. The lowest id wins a tie."""
        self._merge()
        tokens, largest = np.full(len(self.subtracted), -1), self.subtracted.copy()
        for number, (keys, sums) in enumerate(self.blocks):
            top = _largest_of_each_latent(keys, sums)
            latents = number * _BLOCK + (keys[top] >> _TOKEN_BITS).astype(np.int64)
            tokens[latents] = keys[top] % MAX_VOCABULARY
            largest[latents] += sums[top]
        return tokens, largest

    def _merge(self) -> None:
        for number, block in enumerate(self.blocks):
            runs = [block]
            for keys, sums, starts in self.waiting:
                part = slice(starts[number], starts[number + 1])
                runs.append((keys[part], sums[part]))
            keys, sums = map(np.concatenate, zip(*runs, strict=True))
            self.blocks[number] = sum_by_key(keys, sums, has_runs=True)
        self.waiting = []

    def _drop_small_sums(self) -> None:
        n_kept = max(_PAIRS // len(self.subtracted), _FEWEST)
        for number, (keys, sums) in enumerate(self.blocks):
            subtracted = self.subtracted[number * _BLOCK :][:_BLOCK]
            latents = (keys >> _TOKEN_BITS).astype(np.int64)
            limits = _largest_dropped(latents, sums, n_kept, len(subtracted))
            rest = sums - limits[latents]
            is_kept = rest > 0
            # If a latent's sums are all equal, it must still have a top token.
            is_kept[_largest_of_each_latent(keys, sums)] = True
            self.blocks[number] = keys[is_kept], np.maximum(rest[is_kept], 0)
            subtracted += limits


def _largest_of_each_latent(keys: Array, sums: Array) -> Array:
    """The index of the first of each latent's largest sums."""
    latents = keys >> _TOKEN_BITS
    starts = _run_starts(latents)
    largest = np.maximum.reduceat(sums, starts).repeat(np.diff(starts, append=len(keys)))
    found = np.flatnonzero(sums == largest)
    return found[_run_starts(latents[found])]


def _run_starts(values: Array) -> Array:
    return np.flatnonzero(np.diff(values, prepend=-1))


def _largest_dropped(latents: Array, sums: Array, n_kept: int, n_latents: int) -> Array:
    """For each latent of a block: its largest sum after the first `n_kept`, or 0 if it has none.

    Floats that are not negative sort as their bits do. So one sort of integers, with the latent in
    the high bits, orders the sums of all latents, and is many times faster than `np.lexsort`. The
    lowest bits of a sum are lost, so the result is rounded up.
    """
    packed = latents.view(np.uint64) << (64 - _BLOCK_BITS) | sums.view(np.uint64) >> _BLOCK_BITS
    packed.sort()
    counts, limits = np.bincount(latents, minlength=n_latents), np.zeros(n_latents)
    chosen = packed[(counts.cumsum() - n_kept - 1)[counts > n_kept]]
    limits[counts > n_kept] = ((chosen + 1) << _BLOCK_BITS).view(np.float64)
    return limits
