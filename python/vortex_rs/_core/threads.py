"""Which threads the CPU kernels use, and how many."""

import ctypes
import functools
import os
import sys
from pathlib import Path
from typing import NamedTuple

from vortex_rs import _native
from vortex_rs._core import checks

_MAX_THREADS = 1024
# Linux marks a process that has forked and not yet started another program.
_PF_FORKNOEXEC = 0x40
_chosen: int | None = None
_has_forked = False


class Threads(NamedTuple):
    size: int
    # The address of torch's `torch_parallel_for`, or None for the extension's own pool.
    parallel_for: int | None = None


def set_num_threads(n: int) -> None:
    """Sets the thread count of every CPU kernel, from 1 to 1,024. Results do not depend on it."""
    global _chosen
    _chosen = checks.integer("n", n, 1, _MAX_THREADS)


def get_num_threads() -> int:
    """The count from `set_num_threads`, else `OMP_NUM_THREADS`, else the CPUs available.

    Until a count is set, calls on torch tensors follow `torch.get_num_threads()` instead.
    """
    if _chosen is not None:
        return _chosen
    # The variable may list a count for each level of nesting.
    outermost = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    requested = int(outermost) if outermost.isdecimal() else 0
    return min(requested or _cpus(os.getpid()), _MAX_THREADS)


def threads_for(is_torch: bool) -> Threads:
    """Calls on tensors share torch's threads, if it has enough of them."""
    if not is_torch:
        return Threads(get_num_threads())
    available = sys.modules["torch"].get_num_threads()
    count = _chosen or available
    return Threads(count, _parallel_for() if count <= available and not _has_forked else None)


@functools.cache
def _parallel_for() -> int | None:
    if _was_forked_before_import():
        return None
    try:
        # A lookup in a loaded module also searches the libraries that it links to.
        symbol = ctypes.CDLL(sys.modules["torch"]._C.__file__).torch_parallel_for
    except (OSError, AttributeError):
        return None
    return ctypes.cast(symbol, ctypes.c_void_p).value


def _was_forked_before_import() -> bool:
    try:
        flags = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6]
    except OSError:
        return False
    return bool(int(flags) & _PF_FORKNOEXEC)


def _note_fork() -> None:
    """Stops a forked child from borrowing torch's threads.

    Threads do not survive a fork, and OpenMP, which runs torch's, would wait for them for ever.
    """
    global _has_forked
    _has_forked = True


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)


@functools.cache
def _cpus(process: int) -> int:
    """The number of available CPUs. It is cached by process id, as finding a quota reads files."""
    return _native.available_cpus()
