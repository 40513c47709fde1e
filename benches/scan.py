"""The selective scan on the CPU, against its limits and its peers."""

import functools
from collections.abc import Callable, Iterator

import torch

import vortex_rs as vx
from benches import peers
from benches.ggml import ssm_scan
from benches.harness import (
    THREADS,
    Call,
    Result,
    instruction_set,
    kept_for_backward,
    race,
    sizes,
    times,
)
from benches.limits import MULTIPLY_ADDS, multiply_adds, one_pass
from benches.peers import SERIES, Inputs, N, scan_inputs, with_backward
from vortex_rs import _native

BATCH, LENGTH, DIM = 1, 2048, 1536
MULTIPLY_ADDS_PER_UPDATE = 10


def vision_inputs() -> Inputs:
    """As VMamba calls it: four directions, each a group, with time contiguous and no gate."""
    torch.manual_seed(0)
    wide, narrow, each = (8, 384, 3136), (8, 4, 1, 3136), (384,)
    shapes = {"u": wide, "delta": wide, "B": narrow, "C": narrow, "D": each, "delta_bias": each}
    return {name: torch.randn(shape) for name, shape in shapes.items()} | {"A": -torch.rand(384, 1)}


def against_limits(
    name: str, scan: Callable[[Inputs], torch.Tensor], x: Inputs, target: float
) -> Iterator[Result]:
    calls = {
        "forward": functools.partial(scan, x),
        "both": with_backward(scan, x),
        "arithmetic": multiply_adds,
        "memory": one_pass(*(x[each] for each in ("u", "delta", "z") if each in x)),
    }
    took = race(calls, rounds=15)
    updates = x["u"].numel() * x["A"].shape[1]
    took["arithmetic"] *= updates * MULTIPLY_ADDS_PER_UPDATE / MULTIPLY_ADDS
    limit = max("arithmetic", "memory", key=took.__getitem__)
    yield times(f"{name}: forward / {limit}", took["forward"], took[limit], at_most=target)
    yield times(f"{name}: forward and backward / forward", took["both"], took["forward"], at_most=4)


def against_ggml(name: str, x: Inputs) -> Result:
    """ggml leaves D and the gate to other operators, whose time is not counted against it."""
    bare = {each: x[each] for each in ("u", "delta", "A", "B", "C")}
    B, C = x["B"][:, :, None], x["C"][:, :, None]
    with ssm_scan(x["u"][..., None], x["delta"], x["A"], B, C) as theirs:
        torch.testing.assert_close(theirs()[..., 0], peers.ours(bare), atol=1e-2, rtol=1e-4)
        took = race({"ggml": theirs, "ours": lambda: peers.ours(x)})
    return times(f"{name}: ggml / forward", took["ggml"], took["ours"])


def against_peers(inputs: Inputs) -> Iterator[Result]:
    compiled = functools.partial(peers.torch_loop, step=torch.compile(peers.step))
    scans: dict[str, Callable[[Inputs], torch.Tensor]] = {
        "a compiled torch step": compiled,
        "numba": peers.numba_scan,
        "mambapy": peers.mambapy_scan,
    }
    for scan in scans.values():
        torch.testing.assert_close(scan(inputs), peers.ours(inputs), atol=1e-2, rtol=1e-4)
    calls = {name: functools.partial(scan, inputs) for name, scan in scans.items()}
    took = race(calls | {"ours": lambda: peers.ours(inputs)})
    for name in scans:
        yield times(f"language: {name} / forward", took[name], took["ours"])

    short = scan_inputs(BATCH, 512, DIM, N)
    scans = {"ours": peers.ours, "a torch loop": peers.torch_loop, "mambapy": peers.mambapy_scan}
    took = race({name: with_backward(scan, short) for name, scan in scans.items()})
    for name in ("a torch loop", "mambapy"):
        yield times(f"{name} / ours, forward and backward, length 512", took[name], took["ours"])
    leaves = {name: tensor.detach().requires_grad_() for name, tensor in inputs.items()}
    kept = kept_for_backward(lambda: peers.ours(leaves), leaves.values())
    yield sizes("memory kept for backward / u", kept, inputs["u"].nbytes, at_most=1)


def on_one_thread(inputs: Inputs) -> None:
    vx.set_num_threads(1)
    peers.ours(inputs)
    vx.set_num_threads(THREADS)


def with_avx2(inputs: Inputs) -> None:
    with instruction_set("avx2"):
        peers.ours(inputs)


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
            "by time": lambda: peers.ours_by_time(by_time),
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
    plain = {
        "language": (inputs, 1.7),
        "genome": (scan_inputs(1, 65536, 64, N), 1.8),
        "time series": (scan_inputs(224, 12, 64, N), 2.5),
    }
    for name, (x, target) in plain.items():
        yield from against_limits(name, peers.ours, x, target)
    yield from against_limits("vision", peers.ours_by_time, vision_inputs(), 1.2)
    for name, (x, _) in plain.items():
        yield against_ggml(name, x)
    yield from against_peers(inputs)
    yield from against_itself(inputs)
    yield from map(after_a_product, (LENGTH, LENGTH // 8))
