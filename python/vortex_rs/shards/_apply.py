"""Writes cleaned copies of a corpus's shards, and resumes where an earlier run stopped."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from vortex_rs._core.arrays import Array
from vortex_rs._core.files import StrPath, atomic_write, locked, remove_partials
from vortex_rs.atlas._distributed import Atlas, Fitted
from vortex_rs.shards._corpus import find_corpus
from vortex_rs.shards._errors import CHANGED, ShardError, error_context
from vortex_rs.shards._formats import arrow, open_file
from vortex_rs.shards._formats.base import ArrayFile, Marks
from vortex_rs.shards._manifest import (
    MANIFEST_FOLDER,
    is_done,
    lacks_exclude,
    recipe_of,
    write_record,
)
from vortex_rs.shards._matching import for_cleaning
from vortex_rs.shards._origins import match_origins
from vortex_rs.shards._outputs import check_dataset_metadata, check_outputs
from vortex_rs.shards._paths import Paths, as_paths
from vortex_rs.shards._runner import Progress, open_runner
from vortex_rs.shards._shard import Shard
from vortex_rs.shards._unfinished import marked_unfinished


@dataclass(frozen=True)
class Applied:
    """The result of `apply`.

    Attributes:
        written: The cleaned files that this call wrote.
        skipped: The cleaned files that an earlier call had made from the same atlas and input.
    """

    written: list[Path]
    skipped: list[Path]


def apply(
    atlas: Atlas | StrPath,
    inputs: Paths,
    out: StrPath,
    *,
    key: str | None = None,
    token_ids: StrPath | None = None,
    scheduler: str | None = None,
    workers: int | None = None,
    progress: Progress | None = None,
    row_arrays: Mapping[str, str] | None = None,
    check_origin: bool = True,
) -> Applied:
    """Writes a cleaned copy of each shard to the folder `out`.

    A copy keeps its input's name, format, shape, dtype and other arrays. If its arrays have
    names, it gains `exclude`, which is True on the rows where `Atlas.keep_mask` is False. The same
    call finishes an interrupted run. It replaces only its own earlier output from the same input.

    Args:
        atlas: An atlas, or the path of a saved one. The other arguments are those of `fit`.
    """
    fitted, given, folder = Fitted.of(atlas), as_paths("inputs", inputs), Path(out).absolute()
    corpus, fingerprint = find_corpus(given, key, token_ids, row_arrays), fitted.fingerprint
    shards = match_origins(fitted.provenance, corpus.shards, check_origin)
    shards, dataset = for_cleaning(shards, fitted), _dataset_folder(given)
    shards += [_like(empty, shards[0]) if dataset and shards else empty for empty in corpus.empty]
    outputs = {shard.path: folder / shard.path.name for shard in shards}
    corpus.refuse_inputs(outputs.values())

    def is_pending(shard: Shard) -> bool:
        recipe = recipe_of(shard, fingerprint, fitted.atlas.outlier_threshold)
        return not is_done(outputs[shard.path], recipe)

    def is_unmarked(shard: Shard) -> bool:
        return shard.exclude_name is not None and lacks_exclude(outputs[shard.path])

    with locked(folder, "apply"):
        check_outputs(folder, list(outputs), fingerprint)
        # A finished folder is left alone. In any other, all files end up with the same arrays.
        unfinished = {shard.path for shard in shards if is_pending(shard)}
        pending = [s for s in shards if s.path in unfinished or (unfinished and is_unmarked(s))]
        marked = shards[0] if pending or not is_unmarked(shards[0]) else None
        dataset_metadata = _dataset_metadata(dataset, fingerprint, marked) if dataset else {}
        check_dataset_metadata(folder, dataset_metadata)
        names = [output.name for output in outputs.values()]
        with (
            open_runner(scheduler, workers, progress) if pending else nullcontext() as runner,
            marked_unfinished(folder, given, names, lambda: not all(map(is_pending, pending))),
        ):
            remove_partials(folder / MANIFEST_FOLDER)
            if runner is not None:
                list(runner.map("Cleaning", _clean, pending, fitted, folder, fingerprint))
            for name, content in dataset_metadata.items():
                with atomic_write(folder / name, folder / MANIFEST_FOLDER) as file:
                    file.write(content)
        # A worker that died may have left a partly written file.
        remove_partials(folder / MANIFEST_FOLDER)
    written = [outputs.pop(shard.path) for shard in pending]
    return Applied(written, list(outputs.values()))


def _clean(shard: Shard, fitted: Fitted, folder: Path, fingerprint: str) -> None:
    output, threshold = folder / shard.path.name, fitted.atlas.outlier_threshold
    recipe = recipe_of(shard, fingerprint, threshold)
    marks = Marks(fingerprint, shard.exclude_name, np.ones(shard.layout.rows, bool))
    with atomic_write(output, folder / MANIFEST_FOLDER) as file:
        with error_context(shard.path):
            if shard.layout.n_rows:
                source = shard.open()
                source.rewrite(file, shard.key, _cleaned(shard, source, fitted, marks), marks)
            else:
                open_file(shard.path).copy(file, marks)
        file.flush()
        if recipe_of(shard, fingerprint, threshold) != recipe:
            raise ShardError(f"{shard.path} cannot be read: {CHANGED}")
        write_record(output, shard, recipe, Path(file.name))


def _cleaned(shard: Shard, source: ArrayFile, fitted: Fitted, marks: Marks) -> Iterator[Array]:
    """Yields the cleaned pieces, and fills in their rows of `marks.exclude`."""
    dtype = shard.entry.dtype
    for piece in shard.pieces(source, limit=1 << 25):
        assert piece.x is not None
        out = np.empty(piece.x.shape, dtype if dtype.isnative else dtype.newbyteorder("="))
        with error_context(shard.path, piece.first_row):
            rows = {name: values for name, values in piece.rows.items() if name != "exclude"}
            fitted.atlas.transform(piece.x, **rows, out=out)
            if marks.exclude_name is not None:
                kept = fitted.kept_rows(piece.batch())
                marks.exclude.reshape(-1)[piece.first_row :][kept.indices] = False
        yield shard.layout.as_stored(out.astype(dtype, copy=False))


def _dataset_folder(given: list[Path]) -> Path | None:
    """The input, if it is one Hugging Face dataset."""
    is_one = len(given) == 1 and given[0].is_dir()
    return given[0] if is_one and arrow.dataset_files(given[0]) is not None else None


def _has_sequences(shard: Shard) -> bool:
    """Whether each row of a dataset's table is a sequence, and not one token."""
    return len(shard.layout.rows) > 1 or shard.key in shard.open().starts


def _like(empty: Shard, other: Shard) -> Shard:
    """A dataset's empty file, set to gain the same column as its other files."""
    layout = replace(empty.layout, rows=(0, 0) if _has_sequences(other) else (0,))
    return replace(empty, layout=layout, exclude_name=other.exclude_name)


def _dataset_metadata(dataset: Path, fingerprint: str, marked: Shard | None) -> dict[str, bytes]:
    """The JSON files that make the output a dataset. `marked` shows how its rows are marked."""
    info, state = ((dataset / name).read_bytes() for name in (arrow.INFO, arrow.STATE))
    if marked is not None and marked.exclude_name is not None:
        info = arrow.with_flags_feature(info, marked.exclude_name, _has_sequences(marked))
    fields = json.loads(state)
    # `datasets` keys its caches by the fingerprint, so cleaned data needs a new one.
    fields["_fingerprint"] = hashlib.sha256(f"{fields} {fingerprint}".encode()).hexdigest()[:16]
    return {arrow.INFO: info, arrow.STATE: json.dumps(fields, indent=2).encode()}
