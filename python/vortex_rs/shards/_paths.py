"""Checks and orders the paths that a user gives."""

import errno
import os
import re
from collections.abc import Iterable
from pathlib import Path

from vortex_rs._core.files import StrPath

Paths = StrPath | Iterable[StrPath]


def as_paths(name: str, given: Paths) -> list[Path]:
    """Checks that the paths exist, and makes them absolute for workers in other folders."""
    many = [given] if isinstance(given, str | os.PathLike) else given
    paths = [Path(path).absolute() for path in many]
    if not paths:
        raise ValueError(f"{name} is empty")
    for path in paths:
        if not path.exists():
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(path))
    return paths


def natural_sorted(paths: Iterable[Path]) -> list[Path]:
    """Sorts by name, with numbers by value: 2 comes before 10."""

    def order(path: Path) -> list[str | int]:
        return [
            int(part) if i % 2 else part for i, part in enumerate(re.split(r"(\d+)", path.name))
        ]

    return sorted(paths, key=order)


def visible_files(folder: Path, suffixes: Iterable[str] | None = None) -> list[Path]:
    """The folder's files that have these suffixes and are not hidden, in natural order."""
    found = (p for p in folder.iterdir() if suffixes is None or p.suffix.lower() in suffixes)
    return natural_sorted(p for p in found if not p.name.startswith(".") and not p.is_dir())


def size_and_mtime(path: Path) -> list[int]:
    status = path.stat()
    return [status.st_size, status.st_mtime_ns]
