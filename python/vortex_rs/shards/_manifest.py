"""The record that `apply` keeps of its outputs. `docs/corpus.md` defines the format.

Beside the outputs, a hidden folder holds a stamp for each: the atlas and the input that made it,
and its own size and time. A stamp is written before its output appears, so the two match only if
that very output is there, wherever a run was killed. A copy has another time, so a stamp also has
hashes of samples of the files, by which they are known wherever they are.
"""

import hashlib
import json
import os
from pathlib import Path
from typing import Any

from vortex_rs._core.files import atomic_write
from vortex_rs.shards._paths import size_and_time
from vortex_rs.shards._roles import STANDARD_NAMES, split_name
from vortex_rs.shards._shard import Shard

STAMPS = ".vortex-rs"
Stamp = dict[str, Any]
_VERSION = 2
# A sample is this many evenly spaced blocks of this many bytes.
_BLOCKS, _BLOCK_BYTES = 16, 4096


def recipe_of(shard: Shard, maker: str) -> Stamp:
    """All that decides a shard's output. `maker` is the atlas's fingerprint."""
    names, outside = shard.names, shard.outside
    recipe: Stamp = {
        "atlas": maker,
        "input": [place_of(shard.path), shard.key, *size_and_time(shard.path)],
    }
    if outside is not None:
        recipe["token_ids"] = [place_of(outside.path), outside.start, *size_and_time(outside.path)]
        names = names | {role: name for role, name in outside.names.items() if role != "token_ids"}
    # An array that has its standard role needs no mention, but one that has lost it does.
    roles = {name: role for role, name in names.items()} | dict.fromkeys(shard.ignored, "ignore")
    if unusual := {n: r for n, r in roles.items() if STANDARD_NAMES.get(split_name(n)[1]) != r}:
        recipe["row_arrays"] = unusual
    return recipe


def place_of(path: Path) -> str:
    """Tells paths apart without showing them, since a path often holds the name of its user."""
    return _hash(os.fsencode(path.resolve()))


def write_stamp(output: Path, shard: Shard, recipe: Stamp, finished: Path) -> None:
    """`finished` is the file that is about to become `output`.

    If the run is killed in between, the earlier output has to be known as ours too.
    """
    stamp = {
        "version": _VERSION,
        "output": size_and_time(finished),
        "input_sample": _sample(shard.path),
        "output_samples": [_sample(path) for path in (finished, output) if path.exists()],
    }
    with atomic_write(_stamp_path(output)) as file:
        file.write(json.dumps(recipe | stamp).encode())


def is_done(output: Path, recipe: Stamp) -> bool:
    stamp = _stamp(output)
    fields = ("atlas", "input", "token_ids", "row_arrays")
    return _is_untouched(output, stamp) and all(stamp.get(k) == recipe.get(k) for k in fields)


def is_output(path: Path) -> bool:
    """Whether `apply` wrote this file, or one that it is a copy of."""
    stamp = _stamp(path)
    samples = stamp.get("output_samples")
    return _is_untouched(path, stamp) or bool(samples and _sample(path) in samples)


def is_cleaned(path: Path) -> bool:
    """A stamp of version 1 has no sample, so a copy of its output is known by size alone."""
    stamp = _stamp(path := path.resolve())
    return is_output(path) if "version" in stamp else recorded_size(path) == path.stat().st_size


def recorded_size(output: Path) -> int | None:
    size: int | None = _stamp(output).get("output", [None])[0]
    return size


def is_made_from(output: Path, source: Path) -> bool:
    """Whether the input of this output had the path of `source`, or its contents."""
    stamp = _stamp(output)
    return bool(
        stamp["input"][0] == place_of(source) or stamp.get("input_sample") == _sample(source)
    )


def makers(folder: Path) -> dict[Path, str | None]:
    """The atlas that made each output that is still there."""
    outputs = (folder / stamp.stem for stamp in (folder / STAMPS).glob("*.json"))
    return {output: _stamp(output).get("atlas") for output in outputs if output.exists()}


def _is_untouched(output: Path, stamp: Stamp) -> bool:
    return output.exists() and stamp.get("output") == size_and_time(output)


def _hash(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


def _sample(path: Path) -> str:
    size = path.stat().st_size
    blocks = [str(size).encode()]
    with path.open("rb") as file:
        for index in range(_BLOCKS):
            file.seek(max(size - _BLOCK_BYTES, 0) * index // (_BLOCKS - 1))
            blocks.append(file.read(_BLOCK_BYTES))
    return _hash(b"".join(blocks))


def _stamp_path(output: Path) -> Path:
    return output.parent / STAMPS / f"{output.name}.json"


def _stamp(output: Path) -> Stamp:
    """Empty if there is none, or if it is damaged."""
    try:
        stamp = dict(json.loads(_stamp_path(output).read_bytes()))
        if "version" not in stamp:
            # Version 1 holds the resolved paths themselves.
            for field in stamp.keys() & {"input", "token_ids"}:
                stamp[field][0] = _hash(os.fsencode(stamp[field][0]))
    except (OSError, ValueError, TypeError, LookupError):
        return {}
    return stamp if {"input", "output"} <= stamp.keys() else {}
