"""Keeps a share of a corpus's sequences out of a fit.

Sequences are numbered through all shards, and evenly spaced ones are held out. So the choice is the
same in every run, and does not depend on how the corpus was cut into shards.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from vortex_rs._core import checks
from vortex_rs._core.arrays import Array
from vortex_rs.atlas._distributed import MAX_POSITION, Selection
from vortex_rs.shards._errors import ShardError, error_context
from vortex_rs.shards._shard import Holdout, Piece, Shard

# In shuffled rows, a run of rising positions is two rows long on average. A mean length below this
# is therefore taken as a sign of shuffling.
_SHORTEST_MEAN_LENGTH = 3


def with_holdout(shards: list[Shard], share: float) -> list[Shard]:
    """Tells each shard the share to hold out, and how many sequences come before it."""
    if (share := checks.finite("holdout", share, 0.0, above=True)) >= 1:
        raise ValueError(f"holdout is {share}; expected a share below 1, such as 0.1")
    cursor, found = Holdout(share, 0, MAX_POSITION), []
    for shard in shards:
        found.append(replace(shard, holdout=cursor))
        if (count := shard.layout.n_sequences) is not None:
            cursor = Holdout(share, cursor.sequences + count, MAX_POSITION)
        else:
            cursor = _after_flat_rows(shard, cursor)
    if not 0 < (held := math.floor(cursor.sequences * share + 0.5)) < cursor.sequences:
        raise ValueError(
            f"holdout is {share}, which of {cursor.sequences:,} sequences would keep out {held:,}; "
            "the fit and the holdout each need at least one"
        )
    return found


def pieces_with_holdout(shard: Shard, **options: Any) -> Iterator[tuple[Piece, Array | None]]:
    """Yields each piece with a mask of its held-out rows, or None if there is no holdout."""
    cursor = shard.holdout
    for piece in shard.pieces(**options):
        if cursor is None:
            yield piece, None
            continue
        if shard.layout.n_sequences is not None:
            numbers = cursor.sequences + shard.layout.sequence_of(piece.row_numbers)
        else:
            numbers, _, cursor = _number_flat_rows(shard, piece, cursor)
        before, after = (np.floor((numbers + i) * cursor.share + 0.5) for i in (0, 1))
        yield piece, (after > before).reshape(piece.shape)


def _after_flat_rows(shard: Shard, start: Holdout) -> Holdout:
    """Counts the sequences in a shard of flat rows, and returns the cursor after the shard."""
    if not shard.has("positions"):
        raise ShardError(
            f"{shard.path} has flat rows and no positions, so holdout cannot find its sequences"
        )
    cursor, rows = start, 0
    for piece in shard.pieces(with_x=False):
        _, real, cursor = _number_flat_rows(shard, piece, cursor)
        rows += real
    if rows < _SHORTEST_MEAN_LENGTH * (cursor.sequences - start.sequences - 1):
        raise ShardError(
            f"{shard.path} has positions that seem shuffled, and holdout needs whole sequences"
        )
    return cursor


def _number_flat_rows(shard: Shard, piece: Piece, cursor: Holdout) -> tuple[Array, int, Holdout]:
    """Numbers the sequences in flat rows. One starts wherever the position does not rise.

    Returns each row's sequence number, the count of real rows, and the cursor after the piece.
    """
    real = Selection(piece.shape, piece.rows.get("mask"))
    with error_context(shard.path, piece.first_row):
        positions = np.r_[cursor.last_position, real.take(real.positions(piece.rows["positions"]))]
    starts = np.zeros(piece.shape, np.int64)
    starts[real.indices] = np.diff(positions) <= 0
    after = Holdout(cursor.share, cursor.sequences + int(starts.sum()), int(positions[-1]))
    return cursor.sequences - 1 + starts.cumsum(), len(real), after
