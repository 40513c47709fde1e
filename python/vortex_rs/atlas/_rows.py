"""Validates activations and the arguments that give one value for each of their rows."""

import copy
import math
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from vortex_rs import _native
from vortex_rs._core import arrays
from vortex_rs._core.arrays import Array
from vortex_rs._core.errors import RowError
from vortex_rs._core.threads import threads_for

# The largest integer up to which float64 is exact.
MAX_POSITION = 1 << 53
# The lowest and the highest of some integers.
Extent = tuple[int, int]


def span(a: Extent, b: Extent) -> Extent:
    return min(a[0], b[0]), max(a[1], b[1])


class Selection:
    """A subset of the rows of an array. Rows are numbered in C order over its leading `shape`.

    A *row argument*, such as `token_ids`, has one value for each row. The methods that take one
    flatten it, and check its values on the selected rows alone.
    """

    def __init__(self, shape: tuple[int, ...], flags: Array | None) -> None:
        """`flags` has one boolean for each row, flattened. None selects every row."""
        self.shape, self.flags = shape, flags
        self._indices: Array | None = None

    @classmethod
    def all(cls, shape: tuple[int, ...]) -> Self:
        return cls(shape, None)

    # This is not a `cached_property`. In Python 3.11 that takes one lock for all instances, and a
    # forked child can inherit the lock while it is held.
    @property
    def indices(self) -> Array:
        if self._indices is None:
            if self.flags is None:
                self._indices = np.arange(math.prod(self.shape), dtype=np.uintp)
            else:
                self._indices = self.flags.nonzero()[0].view(np.uintp)
        return self._indices

    def __len__(self) -> int:
        return math.prod(self.shape) if self.flags is None else len(self.indices)

    def where(self, flags: Array) -> Self:
        return type(self)(self.shape, flags if self.flags is None else flags & self.flags)

    def scatter(self, flags: Array) -> Array:
        """Turns flags for the selected rows into flags for all rows, which are False elsewhere."""
        found = np.zeros(math.prod(self.shape), bool)
        found[self.indices[flags]] = True
        return found

    def take(self, values: Array) -> Array:
        return values if self.flags is None else values[self.flags]

    def extent(self, values: Array) -> Extent:
        return _native.extent(values, self.indices)

    def refuse(self, bad: Array, name: str, values: Array, reason: str) -> None:
        """Raises for the first selected row that is `bad`, if any."""
        rows = self.where(bad).indices
        if len(rows):
            raise RowError(f"{name} is {values[rows[0]]} in", int(rows[0]), f"; {reason}")

    def flat(self, name: str, array: Array) -> Array:
        if array.shape != self.shape:
            raise ValueError(f"{name} has shape {array.shape}; expected {self.shape}, one a row")
        return array.reshape(-1)

    def booleans(self, name: str, value: ArrayLike) -> Array:
        array = arrays.to_numpy(name, value)
        if array.dtype.kind not in "biu":
            raise TypeError(f"{name} has dtype {array.dtype}; expected bool, or integers 0 and 1")
        flat = self.flat(name, array)
        if array.dtype.kind != "b":
            self.refuse((flat < 0) | (flat > 1), name, flat, "expected 0 or 1")
        return flat.astype(bool, copy=False)

    def naturals(self, name: str, value: ArrayLike, limit: int = MAX_POSITION) -> Array:
        array = arrays.to_numpy(name, value)
        if array.dtype.kind not in "iu" and array.size:
            raise TypeError(f"{name} has dtype {array.dtype}; expected integers")
        flat = self.flat(name, array)
        if flat.size and not (int(flat.min()) >= 0 and int(flat.max()) <= limit):
            self.refuse(flat < 0, name, flat, "it cannot be negative")
            self.refuse(flat > limit, name, flat, f"the limit is {limit:,}")
        return arrays.dense(flat, np.int64)

    def positions(self, value: ArrayLike) -> Array:
        array = arrays.to_numpy("positions", value)
        if len(self.shape) == 2 and array.shape in (self.shape[1:], (1, self.shape[1])):
            array = np.broadcast_to(array, self.shape)
        return self.naturals("positions", array)

    def log_frequency(self, value: ArrayLike) -> Array:
        flat = self.flat("log_frequency", arrays.numbers("log_frequency", value))
        flat = arrays.dense(flat, np.float64)
        self.refuse(~np.isfinite(flat), "log_frequency", flat, "expected a finite number")
        return flat


