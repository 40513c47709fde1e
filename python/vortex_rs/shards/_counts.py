"""Counts a corpus's tokens, without reading the activations."""

import numpy as np

from vortex_rs._core.arrays import Array
from vortex_rs.atlas._distributed import Starts, count_tokens
from vortex_rs.shards._errors import error_context
from vortex_rs.shards._holdout import pieces_with_holdout
from vortex_rs.shards._runner import Runner
from vortex_rs.shards._shard import Shard

# The token ids that occur, in ascending order, and their counts. A shard may use only a few tokens
# of a large vocabulary, so workers send counts in this form.
_Sparse = tuple[Array, Array]


def count_corpus(runner: Runner, shards: list[Shard]) -> Array | None:
    """The count of each token id, without excluded or held-out rows. None if no row remains."""
    return count_and_sample(runner, shards, with_starts=False)[0]


def count_and_sample(
    runner: Runner, shards: list[Shard], *, with_starts: bool
) -> tuple[Array | None, Starts]:
    """What `count_corpus` gives and, from the same pass, a sample of the sequences' starts."""
    total, starts = np.zeros(0, np.int64), Starts()
    for counts, more in runner.map("Counting tokens", _count, shards, with_starts):
        total, starts = _add(total, counts), starts.merged(more)
    return total if total.any() else None, starts


def _count(shard: Shard, with_starts: bool) -> tuple[_Sparse, Starts]:
    total, starts = np.zeros(0, np.int64), Starts()
    for piece, held in pieces_with_holdout(shard, with_x=False):
        used = piece.selection(held)
        with error_context(shard.path_of("token_ids"), piece.first_row):
            counts = count_tokens(used.naturals("token_ids", piece.rows["token_ids"]), used)
        total = _add(total, _sparse(counts)) if len(total) else counts
        if with_starts:
            with error_context(shard.path, piece.first_row):
                starts = starts.merged(piece.starts(shard.rows_before, held))
    return _sparse(total), starts


def _sparse(counts: Array) -> _Sparse:
    tokens = np.flatnonzero(counts)
    return tokens, counts[tokens]


def _add(total: Array, more: _Sparse) -> Array:
    """Adds sparse counts to `total`, in place unless `total` has to grow."""
    tokens, counts = more
    if (lacking := tokens.max(initial=-1) + 1 - len(total)) > 0:
        total = np.pad(total, (0, lacking))
    total[tokens] += counts
    return total
