"""How many threads the CPU kernels use."""

import functools
import os
import sys

from vortex_rs import _checks, _native

_MAX_THREADS = 1024
_chosen: int | None = None


def set_num_threads(n: int) -> None:
    """Sets the thread count of every CPU kernel, from 1 to 1,024. Results do not depend on it."""
    global _chosen
    _chosen = _checks.integer("n", n, 1, _MAX_THREADS)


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


def threads_for(is_torch: bool) -> int:
    if is_torch and _chosen is None:
        return int(sys.modules["torch"].get_num_threads())
    return get_num_threads()


@functools.cache
def _cpus(process: int) -> int:
    """Cached for each process, because finding a container's quota means reading files."""
    return _native.available_cpus()
