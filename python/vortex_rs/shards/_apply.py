"""Writes cleaned copies of a corpus's shards, and resumes where an earlier run stopped."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from vortex_rs._core.arrays import Array
from vortex_rs._core.files import StrPath, atomic_write, locked, remove_partials
from vortex_rs.atlas._distributed import Atlas, Fitted
from vortex_rs.shards._corpus import find_corpus
from vortex_rs.shards._errors import CHANGED, ShardError, error_context
from vortex_rs.shards._formats import arrow, open_file
from vortex_rs.shards._formats.base import ArrayFile
from vortex_rs.shards._manifest import MANIFEST_FOLDER, is_done, recipe_of, write_record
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

    A copy keeps its input's name, format, shape, dtype and other arrays. The same call finishes an
    interrupted run. The only file that it replaces is its own earlier output from the same input.

    Args:
        atlas: An atlas, or the path of a saved one. The other arguments are those of `fit`.
    """
    fitted, given, folder = Fitted.of(atlas), as_paths("inputs", inputs), Path(out).absolute()
    corpus, fingerprint = find_corpus(given, key, token_ids, row_arrays), fitted.fingerprint
    shards = match_origins(fitted.provenance, corpus.shards, check_origin)
    shards = for_cleaning(shards, fitted) + corpus.empty
    outputs = {shard.path: folder / shard.path.name for shard in shards}
    corpus.refuse_inputs(outputs.values())
    dataset_metadata = _dataset_metadata(given, fingerprint)

    def is_pending(shard: Shard) -> bool:
        return not is_done(outputs[shard.path], recipe_of(shard, fingerprint))

    with locked(folder, "apply"):
        check_outputs(folder, list(outputs), fingerprint)
        check_dataset_metadata(folder, dataset_metadata)
        pending = list(filter(is_pending, shards))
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
    output, recipe = folder / shard.path.name, recipe_of(shard, fingerprint)
    with atomic_write(output, folder / MANIFEST_FOLDER) as file:
        with error_context(shard.path):
            if shard.layout.n_rows:
                source = shard.open()
                source.rewrite(file, shard.key, _cleaned(shard, source, fitted), fingerprint)
            else:
                open_file(shard.path).copy(file, fingerprint)
        file.flush()
        if recipe_of(shard, fingerprint) != recipe:
            raise ShardError(f"{shard.path} cannot be read: {CHANGED}")
        write_record(output, shard, recipe, Path(file.name))


def _cleaned(shard: Shard, source: ArrayFile, fitted: Fitted) -> Iterator[Array]:
    dtype = shard.entry.dtype
    for piece in shard.pieces(source, limit=1 << 25):
        assert piece.x is not None
        out = np.empty(piece.x.shape, dtype if dtype.isnative else dtype.newbyteorder("="))
        with error_context(shard.path, piece.first_row):
            fitted.atlas.transform(piece.x, **piece.rows, out=out)
        yield shard.layout.as_stored(out.astype(dtype, copy=False))


def _dataset_metadata(given: list[Path], fingerprint: str) -> dict[str, bytes]:
    """The JSON files that make the output a Hugging Face dataset, if the input is one."""
    if len(given) > 1 or not given[0].is_dir() or arrow.dataset_files(given[0]) is None:
        return {}
    state = json.loads((given[0] / arrow.STATE).read_bytes())
    # `datasets` keys its caches by the fingerprint, so cleaned data needs a new one.
    state["_fingerprint"] = hashlib.sha256(f"{state} {fingerprint}".encode()).hexdigest()[:16]
    return {
        arrow.INFO: (given[0] / arrow.INFO).read_bytes(),
        arrow.STATE: json.dumps(state, indent=2).encode(),
    }
