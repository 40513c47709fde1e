"""One file of activations, read in pieces of bounded size."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from vortex_rs import _arrays
from vortex_rs._arrays import Array, Entry
from vortex_rs.atlas._rows import Batch, Selection
from vortex_rs.shards._errors import ShardError, blaming, reading
from vortex_rs.shards._formats import open_file
from vortex_rs.shards._formats.base import ArrayFile

# The names under which a file may hold each row argument, in order of preference.
ROW_ARRAYS = {
    "token_ids": ("token_ids", "input_ids"),
    "mask": ("attention_mask", "mask"),
    "positions": ("positions", "position_ids"),
}
PIECE_BYTES, PIECE_ROWS = 1 << 27, 1 << 18


@dataclass(frozen=True)
class Piece:
    """Consecutive rows of a shard: whole sequences, or part of one."""

    # The number of the first, in C order.
    first_row: int
    # That of x without its last axis.
    shape: tuple[int, ...]
    x: Array | None
    # Those of `token_ids`, `mask` and `positions` that the shard has.
    rows: dict[str, Any]

    def batch(self, exclude: Array | None = None) -> Batch:
        given = self.rows.get
        return Batch(
            self.x, given("token_ids"), given("positions"), None, None, given("mask"), exclude
        )


class Holdout(NamedTuple):
    """The share of sequences to keep out of a fit, and a place in the corpus."""

    share: float
    # How many have started before that place, and the position of the last real row.
    sequences: int
    last_position: int


@dataclass(frozen=True)
class Shard:
    """Describes a file without holding it open, so that it can be sent to a worker."""

    path: Path
    key: str
    entry: Entry
    row_keys: dict[str, str]
    metadata: dict[str, str]
    # Token ids from elsewhere: the file, its array, and the flat index of this shard's first.
    outside_ids: tuple[Path, str, int] | None = None
    holdout: Holdout | None = None

    @classmethod
    def of(cls, file: ArrayFile, key: str | None) -> "Shard":
        with blaming(file.path):
            key = _activations(file.entries, key)
            entry, row_keys = file.entries[key], {}
            if len(entry.shape) not in (2, 3) or entry.shape[-1] == 0:
                expected = "(sequences, length, dims) or (rows, dims)"
                raise ValueError(f"{key} has shape {entry.shape}; expected {expected}")
            for argument, names in ROW_ARRAYS.items():
                if name := next((name for name in names if name in file.entries), None):
                    row_keys[argument] = name
                    _check_row_shape(argument, name, file.entries[name].shape, entry.shape[:-1])
        return cls(file.path, key, entry, row_keys, file.metadata)

    @property
    def n_rows(self) -> int:
        return math.prod(self.entry.shape[:-1])

    @property
    def has_ids(self) -> bool:
        return self.outside_ids is not None or "token_ids" in self.row_keys

    def open(self) -> ArrayFile:
        with reading(self.path):
            file = open_file(self.path)
        if file.entries.get(self.key) != self.entry:
            raise ShardError(f"{self.path} changed while it was in use")
        return file

    def pieces(
        self, file: ArrayFile | None = None, *, with_x: bool = True, limit: int | None = None
    ) -> Iterator[Piece]:
        """The pieces in order, each with at most `limit` bytes of x, or one row."""
        file = file or self.open()
        (*outer, dims), dtype = self.entry
        length = math.prod(outer[1:])
        size = max(1, min(PIECE_ROWS, (limit or PIECE_BYTES) // (dims * dtype.itemsize)))
        step, outside = max(1, size // max(length, 1)), self._open_outside_ids()
        for start in range(0, outer[0] if length else 0, step):
            part = slice(start, min(start + step, outer[0]))
            shape = (part.stop - start, *outer[1:])
            with reading(self.path):
                x = file.read(self.key, part) if with_x else None
                rows = {
                    argument: _read_rows(file, name, part, shape)
                    for argument, name in self.row_keys.items()
                }
            if outside is not None:
                rows["token_ids"] = self._outside_ids(outside, start * length, shape)
            if "mask" in rows:
                with blaming(self.path, start * length):
                    rows["mask"] = _mask(rows["mask"])
            piece = Piece(start * length, shape, x, rows)
            yield from _split(piece, length, size) if length > size else [piece]

    def _open_outside_ids(self) -> ArrayFile | None:
        if self.outside_ids is None:
            return None
        with reading(self.outside_ids[0]):
            return open_file(self.outside_ids[0])

    def _outside_ids(self, file: ArrayFile, first_row: int, shape: tuple[int, ...]) -> Array:
        assert self.outside_ids is not None
        path, name, start = self.outside_ids
        width, count = math.prod(file.entries[name].shape[1:]), math.prod(shape)
        first, skip = divmod(start + first_row, width)
        with reading(path):
            lines = file.read(name, slice(first, first + math.ceil((skip + count) / width)))
        return lines.reshape(-1)[skip : skip + count].reshape(shape)


def _is_float(entry: Entry) -> bool:
    return entry.dtype in _arrays.FLOAT_DTYPES or entry.dtype.kind == "f"


def _activations(entries: dict[str, Entry], key: str | None) -> str:
    reserved = {name for names in ROW_ARRAYS.values() for name in names}
    floats = [name for name, entry in entries.items() if _is_float(entry) and name not in reserved]
    if key in floats or (key is None and len(floats) == 1):
        return key or floats[0]
    if not floats:
        raise ValueError(f"it has no array of {_arrays.FLOAT_NAMES}")
    problem = "it has several float arrays" if key is None else f"it has no float array {key!r}"
    raise ValueError(f"{problem}; choose among {', '.join(map(repr, floats))} with --key")


def _check_row_shape(
    argument: str, name: str, shape: tuple[int, ...], expected: tuple[int, ...]
) -> None:
    shared = argument == "positions" and len(expected) == 2
    if shape != expected and not (shared and shape in (expected[1:], (1, expected[1]))):
        raise ValueError(f"{name} has shape {shape}; expected {expected}, one a row")


def _read_rows(file: ArrayFile, name: str, part: slice, shape: tuple[int, ...]) -> Array:
    """One row of positions may stand for every sequence."""
    stored = file.entries[name].shape
    shared = len(stored) < len(shape) or stored[0] == 1
    return np.broadcast_to(file.read(name, slice(None) if shared else part), shape)


def _mask(array: Array) -> Array:
    """Models' attention masks are often saved as floats."""
    if _is_float(Entry((), array.dtype)) and ((array == 0) | (array == 1)).all():
        array = array != 0
    return Selection.all(array.shape).booleans("mask", array).reshape(array.shape)


def _split(sequence: Piece, length: int, size: int) -> Iterator[Piece]:
    """Cuts one long sequence, whose positions then have to be given."""
    seen = 0
    for start in range(0, length, size):
        steps = np.s_[:, start : start + size]
        rows = {name: array[steps] for name, array in sequence.rows.items()}
        real = rows.get("mask", np.ones((1, min(size, length - start)), bool))
        rows.setdefault("positions", seen + real.cumsum(1) - 1)
        seen += int(real.sum())
        x = None if sequence.x is None else sequence.x[steps]
        yield Piece(sequence.first_row + start, real.shape, x, rows)
