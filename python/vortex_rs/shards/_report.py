"""The report on a corpus."""

import math
from dataclasses import replace
from pathlib import Path

from vortex_rs._files import StrPath
from vortex_rs.atlas._atlas import Atlas
from vortex_rs.atlas._survey import Survey
from vortex_rs.shards._apply import check_fits, row_arguments
from vortex_rs.shards._corpus import find, refuse_inputs
from vortex_rs.shards._errors import blaming
from vortex_rs.shards._outliers import without_outliers
from vortex_rs.shards._paths import Paths, as_paths
from vortex_rs.shards._runner import Progress, silent

# About how many values the plots are drawn from, and how many shards are opened for them.
_SAMPLE, _SHARDS = 1 << 28, 32


def report(
    atlas: Atlas | StrPath,
    inputs: Paths,
    out: StrPath,
    *,
    key: str | None = None,
    token_ids: StrPath | None = None,
    progress: Progress | None = None,
) -> None:
    """Writes one self-contained HTML page on what the atlas finds in these files, and removes.

    It leads with `atlas.held_out`. Without that, those figures come from an evenly spaced sample of
    about 1 GB, as the plots of rows always do. Rows above the fit's outlier threshold are left out.

    Args:
        atlas: An atlas, or the path of a saved one. The other arguments are those of `fit`.
    """
    from vortex_rs.shards import _page

    atlas = atlas if isinstance(atlas, Atlas) else Atlas.load(atlas)
    given = as_paths("inputs", inputs)
    shards, survey = find(given, key, token_ids), Survey(atlas)
    check_fits(atlas, shards)
    refuse_inputs([Path(out)], shards)
    sample = shards[:: math.ceil(len(shards) / _SHARDS)]
    threshold = atlas._source.outlier_threshold
    for shard in (progress or silent)(sample, len(sample), "Drawing the report"):
        every = max(1, math.ceil(math.prod(shard.entry.shape) * len(sample) / _SAMPLE))
        for index, piece in enumerate(shard.pieces(limit=1 << 25)):
            if index % every == 0:
                with blaming(shard.path, piece.first_row):
                    batch = replace(piece, rows=row_arguments(atlas, piece)).batch()
                    survey.add(without_outliers(batch, atlas.config, threshold))
    source = ", ".join(path.name for path in given[:3]) + ", …" * (len(given) > 3)
    if {"model", "layer"} <= (recorded := shards[0].metadata).keys():
        source += f": {recorded['model']}, layer {recorded['layer']}"
    _page.write(survey, source, out)
