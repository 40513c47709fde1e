"""Counts a corpus's tokens, without reading the activations."""

import numpy as np

from vortex_rs._core.arrays import Array
from vortex_rs.atlas._distributed import count_tokens
from vortex_rs.shards._errors import error_context
from vortex_rs.shards._holdout import pieces_with_holdout
from vortex_rs.shards._runner import Runner
from vortex_rs.shards._shard import Shard

# The token ids that occur, in ascending order, and their counts. A shard may use only a few tokens
# of a large vocabulary, so workers send counts in this form.
_Sparse = tuple[Array, Array]


def count_corpus(runner: Runner, shards: list[Shard]) -> Array | None:
    """The count of each token id, without excluded or held-out rows. None if no row remains."""
    total = np.zeros(0, np.int64)
    for found in runner.map("Counting tokens", _count, shards):
        total = _add(total, found)
    return total if total.any() else None


def _count(shard: Shard) -> _Sparse:
    total = np.zeros(0, np.int64)
    for piece, held in pieces_with_holdout(shard, with_x=False):
        used = piece.selection(held)
        with error_context(shard.path_of("token_ids"), piece.first_row):
            counts = count_tokens(used.naturals("token_ids", piece.rows["token_ids"]), used)
        total = _add(total, _sparse(counts)) if len(total) else counts
    return _sparse(total)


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
