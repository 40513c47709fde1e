"""One file of activations, read in pieces of bounded size."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from vortex_rs._core.arrays import Array, Entry
from vortex_rs.atlas._distributed import Batch, Selection, Starts
from vortex_rs.shards._contents import is_float
from vortex_rs.shards._errors import CHANGED, ShardError, error_context, reading
from vortex_rs.shards._formats import open_file
from vortex_rs.shards._formats.base import ArrayFile
from vortex_rs.shards._layout import Layout, Shape
from vortex_rs.shards._lengths import real_rows
from vortex_rs.shards._paths import size_and_mtime
from vortex_rs.shards._roles import LENGTHS, ROW_ARGUMENTS

PIECE_BYTES, PIECE_ROWS = 1 << 27, 1 << 18
# For each role that flags rows: the row argument that it feeds, and whether it is inverted first.
_FLAGS = dict.fromkeys(("mask", *LENGTHS), ("mask", False)) | {
    "padding": ("mask", True),
    "exclude": ("exclude", False),
    "include": ("exclude", True),
}


@dataclass(frozen=True)
class Piece:
    """Consecutive rows of a shard: whole sequences, or part of one."""

    # The index of the first row within the shard, in C order.
    first_row: int
    # The shape of x without its last axis.
    shape: Shape
    x: Array | None
    # The row arguments of `fit_atlas` that the shard has, by name.
    rows: dict[str, Any]

    @property
    def row_numbers(self) -> Array:
        return self.first_row + np.arange(math.prod(self.shape))

    def part(self, start: int, stop: int) -> "Piece":
        """A slice of the piece along its first axis."""
        inner, x = self.shape[1:], None if self.x is None else self.x[start:stop]
        rows = {argument: values[start:stop] for argument, values in self.rows.items()}
        return Piece(self.first_row + start * math.prod(inner), (stop - start, *inner), x, rows)

    def selection(self, left_out: Array | None = None) -> Selection:
        """The rows that `batch` would use."""
        mask, exclude = self.rows.get("mask"), self._exclude(left_out)
        real = Selection(self.shape, None if mask is None else mask.reshape(-1))
        return real if exclude is None else real.where(~exclude.reshape(-1))

    def starts(self, rows_before: int, left_out: Array | None = None) -> Starts:
        """A sample of the sequences that start in this piece, which must have token ids."""
        mask, used = self.rows.get("mask"), self.selection(left_out)
        real = Selection(self.shape, None if mask is None else mask.reshape(-1))
        ids = used.naturals("token_ids", self.rows["token_ids"])
        positions = real.positions(self.rows["positions"]) if "positions" in self.rows else None
        return Starts.of(ids, positions, real, used, rows_before + self.first_row)

    def batch(self, left_out: Array | None = None) -> Batch:
        given = {argument: self.rows.get(argument) for argument in ROW_ARGUMENTS}
        return Batch(self.x, **given | {"exclude": self._exclude(left_out)})

    def _exclude(self, left_out: Array | None) -> Array | None:
        own: Array | None = self.rows.get("exclude")
        return own if left_out is None else left_out if own is None else own | left_out


class Holdout(NamedTuple):
    """The share of sequences to keep out of a fit, and a cursor into the corpus."""

    share: float
    # How many sequences have started before the cursor, and the position of the last real row.
    sequences: int
    last_position: int


class Sidecar(NamedTuple):
    """The file given as `token_ids`, which has row arrays for one shard after another."""

    path: Path
    names: dict[str, str]
    # The flat index of this shard's first row, and the shape of the token ids.
    start: int
    shape: Shape


@dataclass(frozen=True)
class Shard:
    """Describes a file without holding it open, so that it can be sent to a worker."""

    path: Path
    key: str
    entry: Entry
    layout: Layout
    metadata: dict[str, str]
    # The name of the array for each role, and the arrays that the user said to ignore.
    names: dict[str, str] = field(default_factory=dict)
    ignored: tuple[str, ...] = ()
    # The name under which `apply` marks the rows to skip, or None if the file cannot have one.
    exclude_name: str | None = None
    sidecar: Sidecar | None = None
    # Row arguments to leave out of each piece, and tokens whose rows each piece marks as excluded.
    unused: frozenset[str] = frozenset()
    excluded_tokens: tuple[int, ...] = ()
    holdout: Holdout | None = None
    # The number of rows in the corpus's earlier shards.
    rows_before: int = 0
    # Whether pieces state that their positions count from 0. An atlas then skips its check that
    # the sequences are not slices of longer ones.
    starts_at_zero: bool = False

    def has(self, argument: str) -> bool:
        return argument in self.names or bool(self.sidecar and argument in self.sidecar.names)

    @property
    def is_harvested(self) -> bool:
        return {"model", "layer", "context"} <= self.metadata.keys()

    def path_of(self, argument: str) -> Path:
        """The file that holds this row argument: the sidecar, or else the shard itself."""
        return self.sidecar.path if self.sidecar and argument in self.sidecar.names else self.path

    def open(self) -> ArrayFile:
        with reading(self.path):
            file = open_file(self.path)
        if file.entries.get(self.key) != self.entry:
            raise ShardError(f"{self.path} changed while it was in use")
        return file

    def pieces(
        self, file: ArrayFile | None = None, *, with_x: bool = True, limit: int | None = None
    ) -> Iterator[Piece]:
        """The pieces in order, each with at most `limit` bytes of x where the layout allows."""
        paths = {self.path, self.path_of("token_ids")}
        versions = {path: size_and_mtime(path) for path in paths}
        file, layout, other = file or self.open(), self.layout, None
        if self.sidecar is not None:
            with reading(self.sidecar.path):
                other = open_file(self.sidecar.path)
        length, row_bytes = math.prod(layout.rows[1:]), layout.dims * self.entry.dtype.itemsize
        size = max(1, min(PIECE_ROWS, (limit or PIECE_BYTES) // row_bytes))
        for part in layout.parts(size):
            first, shape = part.start * length, (part.stop - part.start, *layout.rows[1:])
            with reading(self.path):
                x = layout.as_rows(file.read(self.key, part)) if with_x else None
                rows = {
                    role: _read_rows(file, role, name, part, shape)
                    for role, name in self.names.items()
                    if role == "token_ids" or role not in self.unused
                }
            if other is not None and self.sidecar is not None:
                rows |= _read_sidecar(other, self.sidecar, first, shape)
            with error_context(self.path, first):
                piece = Piece(first, shape, x, self._row_arguments(rows, first, shape))
            is_long = length > size and not layout.heads_first
            yield from _split(piece, length, size) if is_long else [piece]
            # If a memory-mapped file changes, reads give its new bytes, or zeros, with no error.
            for path, version in versions.items():
                if size_and_mtime(path) != version:
                    raise ShardError(f"{path} cannot be read: {CHANGED}")

    def _row_arguments(self, rows: dict[str, Array], first: int, shape: Shape) -> dict[str, Array]:
        """Turns arrays by role into the row arguments of `fit_atlas`."""
        real = Selection.all(shape)
        for role, (argument, is_opposite) in _FLAGS.items():
            if role in rows:
                with error_context(self.path_of(role), first):
                    flags = real.booleans(role, _without_floats(rows.pop(role))) != is_opposite
                if argument == "mask":
                    real = real.where(flags)
                    rows["mask"] = flags.reshape(shape) & rows.get("mask", True)
                else:
                    rows["exclude"] = flags.reshape(shape) | rows.get("exclude", False)
        if self.excluded_tokens:
            listed = np.isin(rows["token_ids"], self.excluded_tokens)
            rows["exclude"] = listed | rows.get("exclude", False)
        if (starts := self.layout.starts) is not None and "positions" not in rows:
            before = np.r_[0, rows.get("mask", np.ones(shape, bool)).cumsum()]
            own_start = starts[self.layout.sequence_of(first + np.arange(shape[0]))] - first
            rows["positions"] = before[:-1] - before[own_start]
        if self.starts_at_zero and len(shape) == 2 and "positions" not in rows:
            rows["positions"] = rows.get("mask", np.ones(shape, bool)).cumsum(1) - 1
        return {argument: each for argument, each in rows.items() if argument not in self.unused}


def _read_rows(file: ArrayFile, role: str, name: str, part: slice, shape: Shape) -> Array:
    """Reads one value for each row, expanding lengths and positions that sequences share."""
    stored = file.entries[name].shape
    if role in LENGTHS:
        return real_rows(role, file.read(name, part), shape[1])
    if role == "positions" and (len(stored) < len(shape) or stored[0] == 1):
        return np.broadcast_to(file.read(name, slice(None)), shape)
    return file.read(name, part)


def _read_sidecar(
    file: ArrayFile, sidecar: Sidecar, first_row: int, shape: Shape
) -> dict[str, Array]:
    count, width, found = math.prod(shape), math.prod(sidecar.shape[1:]), {}
    first, skip = divmod(sidecar.start + first_row, width)
    n_lines = math.ceil((skip + count) / width)
    part, lines_shape = slice(first, first + n_lines), (n_lines, *sidecar.shape[1:])
    for role, name in sidecar.names.items():
        with reading(sidecar.path):
            lines = _read_rows(file, role, name, part, lines_shape)
        values = lines.reshape(n_lines * width, -1)[skip : skip + count]
        found[role] = values.reshape((*shape, -1) if role == "covariates" else shape)
    return found


def _without_floats(array: Array) -> Array:
    """Turns floats that are all 0 or 1 into booleans. Attention masks are often saved so."""
    is_flags = is_float(Entry((), array.dtype)) and ((array == 0) | (array == 1)).all()
    return array != 0 if is_flags else array


def _split(sequence: Piece, length: int, size: int) -> Iterator[Piece]:
    """Cuts one long sequence into pieces. Each gets explicit positions, as most start past 0."""
    seen = 0
    for start in range(0, length, size):
        steps = np.s_[:, start : start + size]
        rows = {name: array[steps] for name, array in sequence.rows.items()}
        real = rows.get("mask", np.ones((1, min(size, length - start)), bool))
        rows.setdefault("positions", seen + real.cumsum(1) - 1)
        seen += int(real.sum())
        x = None if sequence.x is None else sequence.x[steps]
        yield Piece(sequence.first_row + start, real.shape, x, rows)
