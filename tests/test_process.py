"""Imports, threads, forks and signals, each in a process of its own."""

import os
import subprocess
import sys

import pytest

import vortex_rs as vx

BOTH_JOBS = """
import numpy as np, vortex_rs as vx
x = np.random.default_rng(0).standard_normal((16, 256, 256), np.float32)
def both_jobs():
    y, _ = vx.selective_scan(x, x * x, -np.ones((256, 16)), x[..., :16], x[..., :16])
    return y.sum(), vx.fit_atlas(x).variance_absorbed
"""
posix = pytest.mark.skipif(os.name != "posix", reason="needs fork and timers")


def run(code, **environment):
    command = [sys.executable, "-c", code]
    done = subprocess.run(
        command, capture_output=True, text=True, timeout=200, env=os.environ | environment
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def test_both_jobs_run_without_importing_torch():
    assert run(BOTH_JOBS + "import sys; both_jobs(); print('torch' in sys.modules)") == "False"


@posix
def test_a_forked_child_does_not_hang():
    code = """
import multiprocessing
vx.set_num_threads(3)
parent = both_jobs()
with multiprocessing.get_context("fork").Pool(1) as pool:
    print(pool.apply_async(both_jobs).get(60) == parent == both_jobs())
"""
    assert run(BOTH_JOBS + code) == "True"


@posix
def test_a_signal_interrupts_a_scan_that_would_take_hours():
    code = """
import signal, numpy as np, vortex_rs as vx
u, B = (np.broadcast_to(np.float16(1), (1, 10**7, width)) for width in (256, 1024))
signal.signal(signal.SIGALRM, signal.default_int_handler)
signal.setitimer(signal.ITIMER_REAL, 0.3)
try:
    vx.selective_scan(u, u, -np.ones((256, 1024)), B, B)
except KeyboardInterrupt:
    print("interrupted")
"""
    assert run(code, VORTEX_RS_ISA="scalar") == "interrupted"


def test_thread_count():
    assert run("import vortex_rs; print(vortex_rs.get_num_threads())", OMP_NUM_THREADS="5") == "5"
    vx.set_num_threads(3)
    with pytest.raises(ValueError, match="n is 0"):
        vx.set_num_threads(0)
    assert vx.get_num_threads() == 3
