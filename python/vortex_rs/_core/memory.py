"""Whether a strided array's memory is all there, and all its own. torch is never imported."""

from collections.abc import Sequence
from typing import Any


def check_storage(name: str, tensor: Any) -> None:
    """A tensor keeps its shape when its storage is freed or shrunk, as sharded training does, and
    torch itself then crashes.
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
    """The elements from the first to the last of a tensor that has some."""
    count = 1
    for axis, size in enumerate(shape):
        count += (size - 1) * strides[axis]
    return count


def overlaps_itself(shape: Sequence[int], strides: Sequence[int], itemsize: int = 1) -> bool:
    """False only if no two elements share memory. It is also true if the axes interleave, which no
    slicing or transposing brings about. `strides` are in the units of `itemsize`.
    """
    reach = itemsize
    for stride, size in sorted(zip(map(abs, strides), shape, strict=True)):
        if size > 1 and stride < reach:
            return 0 not in shape
        reach += stride * (size - 1)
    return False
