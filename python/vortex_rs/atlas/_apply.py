"""Adds an atlas's prediction to activations, or subtracts it, into a new array or `out`."""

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
    """Where the extension writes its result, and with which threads."""

    out: Array
    threads: Threads
    # If True, a first pass checks every row without writing, so a failure leaves `out` unchanged.
    dry_run: bool = False
    # If `out` holds only a chunk of consecutive rows: the number of the chunk's first row.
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
    if arrays.is_on_device(out):
        # A copy on the CPU is checked and filled like any other `out`.
        staged = _checked_out(out, x.array)
        return out.copy_(arrays.to_tensor(apply(predictor, design, x, rows, sign, staged)))
    if arrays.is_tensor(out) and out.is_neg():
        # A tensor with torch's negative bit set, such as `z.conj().imag`, stores its values
        # negated.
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
    return x.like(result) if out is None else _changed(out)


def _changed(out: Any) -> Any:
    """Returns `out`, after telling autograd that it was written in place if it is a tensor."""
    if arrays.is_tensor(out):
        import torch

        torch.autograd.graph.increment_version(out)
    return out


def _checked_out(out: Any, x: Array) -> Array:
    """Checks the user's `out` against `x`, and returns a NumPy array over its memory."""
    if not isinstance(out, np.ndarray) and not arrays.is_tensor(out):
        raise TypeError(f"out is a {type(out).__name__}; expected an array or a tensor")
    if getattr(out, "requires_grad", False):
        raise ValueError("out requires a gradient, which it would not get; pass out.detach()")
    if arrays.is_tensor(out) and out.is_cpu and out.is_neg():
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
