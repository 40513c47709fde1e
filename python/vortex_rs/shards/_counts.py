"""Counts a corpus's tokens, reading the ids alone."""

import numpy as np

from vortex_rs._arrays import Array
from vortex_rs.atlas._rows import Selection
from vortex_rs.atlas._tokens import count_tokens
from vortex_rs.shards._errors import blaming
from vortex_rs.shards._holdout import marked_pieces
from vortex_rs.shards._runner import Runner
from vortex_rs.shards._shard import Shard


def count_corpus(runner: Runner, shards: list[Shard]) -> Array | None:
    """Leaves out held-out sequences. None if no row remains."""
    counts = runner.reduce("Counting tokens", _count, shards, _add_counts)
    return counts if counts.any() else None


def _count(shard: Shard) -> Array:
    total = np.zeros(0, np.int64)
    for piece, held in marked_pieces(shard, with_x=False):
        ids, mask = piece.rows["token_ids"], piece.rows.get("mask")
        real = Selection(ids.shape, None if mask is None else mask.reshape(-1))
        used = real if held is None else real.where(~held.reshape(-1))
        with blaming(shard.outside_ids[0] if shard.outside_ids else shard.path, piece.first_row):
            total = _add_counts(total, count_tokens(real.naturals("token_ids", ids), used))
    return total


def _add_counts(a: Array, b: Array) -> Array:
    total = np.zeros(max(len(a), len(b)), np.int64)
    total[: len(a)] += a
    total[: len(b)] += b
    return total
