"""Atomic writes of files, and a lock that gives a folder one writer at a time."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import filelock

StrPath = str | os.PathLike[str]
_PARTIAL, _LOCK = ".partial", ".vortex-rs-lock"


@contextmanager
def atomic_write(path: StrPath, scratch: Path | None = None) -> Iterator[BinaryIO]:
    """Opens a hidden temporary file, and renames it to `path` if the block ends without an error.

    The temporary file is in the folder `scratch`, or else beside `path`.
    """
    path = Path(path)
    partial = (scratch or path.parent) / f".{uuid.uuid4().hex}{_PARTIAL}"
    try:
        with partial.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        if error.filename not in (None, str(partial)):
            raise
        raise OSError(error.errno, error.strerror or str(error), str(path)) from error
    finally:
        partial.unlink(missing_ok=True)


def partials(folder: Path) -> list[Path]:
    """The temporary files of `atomic_write` in a folder: in use, or left by a killed process."""
    return list(folder.glob(f".{'?' * 32}{_PARTIAL}"))


def remove_partials(folder: Path) -> None:
    """Deletes the folder's temporary files. Only the holder of its lock may call this."""
    for partial in partials(folder):
        partial.unlink(missing_ok=True)


@contextmanager
def locked(folder: Path, job: str) -> Iterator[None]:
    """Holds the folder's lock, or raises if another run has it. The lock ends with its process.

    A missing folder is created, and removed again if it stays empty.
    """
    new = [each for each in (folder, *folder.parents) if not each.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    try:
        held = filelock.FileLock(folder / _LOCK).acquire(blocking=False)
    except filelock.Timeout:
        raise ValueError(f"{folder} is in use by another run, so this {job} cannot start") from None
    try:
        with held:
            try:
                yield
            finally:
                with suppress(OSError):
                    (folder / _LOCK).unlink()
    finally:
        with suppress(OSError):
            for each in new:
                each.rmdir()
