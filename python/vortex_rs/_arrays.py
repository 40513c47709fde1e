"""Users' arrays and CPU tensors as NumPy arrays over the same memory."""

import sys
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
FLOAT_DTYPES = (np.dtype(np.float16), BFLOAT16, np.dtype(np.float32), np.dtype(np.float64))
FLOAT_NAMES = "float16, bfloat16, float32 or float64"


class Entry(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype[Any]


def is_tensor(value: object) -> bool:
    """Does not import torch: if nothing else has, `value` cannot be a tensor."""
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def to_numpy(name: str, value: Any) -> Array:
    if isinstance(value, np.ma.MaskedArray):
        raise TypeError(f"{name} is a masked array, whose mask would be ignored; pass plain data")
    if is_tensor(value) and value.device.type != "cpu":
        raise ValueError(f"{name} is on device {value.device}; move it to the CPU")
    try:
        if not is_tensor(value):
            return np.asarray(value)
        torch, tensor = sys.modules["torch"], value.detach().resolve_neg()
        if tensor.dtype == torch.bfloat16:
            return np.asarray(tensor.view(torch.int16).numpy().view(BFLOAT16))
        return np.asarray(tensor.numpy())
    except (ValueError, TypeError, RuntimeError) as error:
        raise TypeError(f"{name} cannot be read as an array: {error}") from error


def to_tensor(array: Array) -> Any:
    torch = sys.modules["torch"]
    if array.dtype == BFLOAT16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def in_native_order(array: Array) -> Array:
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def floats(name: str, value: Any) -> Array:
    """An array of one of the four float dtypes."""
    array = in_native_order(to_numpy(name, value))
    if array.dtype not in FLOAT_DTYPES:
        raise TypeError(f"{name} has dtype {array.dtype}; expected {FLOAT_NAMES}")
    return array


def numbers(name: str, value: Any) -> Array:
    """Like `floats`, but integers and booleans are converted to float64."""
    array = to_numpy(name, value)
    return array.astype(np.float64) if array.dtype.kind in "biu" else floats(name, array)


def dense(array: Array, dtype: type[np.generic]) -> Array:
    """Aligned and in C order, copied only if need be."""
    return np.require(array, dtype, ("C_CONTIGUOUS", "ALIGNED", "ENSUREARRAY"))


def for_kernel(array: Array) -> Array:
    """The extension takes bfloat16 as uint16."""
    return array.view(np.uint16) if array.dtype == BFLOAT16 else array


def wide_dtype(array: Array) -> type[np.floating[Any]]:
    """The dtype of states and residuals computed from `array`."""
    return np.float64 if array.dtype == np.float64 else np.float32


def as_bytes(array: Array) -> memoryview:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
