"""Reads what older releases of `apply` and `harvest` left in their folders.

Version 1 of `apply`'s manifest records has no `version` field, holds whole paths where version 2
holds their hashes, and has no samples of the files' contents.
"""

import os
from collections.abc import Callable
from pathlib import Path, PureWindowsPath
from typing import Any

from vortex_rs._core.files import partials


def upgraded_record(record: dict[str, Any], hash_bytes: Callable[[bytes], str]) -> dict[str, Any]:
    """Hashes the paths in a record of version 1, as the manifest does today with `hash_bytes`."""
    if "version" not in record:
        for field in record.keys() & {"input", "token_ids"}:
            record[field][0] = hash_bytes(os.fsencode(record[field][0]))
    return record


def is_version_1_output(record: dict[str, Any], path: Path) -> bool:
    """With no sample in the record, a copy of the output can be recognised only by its size."""
    return "version" not in record and record.get("output", [None])[0] == path.stat().st_size


def has_unmarked_interruption(manifest_folder: Path) -> bool:
    """Older releases wrote no marker, but a killed `apply` left the file that it was writing."""
    return bool(partials(manifest_folder))


def recorded_model_name(model: str) -> str | None:
    """The last component of the `model` in a harvest's metadata, or None if it names no model.

    Older releases recorded a local model's path as the user typed it, such as "." or "..".
    """
    name = PureWindowsPath(model).name
    return None if name in ("", "..") else name
