"""The files that a user names."""

import errno
import os
import re
from collections.abc import Iterable
from pathlib import Path

from vortex_rs._core.files import StrPath

Paths = StrPath | Iterable[StrPath]


def as_paths(name: str, given: Paths) -> list[Path]:
    """Absolute, since a worker has a working folder of its own. All exist."""
    many = [given] if isinstance(given, str | os.PathLike) else given
    paths = [Path(path).absolute() for path in many]
    if not paths:
        raise ValueError(f"{name} is empty")
    for path in paths:
        if not path.exists():
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(path))
    return paths


def natural_sorted(paths: Iterable[Path]) -> list[Path]:
    """Natural order: 2 comes before 10."""

    def order(path: Path) -> list[str | int]:
        return [
            int(part) if i % 2 else part for i, part in enumerate(re.split(r"(\d+)", path.name))
        ]

    return sorted(paths, key=order)


def visible_files(folder: Path, suffixes: Iterable[str] | None = None) -> list[Path]:
    """The visible files with these suffixes, in order."""
    found = (p for p in folder.iterdir() if suffixes is None or p.suffix.lower() in suffixes)
    return natural_sorted(p for p in found if not p.name.startswith(".") and not p.is_dir())


def size_and_mtime(path: Path) -> list[int]:
    status = path.stat()
    return [status.st_size, status.st_mtime_ns]
