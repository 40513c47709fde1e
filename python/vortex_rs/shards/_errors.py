"""Errors that name their file."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


class ShardError(ValueError):
    """A fault whose message already names its file."""


@contextmanager
def blaming(path: Path, first_row: int = 0) -> Iterator[None]:
    """Names the file in an error, and renumbers rows from those of a piece to those of the file."""
    try:
        yield
    except (ShardError, ModuleNotFoundError):
        raise
    except (ValueError, TypeError) as error:
        cause = re.sub(r"(?<=\brow )\d+", lambda row: str(int(row[0]) + first_row), str(error))
        raise ShardError(f"{path}: {cause}") from error


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Each format's library has its own exceptions for a damaged file."""
    try:
        yield
    except (ShardError, ModuleNotFoundError, MemoryError):
        raise
    except Exception as error:
        raise ShardError(f"{path} cannot be read: {error}") from error
