"""Reads and writes the atlas file, whose format `docs/atlas-file.md` defines."""

import hashlib
import json
import math
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, Self, TypeVar

import numpy as np
import safetensors

from vortex_rs._core.arrays import Array, Entry
from vortex_rs._core.files import StrPath, atomic_write
from vortex_rs._core.safetensors import Writer, read_header
from vortex_rs._migrations.atlas import fields_from_version_1

FORMAT, VERSION = "vortex-rs atlas", "3"
T = TypeVar("T")


class Stored(NamedTuple):
    """An atlas, or a part of one, as JSON fields and arrays."""

    fields: dict[str, Any]
    arrays: dict[str, Array]

    @classmethod
    def joined(cls, parts: Iterable[Self]) -> Self:
        whole = cls({}, {})
        for part in parts:
            whole.fields.update(part.fields)
            whole.arrays.update(part.arrays)
        return whole

    def checksum(self) -> str:
        return _checksum(json.dumps(self.fields), self.arrays)


def check_replaceable(path: StrPath) -> None:
    """Raises if saving an atlas at `path` would destroy a file that is not an atlas."""
    path = Path(path)
    if not path.exists() or path.is_dir() or (path.is_file() and not path.stat().st_size):
        return
    with suppress(ValueError, KeyError, safetensors.SafetensorError):
        if path.is_file() and read_header(path)[0].get("format") == FORMAT:
            return
    raise FileExistsError(
        f"{path} exists and is not an atlas, so it is not replaced. "
        "Remove it, or choose another name"
    )


def save(stored: Stored, path: StrPath) -> None:
    check_replaceable(path)
    arrays = {name: np.ascontiguousarray(array) for name, array in stored.arrays.items()}
    text = json.dumps(stored.fields)
    metadata = {
        "format": FORMAT,
        "format_version": VERSION,
        "atlas": text,
        "sha256": _checksum(VERSION + text, arrays),
    }
    with atomic_write(path) as file:
        entries = {name: Entry(array.shape, array.dtype) for name, array in arrays.items()}
        writer = Writer(file, entries, metadata)
        for name, array in arrays.items():
            writer.append(name, array)


def load(path: StrPath, restore: Callable[[Stored], T]) -> T:
    # Opening the file first gives an error that names the path. Some of safetensors' own errors for
    # a missing file or a folder do not.
    Path(path).open("rb").close()
    try:
        metadata, entries, offsets, _ = read_header(path)
        _check_version(metadata)
        arrays = {
            name: np.fromfile(path, dtype, math.prod(shape), offset=offsets[name]).reshape(shape)
            for name, (shape, dtype) in entries.items()
        }
        version = metadata["format_version"]
        covered = metadata["atlas"] if version in ("1", "2") else version + metadata["atlas"]
        if _checksum(covered, arrays) != metadata["sha256"]:
            raise ValueError("it is damaged: its checksum does not match")
        fields = json.loads(metadata["atlas"])
        if metadata["format_version"] == "1":
            fields = fields_from_version_1(fields)
        return restore(Stored(fields, arrays))
    except ValueError as error:
        raise ValueError(f"{path} cannot be loaded as an atlas: {error}") from error
    except (safetensors.SafetensorError, KeyError, TypeError) as error:
        raise ValueError(f"{path} is damaged, or is not an atlas: {error!r}") from error


def _check_version(metadata: dict[str, str]) -> None:
    version = metadata.get("format_version")
    if version is None or metadata.get("format") != FORMAT:
        raise ValueError("its metadata lacks an atlas's format and format_version")
    if version not in ("1", "2", VERSION):
        raise ValueError(
            f"it has format_version {version}, and this release reads only up to {VERSION}. "
            "Upgrade vortex-rs to read newer ones"
        )


def _checksum(text: str, arrays: dict[str, Array]) -> str:
    digest = hashlib.sha256(text.encode())
    for name, array in sorted(arrays.items()):
        digest.update(f"{name} {array.dtype.name} {list(array.shape)}".encode())
        digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()
