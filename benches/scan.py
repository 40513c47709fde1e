"""The scan's forward pass on the CPU."""

import functools
from collections.abc import Iterator

import torch

import vortex_rs as vx
from benches import peers
from benches.harness import THREADS, Call, Result, instruction_set, race, times
from benches.peers import Inputs, scan_inputs
from vortex_rs import _native, mamba

BATCH, LENGTH, DIM, N = 1, 2048, 1536, 16
SERIES = ("u", "delta", "z", "B", "C")
# The exp floor works on this many values at a time: 512 kB a thread, in and out.
CACHED = 1 << 17


def exp_floor() -> Call:
    x, out = -torch.rand(CACHED), torch.empty(CACHED)
    return lambda: [torch.exp(x, out=out) for _ in range(BATCH * LENGTH * DIM * N // CACHED)]


def on_one_thread(inputs: Inputs) -> None:
    vx.set_num_threads(1)
    peers.ours(inputs)
    vx.set_num_threads(THREADS)


def with_avx2(inputs: Inputs) -> None:
    with instruction_set("avx2"):
        peers.ours(inputs)


def against_peers(inputs: Inputs) -> Iterator[Result]:
    compiled = functools.partial(peers.torch_loop, step=torch.compile(peers.step))
    scans = {
        "ours": peers.ours,
        "torch loop": peers.torch_loop,
        "compiled step": compiled,
        "numba": peers.numba_scan,
        "mambapy": peers.mambapy_scan,
    }
    for scan in scans.values():
        torch.testing.assert_close(scan(inputs), peers.ours(inputs), atol=1e-2, rtol=1e-4)
    calls = {name: functools.partial(scan, inputs) for name, scan in scans.items()}
    took = race(calls | {"exp": exp_floor()})
    best = min(("compiled step", "numba", "mambapy"), key=took.__getitem__)
    yield times("scan forward / `torch.exp` alone", took["ours"], took["exp"], at_most=1.25)
    yield times("torch loop / scan forward", took["torch loop"], took["ours"], at_least=40)
    yield times(f"best other ({best}) / scan forward", took[best], took["ours"], at_least=15)


def against_itself(inputs: Inputs) -> Iterator[Result]:
    # One impulse, and then states that decay through the denormal range for most of the length.
    impulse = inputs["u"] * (torch.arange(LENGTH) == 0)[:, None] * 1e-30
    variants = {
        "n 32": (2, scan_inputs(BATCH, LENGTH, DIM, 2 * N)),
        "batch 8": (8, scan_inputs(8 * BATCH, LENGTH, DIM, N)),
        "10× the length": (10, scan_inputs(BATCH, 10 * LENGTH, DIM, N)),
        "bfloat16": (1, inputs | {name: inputs[name].bfloat16() for name in SERIES}),
        "decaying states": (1, inputs | {"u": impulse, "A": torch.full((DIM, N), -0.02)}),
    }
    by_time = inputs | {name: inputs[name].mT.contiguous() for name in SERIES}
    took = race(
        {name: functools.partial(peers.ours, each) for name, (_, each) in variants.items()}
        | {
            "ours": lambda: peers.ours(inputs),
            "by time": lambda: mamba.selective_scan_fn(**by_time, delta_softplus=True),
            "one": lambda: on_one_thread(inputs),
        }
        | ({"avx2": lambda: with_avx2(inputs)} if _native.isa() == "avx512" else {}),
        rounds=7,
    )
    for name, (work, _) in variants.items():
        yield times(
            f"scan per update, {name} / plain", took[name] / work, took["ours"], at_most=1.2
        )
    yield times("scan, time-contiguous / plain", took["by time"], took["ours"], at_most=1.5)
    if "avx2" in took:
        yield times("scan, AVX2 / AVX-512", took["avx2"], took["ours"], at_most=2)
    yield times("scan, 1 thread / 2 threads", took["one"], took["ours"], at_least=1.7)


def after_a_product(length: int) -> Result:
    """As a layer calls it: torch's threads are still spinning, waiting for more work."""
    inputs = scan_inputs(BATCH, length, DIM, N)
    x, weight = torch.randn(length, 64), torch.randn(64, DIM)
    calls: dict[str, Call] = dict.fromkeys(("alone", "after"), lambda: peers.ours(inputs))
    took = race(calls, rounds=9, before={"after": lambda: x @ weight})
    work = f"scan after a product / alone, length {length:,}"
    return times(work, took["after"], took["alone"], at_most=1.15)


def run() -> Iterator[Result]:
    inputs = scan_inputs(BATCH, LENGTH, DIM, N)
    yield from against_peers(inputs)
    yield from against_itself(inputs)
    yield from map(after_a_product, (LENGTH, LENGTH // 8))
