"""Maps the axes of stored activations to rows and dims."""

import math
from dataclasses import dataclass

import numpy as np

from vortex_rs._core.arrays import Array

Shape = tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Layout:
    stored: Shape
    # (sequences, length) or (rows,). The other axes together are the dims.
    rows: Shape
    # Whether it is stored as (sequences, heads, length, head dims).
    heads_first: bool = False
    # Ragged sequences are stored end to end. This is each one's first row, then the total of rows.
    starts: Array | None = None

    @property
    def n_rows(self) -> int:
        return math.prod(self.rows)

    @property
    def dims(self) -> int:
        shape = self.stored
        return shape[1] * shape[3] if self.heads_first else math.prod(shape[len(self.rows) :])

    @property
    def n_sequences(self) -> int | None:
        """None for flat rows, whose sequences the layout does not show."""
        if self.starts is not None:
            return len(self.starts) - 1
        return self.rows[0] if len(self.rows) == 2 else None

    def sequence_of(self, rows: Array) -> Array:
        if self.starts is None:
            return rows // self.rows[1]
        return np.asarray(self.starts.searchsorted(rows, "right") - 1)

    def parts(self, size: int) -> list[slice]:
        """Cuts the first axis into parts of at most `size` rows, but never splits a sequence."""
        if self.starts is None:
            count, step = self.rows[0], max(1, size // max(math.prod(self.rows[1:]), 1))
            return [slice(start, min(start + step, count)) for start in range(0, count, step)]
        found, start = [], 0
        while start < self.n_rows:
            shortest, longest = self.starts.searchsorted([start, start + size], "right")
            found.append(slice(start, start := int(self.starts[max(shortest, longest - 1)])))
        return found

    def as_rows(self, part: Array) -> Array:
        part = part.swapaxes(1, 2) if self.heads_first else part
        return part.reshape(*part.shape[: len(self.rows)], self.dims)

    def as_stored(self, x: Array) -> Array:
        """The inverse of `as_rows`: puts the values back in the file's order."""
        return x.reshape(*x.shape[:2], self.stored[1], -1).swapaxes(1, 2) if self.heads_first else x


def possible_layouts(shape: Shape, starts: Array | None) -> list[Layout]:
    """The layouts that an array could have, the usual one first."""
    if starts is not None or len(shape) == 2:
        return [Layout(shape, shape[:1], starts=starts)]
    found = [Layout(shape, shape[:2])]
    if len(shape) == 3:
        found.append(Layout(shape, shape[:1]))
    if len(shape) == 4:
        found.append(Layout(shape, (shape[0], shape[2]), heads_first=True))
    return found


def is_unambiguous(shape: Shape, starts: Array | None) -> bool:
    """Whether the usual layout can be assumed without token ids to confirm it."""
    return len(shape) <= (3 if starts is None else 2)
