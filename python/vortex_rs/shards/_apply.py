"""Writes cleaned copies of a corpus's shards, and picks up where an earlier run stopped."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from vortex_rs._arrays import Array
from vortex_rs._files import StrPath, locked, remove_partials, replacing
from vortex_rs.atlas._bulk import Atlas, Fitted
from vortex_rs.shards._corpus import Corpus, find
from vortex_rs.shards._errors import ShardError, blaming
from vortex_rs.shards._formats import arrow, open_file
from vortex_rs.shards._formats.base import ArrayFile
from vortex_rs.shards._matching import for_cleaning
from vortex_rs.shards._origins import refuse_other_origins
from vortex_rs.shards._paths import Paths, as_paths
from vortex_rs.shards._runner import Progress, running
from vortex_rs.shards._shard import Shard
from vortex_rs.shards._stamps import STAMPS, is_done, makers, recipe_of, write_stamp


@dataclass(frozen=True)
class Applied:
    """The result of `apply`.

    Attributes:
        written: The cleaned files that this call wrote.
        skipped: Those that an earlier call had made from the same atlas and input.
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
    """Writes each shard, cleaned, to the folder `out`: under its own name, in its own format, shape
    and dtype, and with its other arrays. Calling it again finishes an interrupted run.

    Args:
        atlas: An atlas, or the path of a saved one. The other arguments are those of `fit`.
    """
    fitted, given, folder = Fitted.of(atlas), as_paths("inputs", inputs), Path(out).absolute()
    corpus, maker = find(given, key, token_ids, row_arrays), fitted.fingerprint
    if check_origin:
        refuse_other_origins(fitted.source, corpus.shards)
    shards = for_cleaning(corpus.shards, fitted) + corpus.empty
    _check_outputs(corpus, folder)
    outputs = {shard.path: folder / shard.path.name for shard in shards}
    with locked(folder, "apply"):
        _check_others(folder, maker, set(outputs.values()))
        waiting = [s for s in shards if not is_done(outputs[s.path], recipe_of(s, maker))]
        if waiting:
            with running(scheduler, workers, progress) as runner:
                (folder / STAMPS).mkdir(exist_ok=True)
                remove_partials(folder / STAMPS)
                list(runner.map("Cleaning", _clean, waiting, fitted, folder, maker))
            remove_partials(folder / STAMPS)
        if len(given) == 1 and given[0].is_dir() and arrow.dataset_files(given[0]) is not None:
            _describe_dataset(given[0], folder, maker)
    written = [outputs.pop(shard.path) for shard in waiting]
    return Applied(written, list(outputs.values()))


def _check_outputs(corpus: Corpus, folder: Path) -> None:
    names: dict[str, Path] = {}
    for shard in corpus.shards + corpus.empty:
        if (other := names.setdefault(shard.path.name, shard.path)) != shard.path:
            raise ShardError(f"{other} and {shard.path} would have one output; clean them apart")
    corpus.refuse_inputs(folder / name for name in names)


def _check_others(folder: Path, maker: str, outputs: set[Path]) -> None:
    for output, own in makers(folder).items():
        if output not in outputs and own != maker:
            raise ShardError(
                f"{output} was cleaned with another atlas, and is not among these inputs. "
                "Remove it, or choose another folder"
            )


def _clean(shard: Shard, fitted: Fitted, folder: Path, maker: str) -> None:
    output, recipe = folder / shard.path.name, recipe_of(shard, maker)
    with replacing(output, folder / STAMPS) as file:
        with blaming(shard.path):
            if shard.layout.n_rows:
                source = shard.open()
                source.rewrite(file, shard.key, _cleaned(shard, source, fitted), maker)
            else:
                open_file(shard.path).copy(file, maker)
        file.flush()
        write_stamp(output, recipe, Path(file.name))


def _cleaned(shard: Shard, source: ArrayFile, fitted: Fitted) -> Iterator[Array]:
    dtype = shard.entry.dtype
    for piece in shard.pieces(source, limit=1 << 25):
        assert piece.x is not None
        out = np.empty(piece.x.shape, dtype if dtype.isnative else dtype.newbyteorder("="))
        with blaming(shard.path, piece.first_row):
            fitted.atlas.transform(piece.x, **piece.rows, out=out)
        yield shard.layout.as_stored(out.astype(dtype, copy=False))


def _describe_dataset(source: Path, folder: Path, maker: str) -> None:
    """`datasets` keys its caches by the fingerprint, so cleaned data needs a new one."""
    state = json.loads((source / arrow.STATE).read_bytes())
    state["_fingerprint"] = hashlib.sha256(f"{state} {maker}".encode()).hexdigest()[:16]
    with replacing(folder / arrow.INFO) as file:
        file.write((source / arrow.INFO).read_bytes())
    with replacing(folder / arrow.STATE) as file:
        file.write(json.dumps(state, indent=2).encode())
