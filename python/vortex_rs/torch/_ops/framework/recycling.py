"""Reuses the memory of large results that have been freed.

malloc gives such memory back to the operating system, which must then clear and map every page of
the next result. That can take as long as the kernel that fills it. The blocks that wait here are
marked as free, so Linux takes them back if memory runs short.
"""

import collections
import contextlib
import mmap
import sys
import weakref
from typing import Any

import numpy as np
import torch
from torch import Tensor

# The most bytes that wait to be reused.
MOST_KEPT = 1 << 30
# malloc itself reuses a smaller block, unless many are freed together.
LARGE = 1 << 25
_HUGE_PAGE = 1 << 21

# Oldest first. A finalizer can run in any thread at any time, so this has no lock, and changes only
# by single calls of its methods.
_waiting: collections.deque[mmap.mmap] = collections.deque()


def recycled(tensor: Any) -> Any:
    """A tensor like this new, dense and uninitialised one, in reused memory if it is large.

    The storage of such a tensor cannot be resized.
    """
    if type(tensor) is not Tensor or tensor.nbytes < LARGE or not tensor.is_cpu:
        return tensor
    flat = torch.from_numpy(recycled_bytes(tensor.nbytes)).view(tensor.dtype)
    return flat.as_strided(tensor.shape, tensor.stride()).detach()


def recycled_bytes(size: int) -> np.ndarray:
    """`size` uninitialised bytes."""
    if sys.platform != "linux" or not _HUGE_PAGE <= size <= MOST_KEPT:
        return np.empty(size, np.uint8)
    block = _take(size + -size % _HUGE_PAGE)
    found = np.frombuffer(block, np.uint8, size)
    weakref.finalize(found, _keep, block).atexit = False
    return found


def _take(size: int) -> mmap.mmap:
    for block in reversed(_waiting.copy()):
        if len(block) == size:
            with contextlib.suppress(ValueError, IndexError):  # Another thread was quicker.
                _waiting.remove(block)
                return block
    try:
        block = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    except OSError as error:
        _waiting.clear()
        raise MemoryError(f"cannot allocate {size} bytes for a result") from error
    with contextlib.suppress(OSError):  # Linux can be built without huge pages.
        block.madvise(mmap.MADV_HUGEPAGE)
    return block


def _keep(block: mmap.mmap) -> None:
    with contextlib.suppress(OSError, IndexError):
        block.madvise(mmap.MADV_FREE)
        _waiting.append(block)
        while sum(map(len, _waiting.copy())) > MOST_KEPT:
            _waiting.popleft()
