"""Imports, threads, forks and signals, each in a process of its own."""

import os
import subprocess
import sys

import pytest

import vortex_rs as vx
from vortex_rs import mamba

BOTH_JOBS = """
import numpy as np, vortex_rs as vx
x = np.random.default_rng(0).standard_normal((16, 256, 256), np.float32)
def both_jobs():
    y, _ = vx.selective_scan(x, x * x, -np.ones((256, 16)), x[..., :16], x[..., :16])
    return y.sum(), vx.fit_atlas(x).variance_absorbed
"""
ON_TENSORS = """
import os, pathlib, torch
torch.set_num_threads(2)
x, A = torch.rand(4, 256, 256), -torch.ones(256, 16)
def scan():
    from vortex_rs.torch import selective_scan
    return selective_scan(x, x, A, x[..., :16], x[..., :16])[0].numpy().sum()
def own_threads():
    names = pathlib.Path("/proc/self/task").glob("*/comm")
    return any(name.read_text().startswith("vortex-rs") for name in names)
"""
linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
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


@pytest.mark.slow
def test_a_star_import_needs_no_torch():
    assert run("from vortex_rs import *; import sys; print('torch' in sys.modules)") == "False"


def test_the_root_exports_accelerate():
    assert vx.accelerate is mamba.accelerate


@pytest.mark.slow
def test_numpy_knows_bfloat16_after_the_import():
    """Programs rely on this to read harvested shards with `safetensors.numpy`."""
    assert run("import numpy, vortex_rs; print(numpy.dtype('bfloat16').itemsize)") == "2"


@posix
@pytest.mark.slow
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
@pytest.mark.slow
def test_a_child_forked_during_updates_can_fit():
    code = """
import os, signal, threading
ids = np.arange(16 * 256).reshape(16, 256) % 999
fitter = vx.AtlasFitter(vx.AtlasConfig(2, 30.0, token_effects="all"), np.bincount(ids.ravel()))
want, done = fitter.update(x, ids).finish().n_rows, threading.Event()
def keep_updating():
    while not done.is_set():
        fitter.update(x, ids, mask=ids >= 0)
thread = threading.Thread(target=keep_updating)
thread.start()
statuses = []
for _ in range(25):
    if not (child := os.fork()):
        signal.alarm(30)
        vx.fit_atlas(x, ids, mask=ids >= 0)
        atlas = fitter.update(x, ids).finish()
        is_whole = abs(atlas.variance_absorbed - atlas.score(x, ids)) < 1e-9
        os._exit(0 if is_whole and atlas.n_rows % want == 0 else 1)
    statuses.append(os.waitpid(child, 0)[1])
    if statuses[-1]:
        break
done.set()
print(set(statuses))
"""
    assert run(BOTH_JOBS + code) == "{0}"


@posix
@pytest.mark.slow
def test_an_interrupted_update_is_taken_whole_or_not_at_all():
    code = """
import signal
ids = np.arange(16 * 256).reshape(16, 256) % 999
fitter = vx.AtlasFitter(vx.AtlasConfig(2, 30.0, token_effects="all"), np.bincount(ids.ravel()))
fitter.update(x, ids)
signal.signal(signal.SIGALRM, signal.default_int_handler)
for delay in np.linspace(0.002, 0.02, 40):
    try:
        signal.setitimer(signal.ITIMER_REAL, delay)
        while True:
            fitter.update(x, ids)
    except KeyboardInterrupt:
        pass
atlas = fitter.finish()
print(abs(atlas.variance_absorbed - atlas.score(x, ids)) < 1e-9)
"""
    assert run(BOTH_JOBS + code) == "True"


@posix
@pytest.mark.parametrize(
    "imports",
    [
        "from numpy import broadcast_to, float16, ones; from vortex_rs import selective_scan",
        "from torch import broadcast_to, float16, ones; from vortex_rs.torch import selective_scan",
    ],
    ids=["numpy", "torch"],
)
@pytest.mark.slow
def test_a_signal_interrupts_a_scan_that_would_take_hours(imports):
    code = """
import signal
u, B = (broadcast_to(ones(1, dtype=float16), (1, 10**7, width)) for width in (256, 1024))
signal.signal(signal.SIGALRM, signal.default_int_handler)
signal.setitimer(signal.ITIMER_REAL, 0.3)
try:
    selective_scan(u, u, -ones((256, 1024)), B, B)
except KeyboardInterrupt:
    print("interrupted")
"""
    assert run(imports + code, VORTEX_RS_ISA="scalar") == "interrupted"


@linux
@pytest.mark.slow
def test_tensors_use_torchs_threads_if_it_lends_enough():
    code = """
import vortex_rs as vx
want = scan()
print(own_threads())
vx.set_num_threads(3)
print(scan() == want, own_threads())
"""
    assert run(ON_TENSORS + code).split() == ["False", "True", "True"]


@linux
@pytest.mark.slow
def test_a_torch_that_lends_no_threads():
    code = """
import ctypes, vortex_rs.torch
ctypes.CDLL = lambda path: object()
got = scan()
torch.set_num_threads(1)
print(got == scan(), own_threads())
"""
    assert run(ON_TENSORS + code) == "True True"


@linux
@pytest.mark.parametrize("before", ["scan()", "x.exp()"])
@pytest.mark.slow
def test_a_child_forked_after_torch_used_its_threads(before):
    code = """
if not (child := os.fork()):
    import signal
    signal.alarm(60)
    print(scan(), flush=True)
    os._exit(0)
os.waitpid(child, 0)
print(scan())
"""
    in_child, in_parent = run(ON_TENSORS + before + code).split()
    assert in_child == in_parent


@pytest.mark.slow
def test_a_short_call_does_not_wait_for_a_long_one():
    code = """
import os, threading, time
u, B = (np.broadcast_to(np.float16(1), (1, 10**7, width)) for width in (256, 1024))
vx.set_num_threads(2)
arguments = (u, u, -np.ones((256, 1024)), B, B)
long = threading.Thread(target=vx.selective_scan, args=arguments, daemon=True)
long.start()
time.sleep(0.3)
both_jobs()
print(long.is_alive(), flush=True)
os._exit(0)
"""
    assert run(BOTH_JOBS + code, VORTEX_RS_ISA="scalar") == "True"


@pytest.mark.slow
def test_thread_count():
    assert run("import vortex_rs; print(vortex_rs.get_num_threads())", OMP_NUM_THREADS="5") == "5"
    vx.set_num_threads(3)
    with pytest.raises(ValueError, match="n is 0"):
        vx.set_num_threads(0)
    assert vx.get_num_threads() == 3
