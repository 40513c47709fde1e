"""Samples the rows of a corpus, and writes the report on them."""

import math
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np

from vortex_rs._core.arrays import Array
from vortex_rs._core.files import StrPath
from vortex_rs._report.data import ReportData
from vortex_rs.atlas._distributed import Atlas, Batch, Fitted, public_name
from vortex_rs.shards._interface import (
    Paths,
    Piece,
    Progress,
    Shard,
    as_paths,
    error_context,
    find_corpus,
    for_measuring,
    match_origins,
    no_progress,
)

# About how many values the plots are drawn from, and how many shards are opened for them.
_SAMPLE, _SHARDS = 1 << 28, 32
# Flat rows have no sequences, so they are sampled in groups of this many.
_FLAT_ROWS_PER_GROUP = 64
# Multiples of the golden ratio, modulo 1, are spread evenly and match no period in a corpus.
_GOLDEN = (math.sqrt(5) - 1) / 2


def report(
    atlas: Atlas | StrPath,
    inputs: Paths,
    out: StrPath,
    *,
    key: str | None = None,
    token_ids: StrPath | None = None,
    progress: Progress | None = None,
    row_arrays: Mapping[str, str] | None = None,
    check_origin: bool = True,
) -> None:
    """Writes one self-contained HTML page on what the atlas finds in these files, and removes.

    The page starts with the figures of `atlas.held_out`. If the atlas has none, the figures come
    from a sample of about 1 GB of whole sequences, which the plots always use. Outliers and
    excluded tokens are left out as in the fit.

    Args:
        atlas: An atlas, or the path of a saved one. The other arguments are those of `fit`.
    """
    from vortex_rs._report import page

    fitted, given = Fitted.of(atlas), as_paths("inputs", inputs)
    corpus, data = find_corpus(given, key, token_ids, row_arrays), ReportData(fitted.atlas)
    shards = match_origins(fitted.provenance, corpus.with_rows(), check_origin)
    shards = for_measuring(shards, fitted, counting=False)
    corpus.refuse_inputs([Path(out)])
    page.check_replaceable(out)
    sample, before = shards[:: math.ceil(len(shards) / _SHARDS)], 0
    share = _SAMPLE / sum(math.prod(shard.entry.shape) for shard in sample)
    for shard in (progress or no_progress)(sample, len(sample), "Drawing the report"):
        for piece in _sampled(shard, before, share):
            with error_context(shard.path, piece.first_row):
                data.add(piece.batch())
        before += shard.layout.n_sequences or math.ceil(shard.layout.n_rows / _FLAT_ROWS_PER_GROUP)
    source = ", ".join(path.name for path in given[:3]) + ", …" * (len(given) > 3)
    if {"model", "layer"} <= (recorded := shards[0].metadata).keys():
        source += f": {public_name(recorded['model'])}, layer {recorded['layer']}"
    page.write(data, source, out)


def report_on_arrays(atlas: Atlas, x: Array, token_ids: Array, title: str, out: StrPath) -> None:
    """Writes the same page as `report`, for activations that are in memory."""
    from vortex_rs._report import page

    data = ReportData(atlas)
    data.add(Batch(x, token_ids, None, None, None, None))
    page.write(data, title, out)


def check_report_path(out: StrPath) -> None:
    """Raises if matplotlib is missing, or if `out` is a file other than a report.

    Commands call this first, so that neither fault is found only after a long fit.
    """
    from vortex_rs._report import page

    page.check_replaceable(out)


def _sampled(shard: Shard, before: int, share: float) -> Iterator[Piece]:
    """Yields about `share` of the shard's sequences. `before` counts those of earlier shards.

    The corpus's first sequence is always taken, so the sample is never empty.
    """
    layout = shard.layout
    for piece in shard.pieces(limit=1 << 25):
        rows = piece.row_numbers[:: math.prod(piece.shape[1:])]
        numbers = (
            rows // _FLAT_ROWS_PER_GROUP if layout.n_sequences is None else layout.sequence_of(rows)
        )
        is_taken = (before + numbers) * _GOLDEN % 1 < share
        for start, stop in np.flatnonzero(np.diff(np.r_[False, is_taken, False])).reshape(-1, 2):
            yield piece.part(int(start), int(stop))
