"""Subtracts or adds a prediction, into a new array or the user's `out`."""

from typing import Any, NamedTuple

import numpy as np

from vortex_rs import _native
from vortex_rs._core import arrays
from vortex_rs._core.arrays import Array
from vortex_rs._core.memory import check_storage, overlaps_itself
from vortex_rs._core.threads import Threads
from vortex_rs.atlas._design import Design, Given
from vortex_rs.atlas._rows import Activations, Selection, as_sequences


class Target(NamedTuple):
    """Where and how the extension writes."""

    out: Array
    threads: Threads
    # With a dry run first, nothing is written unless everything will be.
    dry_run: bool = False
    # If `out` has only a stretch of the rows: the number of its first.
    first_row: int | None = None


def apply(
    predictor: _native.Predictor,
    design: Design,
    x: Activations,
    rows: Selection,
    sign: float,
    out: Any = None,
) -> Any:
    """Adds `sign` times the prediction to `rows` of `x`, and passes the others through."""
    if arrays.is_tensor(out) and out.is_neg():
        # Such a view, as `z.conj().imag` is, stores minus its values.
        stored = _checked_out(out, x.array)
        result = apply(predictor, design, x, rows, sign, np.empty_like(stored))
        np.negative(result, out=stored)
        return _changed(out)
    if out is None:
        result = np.empty(x.array.shape, arrays.wide_dtype(x.array))
    else:
        result = _checked_out(out, x.array)
        for i, term in enumerate(design.dense):
            if isinstance(term, Given) and np.may_share_memory(term.columns, result):
                design.dense[i] = term._replace(columns=term.columns.copy())
    target = Target(as_sequences(result), x.threads, dry_run=out is not None)
    predictor.apply(as_sequences(x.array), design, rows.indices, sign, target)
    if out is None:
        return arrays.to_tensor(result) if x.is_tensor else result
    return _changed(out)


def _changed(out: Any) -> Any:
    if arrays.is_tensor(out):
        import torch

        # So that autograd refuses to use what was saved of the old values.
        torch.autograd.graph.increment_version(out)
    return out


def _checked_out(out: Any, x: Array) -> Array:
    """An array over the memory of `out`."""
    if not isinstance(out, np.ndarray) and not arrays.is_tensor(out):
        raise TypeError(f"out is a {type(out).__name__}; expected an array or a tensor")
    if getattr(out, "requires_grad", False):
        raise ValueError("out requires a gradient, which it would not get; pass out.detach()")
    if arrays.is_tensor(out) and out.is_neg():
        check_storage("out", out)
        out = out.new_empty(0).set_(
            out.untyped_storage(), out.storage_offset(), out.shape, out.stride()
        )
    array = arrays.to_numpy("out", out)
    if array.dtype not in arrays.FLOAT_DTYPES:
        raise TypeError(f"out has dtype {array.dtype}; expected {arrays.FLOAT_NAMES}")
    if array.shape != x.shape:
        raise ValueError(f"out has shape {array.shape}; expected that of x, {x.shape}")
    if not array.flags.writeable:
        raise ValueError("out is read-only")
    if overlaps_itself(array.shape, array.strides, array.itemsize):
        raise ValueError("out has elements that share memory, as an expanded view does")
    if _layout(array) != _layout(x) and np.shares_memory(array, x):
        raise ValueError("out overlaps x without being x itself")
    return array


def _axes(array: Array) -> list[tuple[int, int]]:
    """The stride and size of each axis along which there is more than one element."""
    return [axis for axis in zip(array.strides, array.shape, strict=True) if axis[1] > 1]


def _layout(array: Array) -> tuple[object, ...]:
    return array.ctypes.data, array.dtype, _axes(array)
