"""The interface that every file format implements."""

import shutil
from abc import ABC, abstractmethod
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from vortex_rs._core.arrays import Array, Entry
from vortex_rs.atlas._distributed import FORMAT

# The name of the array in a file that gives it none.
UNNAMED = "array"
# The metadata key that marks a file as `apply`'s output. Its value is the atlas's fingerprint.
CLEANED_BY = "vortex_rs_cleaned_by"


class Marks(NamedTuple):
    """What `apply` adds to a file, beside the cleaned activations."""

    # The value of `CLEANED_BY`, if the format has room for it.
    fingerprint: str
    # The name under which to write `exclude`, or None. An array of that name is replaced.
    exclude_name: str | None
    # True on the rows to skip. A piece's rows are filled in by the time that the piece is yielded.
    exclude: Array


class ArrayFile(ABC):
    """A file of named arrays. Opening one checks it, and reads as little as the format allows."""

    # False if the file is one bare array, beside which no other can be put.
    has_names = True

    def __init__(self, path: Path) -> None:
        self.path = path
        self.entries: dict[str, Entry] = {}
        self.metadata: dict[str, str] = {}
        # For each ragged array, whose entry has its sequences end to end: the first row of each
        # sequence, then the total of rows.
        self.starts: dict[str, Array] = {}
        # For each item that cannot be read as an array, the reason. `rewrite` copies such items.
        self.unreadable: dict[str, str] = {}
        # Entries in a list or an inner dict. A top-level entry is preferred as the activations.
        self.nested: set[str] = set()
        # Whether the file is known to have no rows, whatever its entries are.
        self.is_empty = False

    def covering(self, name: str, part: slice) -> tuple[slice, slice]:
        """The sequences that hold a slice of a ragged array's rows, and the slice within them."""
        if (starts := self.starts.get(name)) is None:
            return part, slice(None)
        start, stop, _ = part.indices(starts[-1])
        first, last = starts.searchsorted(start, "right") - 1, starts.searchsorted(stop)
        return slice(first, last), slice(start - starts[first], stop - starts[first])

    @property
    def is_atlas(self) -> bool:
        return self.metadata.get("format") == FORMAT

    def exclude_of(self, marks: Marks) -> Array:
        """The rows to skip, in the dtype and shape of the array that they replace, if any."""
        if (old := self.entries.get(marks.exclude_name or "")) is None:
            return marks.exclude
        return marks.exclude.astype(old.dtype).reshape(old.shape)

    @abstractmethod
    def read(self, name: str, part: slice) -> Array:
        """Part of an array's first axis, without a copy if possible."""

    @abstractmethod
    def rewrite(self, out: BinaryIO, name: str, pieces: Iterator[Array], marks: Marks) -> None:
        """Writes this file with one array replaced by the `pieces`, which follow in C order."""

    def copy(self, out: BinaryIO, marks: Marks) -> None:
        """Writes the cleaned copy of a file that has no rows."""
        with self.path.open("rb") as whole:
            shutil.copyfileobj(whole, out)


def zip_comment(fingerprint: str) -> bytes:
    """A zip archive keeps `CLEANED_BY` in its comment, which NumPy and torch ignore."""
    return f"{CLEANED_BY}={fingerprint}".encode()


def zip_metadata(comment: bytes) -> dict[str, str]:
    key, _, fingerprint = comment.decode(errors="replace").partition("=")
    return {key: fingerprint} if key == CLEANED_BY else {}


def assemble(entry: Entry, pieces: Iterator[Array]) -> Array:
    """Fills an array of this shape from as many `pieces` as that takes."""
    whole = np.empty(entry.shape, entry.dtype)
    rest = whole.reshape(-1)
    while rest.size:
        piece = next(pieces).reshape(-1)
        rest[: piece.size], rest = piece, rest[piece.size :]
    return whole
