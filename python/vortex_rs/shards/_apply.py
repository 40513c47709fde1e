"""Writes cleaned copies of a corpus's shards, and picks up where an earlier run stopped.

Beside the outputs, a hidden folder holds a stamp for each: the atlas and the input that made it,
and its own size and time. A stamp is written before its output appears, so the two match only if
that very output is there, wherever a run was killed.
"""

import hashlib
import json
import operator
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from vortex_rs._arrays import Array
from vortex_rs._files import StrPath, remove_partials, replacing
from vortex_rs.atlas._atlas import Atlas, fingerprint
from vortex_rs.shards._corpus import check_width, find, refuse_inputs
from vortex_rs.shards._errors import ShardError, blaming
from vortex_rs.shards._formats import arrow
from vortex_rs.shards._formats.base import ArrayFile
from vortex_rs.shards._paths import Paths, as_paths
from vortex_rs.shards._runner import Progress, running
from vortex_rs.shards._shard import Piece, Shard

_STAMPS = ".vortex-rs"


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
) -> Applied:
    """Writes each shard, cleaned, to the folder `out`: under its own name, in its own format, shape
    and dtype, and with its other arrays. Calling it again finishes an interrupted run.

    Args:
        atlas: An atlas, or the path of a saved one. The other arguments are those of `fit`.
    """
    atlas = atlas if isinstance(atlas, Atlas) else Atlas.load(atlas)
    given, folder = as_paths("inputs", inputs), Path(out).absolute()
    shards, maker = find(given, key, token_ids), fingerprint(atlas)
    check_fits(atlas, shards)
    _check_outputs(shards, folder, maker)
    done = {shard.path for shard in shards if _is_done(shard, folder, maker)}
    waiting = [shard for shard in shards if shard.path not in done]
    if waiting:
        with running(scheduler, workers, progress) as runner:
            (folder / _STAMPS).mkdir(parents=True, exist_ok=True)
            remove_partials(folder / _STAMPS)
            runner.reduce("Cleaning", _clean, waiting, operator.add, atlas, folder, maker)
        remove_partials(folder / _STAMPS)
    if len(given) == 1 and given[0].is_dir() and arrow.dataset_files(given[0]) is not None:
        _describe_dataset(given[0], folder, maker)
    return Applied(
        [folder / shard.path.name for shard in waiting],
        [folder / shard.path.name for shard in shards if shard.path in done],
    )


def check_fits(atlas: Atlas, shards: list[Shard]) -> None:
    for shard in shards:
        check_width(shard, atlas.coefficients.shape[1], "the atlas")
        if atlas._model.uses_tokens and not shard.has_ids:
            raise ShardError(
                f"{shard.path} has no token ids, which the atlas needs; see --token-ids"
            )


def row_arguments(atlas: Atlas, piece: Piece) -> dict[str, Any]:
    """Some atlases have no use for a shard's ids."""
    return piece.rows if atlas._model.uses_tokens else piece.rows | {"token_ids": None}


def _check_outputs(shards: list[Shard], folder: Path, maker: str) -> None:
    names: dict[str, Path] = {}
    for shard in shards:
        if (other := names.setdefault(shard.path.name, shard.path)) != shard.path:
            raise ShardError(f"{other} and {shard.path} would have one output; clean them apart")
    refuse_inputs((folder / name for name in names), shards)
    for stamp in (folder / _STAMPS).glob("*.json"):
        output = folder / stamp.stem
        if output.name not in names and output.exists() and _stamp(output).get("atlas") != maker:
            raise ShardError(
                f"{output} was cleaned with another atlas, and is not among these inputs. "
                "Remove it, or choose another folder"
            )


def _version(path: Path) -> list[int]:
    status = path.stat()
    return [status.st_size, status.st_mtime_ns]


def _recipe(shard: Shard, maker: str) -> dict[str, Any]:
    recipe = {
        "atlas": maker,
        "input": [str(shard.path.resolve()), shard.key, *_version(shard.path)],
    }
    if shard.outside_ids is not None:
        path, _, start = shard.outside_ids
        recipe["token_ids"] = [str(path.resolve()), start, *_version(path)]
    return recipe


def _stamp_path(output: Path) -> Path:
    return output.parent / _STAMPS / f"{output.name}.json"


def _stamp(output: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(_stamp_path(output).read_bytes()))
    except (FileNotFoundError, ValueError, TypeError):
        return {}


def _is_done(shard: Shard, folder: Path, maker: str) -> bool:
    output = folder / shard.path.name
    return output.exists() and _stamp(output) == _recipe(shard, maker) | {
        "output": _version(output)
    }


def _clean(shard: Shard, atlas: Atlas, folder: Path, maker: str) -> int:
    output, recipe, source = folder / shard.path.name, _recipe(shard, maker), shard.open()
    with replacing(output, folder / _STAMPS) as file:
        with blaming(shard.path):
            source.rewrite(file, shard.key, _cleaned(shard, source, atlas))
        file.flush()
        with replacing(_stamp_path(output)) as stamp:
            stamp.write(json.dumps(recipe | {"output": _version(Path(file.name))}).encode())
    return 1


def _cleaned(shard: Shard, source: ArrayFile, atlas: Atlas) -> Iterator[Array]:
    dtype = shard.entry.dtype
    for piece in shard.pieces(source, limit=1 << 25):
        assert piece.x is not None
        out = np.empty(piece.x.shape, dtype if dtype.isnative else dtype.newbyteorder("="))
        with blaming(shard.path, piece.first_row):
            atlas.transform(piece.x, **row_arguments(atlas, piece), out=out)
        yield out.astype(dtype, copy=False)


def _describe_dataset(source: Path, folder: Path, maker: str) -> None:
    """`datasets` keys its caches by the fingerprint, so cleaned data needs a new one."""
    state = json.loads((source / arrow.STATE).read_bytes())
    state["_fingerprint"] = hashlib.sha256(f"{state} {maker}".encode()).hexdigest()[:16]
    with replacing(folder / arrow.INFO) as file:
        file.write((source / arrow.INFO).read_bytes())
    with replacing(folder / arrow.STATE) as file:
        file.write(json.dumps(state, indent=2).encode())
