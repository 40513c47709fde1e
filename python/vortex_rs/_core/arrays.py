"""Views users' arrays and tensors as NumPy arrays. Only those on another device are copied."""

import functools
import sys
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from numpy.ma import MaskedArray
from numpy.typing import NDArray

from vortex_rs._core.memory import missing_storage, span

Array = NDArray[Any]

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
FLOAT_DTYPES = (np.dtype(np.float16), BFLOAT16, np.dtype(np.float32), np.dtype(np.float64))
FLOAT_NAMES = "float16, bfloat16, float32 or float64"


class Entry(NamedTuple):
    """The shape and dtype of an array in a file."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]


def is_tensor(value: object) -> bool:
    """Whether `value` is a torch tensor. If torch has not been imported, it cannot be one."""
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def is_on_device(value: Any) -> bool:
    """Whether `value` is a tensor on a device other than the CPU."""
    return is_tensor(value) and not value.is_cpu


def is_differentiated(*values: object) -> bool:
    """Whether any of these is a tensor whose derivative torch is following, in either mode."""
    tensors: list[Any] = [value for value in values if is_tensor(value)]
    if not tensors:
        return False
    torch = sys.modules["torch"]
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
        return True
    return any(torch.autograd.forward_ad.unpack_dual(t).tangent is not None for t in tensors)


def to_numpy(name: str, value: Any) -> Array:
    if isinstance(value, MaskedArray):
        raise TypeError(f"{name} is a masked array, whose mask would be ignored; pass plain data")
    if is_on_device(value):
        if value.is_meta:
            raise ValueError(f"{name} is on device meta, so it has no values")
        value = value.detach().cpu()
    if is_tensor(value):
        return _from_tensor(name, value)
    if _holds_tensors(value):
        value = [to_numpy(name, item) for item in value]
    try:
        return np.asarray(value)
    except (ValueError, TypeError, RuntimeError) as error:
        raise TypeError(f"{name} cannot be read as an array: {error}") from error


def _holds_tensors(value: Any) -> bool:
    is_list = isinstance(value, list | tuple) and len(value) > 0
    return is_list and (is_tensor(value[0]) or _holds_tensors(value[0]))


class _Storage:
    """Exposes a torch storage to NumPy as bytes.

    `Tensor.numpy` would make the storage permanently unresizable, which breaks sharded training.
    The price is that an array over this is invalid once the storage is resized, so do not keep such
    an array of a user's tensor after the call.
    """

    def __init__(self, storage: Any) -> None:
        self._storage, start = storage, storage.data_ptr()
        self.size = storage.nbytes() if start and storage.device.type == "cpu" else 0
        self.__array_interface__ = {"version": 3, "typestr": "|u1", "shape": (self.size,)}
        self.__array_interface__["data"] = (start, False)


def _from_tensor(name: str, tensor: Any) -> Array:
    try:
        if type(tensor).__torch_dispatch__ is not sys.modules["torch"].Tensor.__torch_dispatch__:
            raise TypeError(f"a {type(tensor).__name__} has no memory of its own")
        dtype, shape, strides = _numpy_dtype(tensor.dtype), tuple(tensor.shape), tensor.stride()
        offset, storage = tensor.storage_offset(), _Storage(tensor.untyped_storage())
    except (TypeError, RuntimeError) as error:
        raise TypeError(f"{name} cannot be read as an array: {error}") from error
    if 0 in shape:
        return np.empty(shape, dtype)
    size = dtype.itemsize
    if (needed := (offset + span(shape, strides)) * size) > storage.size:
        raise missing_storage(name, needed, storage.size)
    steps = [
        stride * size if count > 1 else 0 for count, stride in zip(shape, strides, strict=True)
    ]
    array = np.ndarray(shape, dtype, np.asarray(storage), offset * size, steps)
    array = np.conjugate(array) if tensor.is_conj() else array
    return np.asarray(np.negative(array) if tensor.is_neg() else array)


@functools.cache
def _numpy_dtype(dtype: Any) -> Any:
    torch = sys.modules["torch"]
    if dtype == torch.bfloat16:
        return BFLOAT16
    return torch.empty(0, dtype=dtype, device="cpu").numpy().dtype


def to_tensor(array: Array) -> Any:
    torch = sys.modules["torch"]
    if array.dtype == BFLOAT16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def in_native_order(array: Array) -> Array:
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def floats(name: str, value: Any) -> Array:
    """`value` as an array in native byte order. Raises unless it has one of `FLOAT_DTYPES`."""
    array = in_native_order(to_numpy(name, value))
    if array.dtype not in FLOAT_DTYPES:
        raise TypeError(f"{name} has dtype {array.dtype}; expected {FLOAT_NAMES}")
    return array


def numbers(name: str, value: Any) -> Array:
    """Like `floats`, but integers and booleans are converted to float64."""
    array = to_numpy(name, value)
    return array.astype(np.float64) if array.dtype.kind in "biu" else floats(name, array)


def dense(array: Array, dtype: type[np.generic]) -> Array:
    """`array` with this dtype, aligned and in C order. It is copied only if necessary."""
    return np.require(array, dtype, ("C_CONTIGUOUS", "ALIGNED", "ENSUREARRAY"))


def for_kernel(array: Array) -> Array:
    """The extension takes bfloat16 as uint16."""
    return array.view(np.uint16) if array.dtype == BFLOAT16 else array


def wide_dtype(array: Array) -> type[np.floating[Any]]:
    """The dtype of states and residuals computed from `array`."""
    return np.float64 if array.dtype == np.float64 else np.float32


def as_bytes(array: Array) -> memoryview:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
