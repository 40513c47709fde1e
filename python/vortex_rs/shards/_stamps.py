"""The record that `apply` keeps of its outputs.

Beside the outputs, a hidden folder holds a stamp for each: the atlas and the input that made it,
and its own size and time. A stamp is written before its output appears, so the two match only if
that very output is there, wherever a run was killed.
"""

import json
from pathlib import Path
from typing import Any

from vortex_rs._files import replacing
from vortex_rs.shards._shard import Shard

STAMPS = ".vortex-rs"
Stamp = dict[str, Any]


def recipe_of(shard: Shard, maker: str) -> Stamp:
    """`maker` is the atlas's fingerprint."""
    recipe = {
        "atlas": maker,
        "input": [str(shard.path.resolve()), shard.key, *_version(shard.path)],
    }
    if (outside := shard.outside) is not None:
        recipe["token_ids"] = [str(outside.path.resolve()), outside.start, *_version(outside.path)]
    return recipe


def write_stamp(output: Path, recipe: Stamp, finished: Path) -> None:
    """`finished` is the file that is about to become `output`."""
    with replacing(_stamp_path(output)) as stamp:
        stamp.write(json.dumps(recipe | {"output": _version(finished)}).encode())


def is_done(output: Path, recipe: Stamp) -> bool:
    return output.exists() and _stamp(output) == recipe | {"output": _version(output)}


def is_cleaned(path: Path) -> bool:
    """Goes by the size alone, since a copy of the folder has other times."""
    return bool(_stamp(path.resolve()).get("output", [None])[0] == path.stat().st_size)


def makers(folder: Path) -> dict[Path, str | None]:
    """The atlas that made each output that is still there."""
    outputs = (folder / stamp.stem for stamp in (folder / STAMPS).glob("*.json"))
    return {output: _stamp(output).get("atlas") for output in outputs if output.exists()}


def _version(path: Path) -> list[int]:
    status = path.stat()
    return [status.st_size, status.st_mtime_ns]


def _stamp_path(output: Path) -> Path:
    return output.parent / STAMPS / f"{output.name}.json"


def _stamp(output: Path) -> Stamp:
    try:
        return dict(json.loads(_stamp_path(output).read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}