class Activations:
    """The array `x`, which is (sequences, length, dims) or (rows, dims)."""

    def __init__(self, x: Any, *, flat_only: bool = False) -> None:
        self.is_tensor = arrays.is_tensor(x)
        self._device = x.device if arrays.is_on_device(x) else None
        self.array = arrays.floats("x", x)
        shape = self.array.shape
        if len(shape) != 2 and (flat_only or len(shape) != 3):
            expected = "" if flat_only else "(sequences, length, dims) or "
            raise ValueError(f"x has shape {shape}; expected {expected}(rows, dims)")
        self.dims = shape[-1]
        if self.dims == 0:
            raise ValueError(f"x has shape {shape}, with no dims")
        self.rows = Selection.all(shape[:-1])
        self.threads = threads_for(self.is_tensor)

    def like(self, result: Array) -> Any:
        """`result` as the user gave `x`: an array, or a tensor on the same device."""
        if not self.is_tensor:
            return result
        tensor = arrays.to_tensor(result)
        return tensor if self._device is None else tensor.to(self._device)

    def require_dims(self, dims: int) -> None:
        if self.dims != dims:
            raise ValueError(f"x has {self.dims} dims; the fit had {dims}")


def as_sequences(array: Array) -> Array:
    """The kernels' view of a (rows, dims) or (sequences, length, dims) array."""
    return arrays.for_kernel(array[None] if array.ndim == 2 else array)


class Batch:
    """Activations with their row arguments, checked and flattened."""

    def __init__(
        self,
        x: Any,
        token_ids: ArrayLike | None,
        positions: ArrayLike | None,
        log_frequency: ArrayLike | None,
        covariates: ArrayLike | None,
        mask: ArrayLike | None,
        exclude: ArrayLike | None = None,
    ) -> None:
        self.x = Activations(x)
        rows = self.x.rows
        # `real` is the rows that are not padding, and `used` is the real rows that are not
        # excluded.
        self.real = rows if mask is None else rows.where(rows.booleans("mask", mask))
        self.used = self.real
        if exclude is not None:
            self.used = self.real.where(~self.real.booleans("exclude", exclude))

        if token_ids is not None and log_frequency is not None:
            raise ValueError("give token_ids or log_frequency, not both")
        self.token_ids = self.log_frequency = self.covariates = None
        if token_ids is not None:
            self.token_ids = self.used.naturals("token_ids", token_ids, np.iinfo(np.int64).max)
        if log_frequency is not None:
            self.log_frequency = self.used.log_frequency(log_frequency)
        if covariates is not None:
            self.covariates = _covariates(covariates, rows.shape)
        self.positions = (
            counted_positions(self.real) if positions is None else self.real.positions(positions)
        )
        self.positions_are_assumed = positions is None and self.positions is not None

    @property
    def has_frequency(self) -> bool:
        return self.token_ids is not None or self.log_frequency is not None

    def without(self, flags: Array) -> Self:
        """A copy of the batch that also excludes the rows on which the flat `flags` are True."""
        return self.using(self.used.where(~flags))

    def using(self, rows: Selection) -> Self:
        """A copy of the batch that uses only `rows`, which are among those that this one uses."""
        batch = copy.copy(self)
        batch.used = rows
        return batch

    def require_positions(self, purpose: str) -> Array:
        if self.positions is None:
            raise ValueError(
                f"positions is missing, and is needed for {purpose}: pass it with (rows, dims) "
                "activations, or pass x as (sequences, length, dims)"
            )
        return self.positions


def counted_positions(real: Selection) -> Array | None:
    """Positions along each sequence, with padding left out of the count."""
    if len(real.shape) == 1:
        return None
    if real.flags is None:
        return np.tile(np.arange(real.shape[1], dtype=np.int64), real.shape[0])
    counts: Array = real.flags.reshape(real.shape).cumsum(axis=1, dtype=np.int64) - 1
    return counts.reshape(-1)


def _covariates(value: ArrayLike, shape: tuple[int, ...]) -> Array:
    array = arrays.numbers("covariates", value)
    if array.shape == shape:
        array = array[..., None]
    if array.shape[:-1] != shape:
        sizes = ", ".join(map(str, shape))
        raise ValueError(f"covariates has shape {array.shape}; expected ({sizes}, columns)")
    return as_sequences(array)
