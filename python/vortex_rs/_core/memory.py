"""Checks that a strided array fits its storage and does not overlap itself, without torch."""

from collections.abc import Sequence
from typing import Any


def check_storage(name: str, tensor: Any) -> None:
    """Raises if the tensor's storage is too small for its shape and strides.

    A tensor keeps its shape when its storage is freed or shrunk, as sharded training does. Reading
    it would then crash the process, in torch's own operators too.
    """
    needed, found = tensor.nbytes, tensor.untyped_storage().nbytes()
    if needed and not tensor.is_contiguous():
        needed = span(tensor.shape, tensor.stride()) * tensor.itemsize
    if needed and (offset := tensor.storage_offset()):
        needed += offset * tensor.itemsize
    if needed > found:
        raise missing_storage(name, needed, found)


def missing_storage(name: str, needed: int, found: int) -> ValueError:
    return ValueError(
        f"{name} cannot be read: it needs {needed} bytes of storage and has {found}; "
        "was that freed or shrunk?"
    )


def span(shape: Sequence[int], strides: Sequence[int]) -> int:
    """The number of storage elements from a non-empty tensor's first element to its last."""
    count = 1
    for axis, size in enumerate(shape):
        count += (size - 1) * strides[axis]
    return count


def overlaps_itself(shape: Sequence[int], strides: Sequence[int], itemsize: int = 1) -> bool:
    """Whether two elements may share memory. `strides` and `itemsize` are in the same units.

    False is certain. The result is also True if the axes interleave without overlapping, which
    slicing and transposing never cause.
    """
    reach = itemsize
    for stride, size in sorted(zip(map(abs, strides), shape, strict=True)):
        if size > 1 and stride < reach:
            return 0 not in shape
        reach += stride * (size - 1)
    return False
