"""What the shared suite cannot see of the Triton backend: its machine code, plans and launches."""

import functools
import json
import math
import os
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.checks import assert_near, assert_parity, leaves
from vortex_rs import _native
from vortex_rs.torch import selective_scan
from vortex_rs.torch._ops.scan.cases import draw

pytest.importorskip("triton")
from triton.runtime import interpreter

from vortex_rs.torch._backends.triton import launch
from vortex_rs.torch._ops.scan.triton import sequence as scan

pytestmark = pytest.mark.parametrize("kernel", ["triton"], indirect=True)
cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


# Each call takes about 20 s to compile, so the older card gets only enough to reach every kernel.
@pytest.mark.parametrize(
    "words",
    [["--arch=80", "long", "time-contiguous, odd length", "step"], []],
    ids=["sm80", "sm90"],
)
def test_every_kernel_compiles_without_spills(kernel, words):
    done = subprocess.run(
        [sys.executable, "-m", "benches.triton_compile", *words],
        cwd=Path(__file__).parents[3],
        env=os.environ | {"TRITON_INTERPRET": "0"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    rows = [json.loads(line) for line in done.stdout.splitlines()]
    assert len({row["kernel"] for row in rows}) == 7
    # Shared memory would mean that a tile is not loaded along its contiguous axis.
    aligned = [row for row in rows if row["call"] in ("wide", "long", "time-contiguous")]
    assert [row for row in aligned if "scan" in row["kernel"] and row["shared_bytes"]] == []
    spilled = [row for row in rows if row["spilled_bytes"]]
    if version("triton").startswith("3.6.") and {row["spilled_bytes"] for row in spilled} == {8}:
        pytest.xfail("Triton 3.6 spills two registers of the widest kernels")
    assert spilled == []


def test_time_is_split_only_when_the_card_would_idle(kernel, monkeypatch):
    monkeypatch.setattr(launch, "processors", lambda _: 132)
    assert scan._span(8 * 8192 // 32, 2048, None) == 2048 // 64
    assert scan._span(2048 // 32, 32768, None) == 32768 // 64 // 32


def test_a_backward_pass_in_several_launches(kernel, monkeypatch):
    monkeypatch.setattr(scan, "_WAVE", 3)
    assert_parity(kernel, draw((2, 6, 40), 3))


def slowly_decaying(length, dim, n, fastest):
    """Rates from -1e-5 to `fastest`, spread evenly by their logarithms."""
    rates = -torch.logspace(-5, math.log10(-fastest), dim)
    return draw((1, length, dim), n) | {"A": rates[:, None].expand(dim, n).clone()}


def test_a_biased_exp2_does_not_add_up_in_a_slow_state(kernel, monkeypatch):
    """The bias is a few times a GPU's, so that 256 steps are enough to pass the limit."""
    if not kernel.interpreted:
        pytest.skip("only the interpreter's exp2 can be replaced")
    builder = interpreter.interpreter_builder
    biased = functools.partial(builder.unary_op, op=lambda x: np.exp2(x) * np.float32(1 - 4e-7))
    monkeypatch.setattr(builder, "create_exp2", biased)
    assert_parity(kernel, slowly_decaying(256, 8, 1, -1e-3))


@cuda
@pytest.mark.parametrize("segments", ["1", "32"])
def test_a_state_that_remembers_32768_steps(kernel, monkeypatch, segments):
    monkeypatch.setenv("VORTEX_RS_SEGMENTS", segments)
    arguments = slowly_decaying(32768, 32, 16, -0.1)
    exact = {name: x.double() if torch.is_tensor(x) else x for name, x in arguments.items()}

    def results(scan, arguments):
        inputs = leaves(arguments)
        y, state = scan(**arguments)
        return y, state, *torch.autograd.grad(y.sum() + state.sum(), inputs)

    for pair in zip(results(kernel.scan, arguments), results(selective_scan, exact), strict=True):
        assert_near(*pair)


def test_the_extension_is_not_called(kernel, monkeypatch):
    for name in dir(_native):
        if callable(getattr(_native, name)) and not name.startswith("__"):
            monkeypatch.delattr(_native, name)
    layer = kernel.layer(6, 3)
    layer(kernel.put(torch.randn(1, 5, 6))).sum().backward()
    assert layer.A_log.grad.any()


def test_float64_is_refused(kernel):
    arguments = kernel.put(draw((1, 3, 2), 2, dtype=torch.float64))
    with pytest.raises(ValueError, match="'triton' cannot run: it has no float64"):
        kernel.scan(**arguments)


@cuda
def test_a_step_is_captured_in_a_graph_without_synchronising(kernel):
    layer, x = kernel.layer(64), torch.randn(2, 64, device="cuda")
    with torch.no_grad():
        state = layer.step(x)[1]
        layer.step(x, state)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            y, _ = layer.step(x, state)
        x.normal_()
        graph.replay()
        assert_near(y, layer.step(x, state)[0])


@cuda
def test_the_tensors_device_and_the_current_stream_are_used(kernel):
    device = torch.device("cuda", torch.cuda.device_count() - 1)
    arguments = {k: x.to(device) if torch.is_tensor(x) else x for k, x in draw().items()}
    want, u = selective_scan(**arguments)[0], torch.zeros_like(arguments["u"])
    torch.cuda.synchronize(device)
    with torch.cuda.stream(torch.cuda.Stream(device)):
        torch.cuda._sleep(10**8)
        y, _ = selective_scan(**arguments | {"u": u.copy_(arguments["u"])})
    torch.cuda.synchronize(device)
    assert torch.equal(y, want)
