"""Errors that name their file."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from vortex_rs._core.errors import RowError
from vortex_rs.shards._bus_errors import bus_error_context

CHANGED = "it was cut short or rewritten while it was in use"


class ShardError(ValueError):
    """A fault whose message already names its file."""

    def __reduce__(self) -> tuple[Any, ...]:
        """Users know it only as a `ValueError`, so a pickle names that class."""
        return ValueError, self.args, vars(self)


@contextmanager
def error_context(path: Path, first_row: int = 0) -> Iterator[None]:
    """Adds the file's path to an error's message.

    A `RowError` counts rows from the start of a piece. `first_row` renumbers them within the file.
    """
    try:
        with _naming_in_memory_errors(path), bus_error_context(path):
            yield
    except ShardError:
        raise
    except RowError as error:
        raise ShardError(f"{path}: {error.at(first_row + error.row)}") from error
    except (ValueError, TypeError) as error:
        raise ShardError(f"{path}: {error}") from error


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Reports any failure to read the file as a `ShardError`.

    Each format's library raises its own types of exception for a damaged file.
    """
    try:
        with _naming_in_memory_errors(path), bus_error_context(path):
            yield
    except (ShardError, ModuleNotFoundError, MemoryError):
        raise
    except Exception as error:
        raise ShardError(f"{path} cannot be read: {error}") from error


@contextmanager
def _naming_in_memory_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except (MemoryError, OSError) as error:
        if getattr(error, "errno", errno.ENOMEM) != errno.ENOMEM or str(path) in str(error):
            raise
        raise MemoryError(f"{path}: {error}" if str(error) else str(path)) from error
