"""Finds a corpus's shards, and checks that they belong together before any work starts."""

import dataclasses
import math
from collections.abc import Iterable
from pathlib import Path

from vortex_rs._files import StrPath
from vortex_rs.shards._errors import ShardError, reading
from vortex_rs.shards._formats import FORMATS, SUFFIXES, arrow, open_file
from vortex_rs.shards._paths import Paths, as_paths, in_folder
from vortex_rs.shards._shard import ROW_ARRAYS, Shard


def find(inputs: Paths, key: str | None = None, token_ids: StrPath | None = None) -> list[Shard]:
    ids = None if token_ids is None else as_paths("token_ids", token_ids)[0]
    shards: dict[Path, Shard] = {}
    for given in as_paths("inputs", inputs):
        before = len(shards)
        for path in _files(given):
            if ids is not None and path.resolve() == ids.resolve():
                continue
            if path.resolve() in shards:
                raise ShardError(f"{path} is given twice")
            with reading(path):
                file = open_file(path)
            if not file.is_atlas:
                shards[path.resolve()] = Shard.of(file, key)
        if given.is_dir() and len(shards) == before:
            raise ShardError(f"{given} has no activation files ({SUFFIXES}) directly in it")
    if not shards:
        raise ValueError("inputs has no activation files")
    found = list(shards.values()) if ids is None else _with_ids(list(shards.values()), ids)
    for shard in found:
        check_width(shard, found[0].entry.shape[-1], str(found[0].path))
    return found


def check_width(shard: Shard, dims: int, source: str) -> None:
    if shard.entry.shape[-1] != dims:
        width = shard.entry.shape[-1]
        raise ShardError(f"{shard.path} has a width of {width} dims, but {source} has {dims}")


def _files(given: Path) -> list[Path]:
    if not given.is_dir():
        return [given]
    with reading(given / arrow.STATE):
        listed = arrow.dataset_files(given)
    return in_folder(given, FORMATS) if listed is None else listed


def _with_ids(shards: list[Shard], path: Path) -> list[Shard]:
    """The file holds the ids of every shard, one shard after another."""
    with reading(path):
        entries = open_file(path).entries
    integers = [name for name, entry in entries.items() if entry.dtype.kind in "iu" and entry.shape]
    names = [name for name in ROW_ARRAYS["token_ids"] if name in integers][:1] or integers
    if len(names) != 1:
        raise ShardError(f"{path} should have one integer array, or one named token_ids")
    shape, rows = entries[names[0]].shape, sum(shard.n_rows for shard in shards)
    if math.prod(shape) != rows:
        raise ShardError(f"{path} has {math.prod(shape):,} token ids, for {rows:,} rows")
    start, found = 0, []
    for shard in shards:
        if len(shape) > 1 and len(shard.entry.shape) == 3 and shape[-1] != shard.entry.shape[1]:
            length = shard.entry.shape[1]
            raise ShardError(f"{path} has shape {shape}, but {shard.path} has length {length}")
        found.append(dataclasses.replace(shard, outside_ids=(path, names[0], start)))
        start += shard.n_rows
    return found


def refuse_inputs(outputs: Iterable[Path], shards: list[Shard]) -> None:
    """Raises if writing any of the `outputs` would replace a file that is being read."""

    def identity(path: Path) -> tuple[int, int]:
        status = path.stat()
        return status.st_dev, status.st_ino

    inputs = {identity(shard.path) for shard in shards}
    inputs |= {identity(shard.outside_ids[0]) for shard in shards if shard.outside_ids}
    for out in outputs:
        if out.exists() and identity(out) in inputs:
            raise ShardError(f"{out} is an input, and inputs are never overwritten")
