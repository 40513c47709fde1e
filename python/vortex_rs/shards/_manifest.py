"""The manifest, in which `apply` records its outputs. `docs/corpus.md` defines the format.

A hidden folder beside the outputs holds one JSON record for each: the atlas and the input that made
the output, and the output's own size and modification time. A record is written before its output
appears. So, wherever a run was killed, the two match only if that very output is there. A copy of a
file has another modification time, so a record also holds hashes of samples of the files, by which
copies are recognised.
"""

import hashlib
import json
import os
from pathlib import Path
from typing import Any

from vortex_rs._core.files import atomic_write
from vortex_rs._migrations import shards as migrations
from vortex_rs.shards._paths import size_and_mtime
from vortex_rs.shards._roles import STANDARD_NAMES, split_name
from vortex_rs.shards._shard import Shard

MANIFEST_FOLDER = ".vortex-rs"
Record = dict[str, Any]
_VERSION = 2
# A sample is this many evenly spaced blocks of this many bytes.
_BLOCKS, _BLOCK_BYTES = 16, 4096


def recipe_of(shard: Shard, fingerprint: str, outlier_threshold: float | None) -> Record:
    """The fields of a record that decide a shard's output. The other two are the atlas's."""
    names, sidecar = shard.names, shard.sidecar
    recipe: Record = {
        "atlas": fingerprint,
        "input": [path_hash(shard.path), shard.key, *size_and_mtime(shard.path)],
    }
    # A fingerprint covers only what changes the prediction.
    rule = [outlier_threshold, list(shard.excluded_tokens)]
    recipe["exclude"] = rule if shard.exclude_name else None
    if sidecar is not None:
        recipe["token_ids"] = [
            path_hash(sidecar.path),
            sidecar.start,
            *size_and_mtime(sidecar.path),
        ]
        names = names | {role: name for role, name in sidecar.names.items() if role != "token_ids"}
    # Only roles that differ from what the array's standard name implies are recorded.
    roles = {name: role for role, name in names.items()} | dict.fromkeys(shard.ignored, "ignore")
    if unusual := {n: r for n, r in roles.items() if STANDARD_NAMES.get(split_name(n)[1]) != r}:
        recipe["row_arrays"] = unusual
    return recipe


def path_hash(path: Path) -> str:
    """Tells paths apart without showing them, since a path often holds the name of its user."""
    return _hash(os.fsencode(path.resolve()))


def write_record(output: Path, shard: Shard, recipe: Record, finished: Path) -> None:
    """Records that the file `finished` is about to be renamed to `output`.

    The run may be killed before the rename, so the record also identifies the file being replaced.
    """
    record = {
        "version": _VERSION,
        "output": size_and_mtime(finished),
        "input_sample": _sample(shard.path),
        "output_samples": [_sample(path) for path in (finished, output) if path.exists()],
    }
    with atomic_write(_record_path(output)) as file:
        file.write(json.dumps(recipe | record).encode())


def is_done(output: Path, recipe: Record) -> bool:
    """Whether `output` was made by this recipe, and has not changed since."""
    record = _read_record(output)
    fields = {"atlas", "input", "token_ids", "row_arrays"} | record.keys() & {"exclude"}
    return _is_untouched(output, record) and all(record.get(k) == recipe.get(k) for k in fields)


def lacks_exclude(output: Path) -> bool:
    """Whether `output` has no marks of the rows to skip, as no older release's output has."""
    return _read_record(output).get("exclude") is None


def is_output(path: Path) -> bool:
    """Whether `apply` wrote this file, or one that it is a copy of."""
    record = _read_record(path)
    samples = record.get("output_samples")
    return _is_untouched(path, record) or bool(samples and _sample(path) in samples)


def is_cleaned(path: Path) -> bool:
    """Whether `apply` wrote this file, even if it has since been copied or is given by a link."""
    path = path.resolve()
    return is_output(path) or migrations.is_version_1_output(_read_record(path), path)


def recorded_size(output: Path) -> int | None:
    size: int | None = _read_record(output).get("output", [None])[0]
    return size


def is_made_from(output: Path, source: Path) -> bool:
    """Whether the input of this output had the path of `source`, or its contents."""
    record = _read_record(output)
    return bool(
        record["input"][0] == path_hash(source) or record.get("input_sample") == _sample(source)
    )


def fingerprints(folder: Path) -> dict[Path, str | None]:
    """For each output that still exists, the fingerprint of the atlas that made it."""
    outputs = (folder / record.stem for record in (folder / MANIFEST_FOLDER).glob("*.json"))
    return {output: _read_record(output).get("atlas") for output in outputs if output.exists()}


def _is_untouched(output: Path, record: Record) -> bool:
    return output.exists() and record.get("output") == size_and_mtime(output)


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


def _record_path(output: Path) -> Path:
    return output.parent / MANIFEST_FOLDER / f"{output.name}.json"


def _read_record(output: Path) -> Record:
    """The output's record, or an empty one if it is missing or damaged."""
    try:
        stored = dict(json.loads(_record_path(output).read_bytes()))
        record = migrations.upgraded_record(stored, _hash)
    except (OSError, ValueError, TypeError, LookupError):
        return {}
    return record if {"input", "output"} <= record.keys() else {}
