"""Refuses an `apply` that would destroy or spoil anything other than its own earlier output."""

import os
import tempfile
import unicodedata
import zipfile
from contextlib import suppress
from pathlib import Path

from vortex_rs.shards._errors import ShardError, reading
from vortex_rs.shards._formats import arrow, open_file
from vortex_rs.shards._formats.base import CLEANED_BY
from vortex_rs.shards._harvest_folder import UNFINISHED
from vortex_rs.shards._manifest import (
    fingerprints,
    is_cleaned,
    is_made_from,
    is_output,
    recorded_size,
)

_REMEDY = "Remove it, or choose another folder"


def check_outputs(folder: Path, inputs: list[Path], fingerprint: str) -> None:
    """Checks that the existing `folder` can safely get a file of the same name as each input."""
    if any(map(_holds_harvest, [folder, *folder.glob("layer-*/")])):
        raise ShardError(
            f"{folder} holds a harvest, which cleaned files would replace or be mixed with. "
            "Choose another folder"
        )
    _check_names(folder, inputs)
    for source in inputs:
        _check_replaceable(folder / source.name, source)
    names = {source.name for source in inputs}
    for output, own in fingerprints(folder).items():
        if output.name not in names and own != fingerprint:
            raise ShardError(
                f"{output} was cleaned with another atlas, and is not among these inputs. "
                + _REMEDY
            )


def check_dataset_metadata(folder: Path, files: dict[str, bytes]) -> None:
    """A dataset's JSON files may be replaced only if `apply` wrote all the data that they list."""
    for name, content in files.items():
        if (path := folder / name).exists() and path.read_bytes() != content:
            listed = None
            with suppress(ValueError, LookupError, TypeError):
                listed = arrow.dataset_files(folder)
            if not listed or not all(recorded_size(each) is not None for each in listed):
                raise _not_ours(path)


def _not_ours(path: Path) -> ShardError:
    return ShardError(
        f"{path} exists and is not as an earlier apply left it, so it is not replaced. {_REMEDY}"
    )


def _check_replaceable(output: Path, source: Path) -> None:
    if not os.path.lexists(output) or (output.is_file() and not output.stat().st_size):
        return
    if not output.is_file() or not (is_output(output) or _is_truncated_output(output)):
        raise _not_ours(output)
    if not is_made_from(output, source):
        raise ShardError(
            f"{output} was cleaned from another input than {source}, so it is not replaced. "
            + _REMEDY
        )


def _is_truncated_output(output: Path) -> bool:
    """Whether the file is an unreadable part of an output, as an interrupted copy leaves."""
    if output.stat().st_size >= (recorded_size(output) or 0) or zipfile.is_zipfile(output):
        return False
    try:
        with reading(output):
            open_file(output)
    except ShardError:
        return True
    return False


def _holds_harvest(folder: Path) -> bool:
    for path in folder.glob("shard-?????.safetensors"):
        with suppress(ShardError), reading(path):
            keys = open_file(path).metadata.keys()
            if {"model", "layer"} <= keys and CLEANED_BY not in keys and not is_cleaned(path):
                return True
    return (folder / UNFINISHED).exists()


def _check_names(folder: Path, inputs: list[Path]) -> None:
    alike: dict[str, list[Path]] = {}
    for path in inputs:
        others = alike.setdefault(unicodedata.normalize("NFD", path.name).casefold(), [])
        for other in others:
            if other.name == path.name or _names_collide(folder, other.name, path.name):
                raise ShardError(
                    f"{other} and {path} would have one output in {folder}. Rename one, or clean "
                    "them into separate folders"
                )
        others.append(path)


def _names_collide(folder: Path, a: str, b: str) -> bool:
    """Whether the file system takes two names for one, by ignoring case or Unicode form.

    Only creating a file shows that.
    """
    with tempfile.TemporaryDirectory(prefix=".", dir=folder) as trial:
        Path(trial, a).touch()
        return os.path.lexists(Path(trial, b))
