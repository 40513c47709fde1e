"""Validates a dictionary's activations, dense or sparse, and reads those that are not 0."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from vortex_rs._core import arrays, checks
from vortex_rs._core.arrays import Array
from vortex_rs._core.errors import RowError
from vortex_rs.atlas._rows import Selection

MAX_LATENTS = 1 << 24
# How many values are read at a time.
_CHUNK_VALUES = 1 << 19
# Sums of squares of values up to this size cannot overflow.
_LARGEST = 1e100


class Firings(NamedTuple):
    """Activations that are not 0. No pair of a row and a latent occurs twice."""

    rows: Array
    latents: Array
    values: Array


class Latents:
    def __init__(self, latents: Any, indices: Any, n_latents: int | None) -> None:
        self.values = arrays.floats("latents", latents)
        shape = self.values.shape
        if len(shape) not in (2, 3) or not shape[-1]:
            last = "latents" if indices is None else "active"
            raise ValueError(
                f"latents has shape {shape}; expected (sequences, length, {last}) or (rows, {last})"
            )
        self.indices = None if indices is None else _checked_indices(indices, shape)
        if n_latents is None and indices is not None:
            raise ValueError("n_latents is missing, and is needed with indices")
        given = shape[-1] if n_latents is None else n_latents
        self.n_latents = checks.integer("n_latents", given, 1, MAX_LATENTS)
        if indices is None and self.n_latents != shape[-1]:
            raise ValueError(
                f"n_latents is {n_latents}, but latents has shape {shape}. If it holds only each "
                "row's active latents, pass their indices too"
            )

    def check(self, rows: Selection) -> None:
        """Raises for the first bad value in these rows. Other rows may hold anything."""
        for numbers, values, indices in self._chunks(rows):
            # If there is a NaN, the lowest and the highest are both NaN.
            if not -_LARGEST <= float(values.min()) <= float(values.max()) <= _LARGEST:
                is_bad = ~(np.abs(values.astype(np.float64)) <= _LARGEST)
                row, column = np.argwhere(is_bad)[0]
                reason = f"; expected a finite number, of size at most {_LARGEST:g}"
                raise RowError(f"latents has {values[row, column]} in", int(numbers[row]), reason)
            if indices is not None and not 0 <= indices.min() <= indices.max() < self.n_latents:
                row, column = np.argwhere((indices < 0) | (indices >= self.n_latents))[0]
                reason = (
                    f"; expected 0 to {self.n_latents - 1:,}, as n_latents is {self.n_latents:,}"
                )
                raise RowError(f"indices has {indices[row, column]} in", int(numbers[row]), reason)

    def firings(self, rows: Selection) -> Iterator[Firings]:
        """The activations of rows that have been checked, a chunk at a time."""
        for numbers, values, indices in self._chunks(rows):
            places = np.flatnonzero(values != 0)
            within, latents = np.divmod(places, values.shape[1])
            found = values.reshape(-1)[places].astype(np.float64)
            if indices is not None:
                latents = indices.reshape(-1)[places].astype(np.int64)
                # A decoder adds up the values of a latent that is listed twice in a row.
                keys, found = sum_by_key(within * self.n_latents + latents, found)
                within, latents = np.divmod(keys, self.n_latents)
            yield Firings(numbers[within], latents, found)

    def _chunks(self, rows: Selection) -> Iterator[tuple[Array, Array, Array | None]]:
        """The numbers of some rows, and copies of their values and indices."""
        size = max(1, _CHUNK_VALUES // self.values.shape[-1])
        for start in range(0, len(rows), size):
            numbers = rows.indices[start : start + size].astype(np.int64)
            where = np.unravel_index(numbers, rows.shape)
            values = self.values[where].astype(arrays.wide_dtype(self.values), copy=False)
            yield numbers, values, None if self.indices is None else self.indices[where]


def sum_by_key(keys: Array, values: Array, *, has_runs: bool = False) -> tuple[Array, Array]:
    """The distinct keys in ascending order, and the sum of the values of each.

    `has_runs` chooses a sort that is faster if the keys are a few ascending runs.
    """
    if not len(keys):
        return keys, values
    order = np.argsort(keys, kind="stable" if has_runs else None)
    keys = keys[order]
    starts = np.flatnonzero(np.r_[True, keys[1:] != keys[:-1]])
    return keys[starts], np.add.reduceat(values[order], starts)


def _checked_indices(indices: Any, shape: tuple[int, ...]) -> Array:
    array = arrays.to_numpy("indices", indices)
    if array.dtype.kind not in "iu":
        raise TypeError(f"indices has dtype {array.dtype}; expected integers")
    if array.shape != shape:
        raise ValueError(f"indices has shape {array.shape}; expected {shape}, as latents has")
    return array
