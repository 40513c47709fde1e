"""The two limits on any kernel: the processor's multiply-adds, and one pass through memory."""

import ctypes
import functools
import subprocess
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch

from benches.harness import THREADS, Call

# Enough that starting the threads does not count. Scale the time to the count that is wanted.
MULTIPLY_ADDS = 10**9
_pool = ThreadPoolExecutor(THREADS)


@functools.cache
def _loop() -> Callable[[int, float], float]:
    with tempfile.TemporaryDirectory() as folder:
        source, library = Path(__file__).with_name("peak.c"), f"{folder}/peak.so"
        options = ["-O2", "-march=native", "-ffp-contract=fast", "-shared", "-fPIC"]
        subprocess.run(["cc", *options, source, "-o", library], check=True)
        function = ctypes.CDLL(library).multiply_add
    function.argtypes = ctypes.c_long, ctypes.c_float
    return function


def multiply_adds() -> None:
    """Makes `MULTIPLY_ADDS` of them as quickly as the threads can."""
    list(_pool.map(_loop(), [MULTIPLY_ADDS // THREADS] * THREADS, [0.5] * THREADS))


def one_pass(*series: torch.Tensor) -> Call:
    """Reads one to three float32 tensors of one size, and fills a new one.

    The new one is NumPy's, whose allocator asks for huge pages. torch's operators use every thread.
    """
    flat = [each.view(-1) for each in series]
    operator = (torch.neg, torch.add, torch.addcmul)[len(flat) - 1]
    return lambda: operator(*flat, out=torch.from_numpy(np.empty(len(flat[0]), np.float32)))
