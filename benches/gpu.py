"""A first run on a GPU: parity, and the time of each scan. It compiles only the kernels it times.

The selective scan is in bfloat16 with n 16, with budgets for an H100.
"""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor
from triton.testing import do_bench

from benches import peers
from benches.harness import Call, Result, times
from benches.peers import SERIES, Inputs, N, scan_inputs, ssd_inputs, with_backward

DEVICE = "cuda"
WIDE, LONG = (8, 2048, 8192), (1, 32768, 2048)
SSD_SHAPES = [(1, 2048, 24, 64), (4, 2048, 24, 64)]
EXPS_PER_PROCESSOR_AND_CYCLE = 16
# As in `vortex-rs parity`.
LIMITS = {torch.bfloat16: 1.6e-2, torch.float32: 5e-5}
# The channels whose results are checked, from the end. They span two programs.
CHECKED = 48
Scan = Callable[[Inputs], Tensor]


def seconds(call: Call) -> float:
    return do_bench(call, return_mode="median") / 1e3


def exp_bound(updates: int) -> float:
    card = torch.cuda.get_device_properties()
    return updates / (
        EXPS_PER_PROCESSOR_AND_CYCLE * card.multi_processor_count * card.clock_rate * 1e3
    )


def inputs(shape: tuple[int, int, int]) -> Inputs:
    x = scan_inputs(*shape, N, DEVICE)
    return x | {name: x[name].bfloat16() for name in SERIES}


def by_time(x: Inputs) -> Inputs:
    return x | {name: x[name].mT.contiguous() for name in SERIES}


def results(scan: Scan, x: Inputs, grad_y: Tensor | None) -> Inputs:
    leaves = {name: each.detach().requires_grad_(grad_y is not None) for name, each in x.items()}
    y = scan(leaves)
    if grad_y is None:
        return {"y": y}
    gradients = torch.autograd.grad(y, list(leaves.values()), grad_y)
    return {"y": y.detach(), **dict(zip(leaves, gradients, strict=True))}


def parity(work: str, got: Inputs, want: Inputs) -> Result:
    """Each error is max|error| / max|reference|. A failure ends the run."""
    errors = {
        name: ((got[name].cpu() - each).abs().max() / each.abs().max()).item()
        for name, each in want.items()
    }
    limit = LIMITS[got["y"].dtype]
    if wrong := {name: error for name, error in errors.items() if not error <= limit}:
        raise SystemExit(f"{work} differs from float64 by more than {limit}: {wrong}")
    return Result(f"{work}: error against float64", max(errors.values()), "", at_most=limit)


def exact(x: Inputs) -> Inputs:
    """On the CPU, where the Rust kernels then compute in float64."""
    return {name: each.cpu().double() for name, each in x.items()}


def check_selective(work: str, x: Inputs, trains: bool, is_by_time: bool = False) -> Result:
    def some(tensors: Inputs) -> Inputs:
        axes = {"A": 0, "D": 0, "B": None, "C": None}
        return {
            name: each
            if (axis := axes.get(name, 2)) is None
            else each.narrow(axis, -CHECKED, CHECKED)
            for name, each in tensors.items()
        }

    # The other channels then add nothing to the gradients of B and C.
    grad_y = torch.zeros_like(x["u"])
    grad_y[..., -CHECKED:].normal_()
    if is_by_time:
        got = results(peers.ours_by_time, by_time(x), grad_y.mT.contiguous() if trains else None)
        got = {name: each.mT if each.ndim == 3 else each for name, each in got.items()}
    else:
        got = results(peers.ours, x, grad_y if trains else None)
    narrow = exact(some(x | {"y": grad_y}))
    grad_y = narrow.pop("y")
    return parity(work, some(got), results(peers.ours, narrow, grad_y if trains else None))


def selective() -> Iterator[Result]:
    x = inputs(WIDE)
    for layout, scan, given in (
        ("", peers.ours, x),
        (", time-contiguous", peers.ours_by_time, by_time(x)),
    ):
        work = f"{WIDE}{layout}"
        yield check_selective(work, x, trains=True, is_by_time=bool(layout))
        forward = seconds(partial(scan, given))
        yield times(f"{work}: forward / budget", forward, 1.2e-3, at_most=1)
        yield times(f"{work}: forward / exps alone", forward, exp_bound(x["u"].numel() * N))
        both = seconds(with_backward(scan, given))
        yield times(f"{work}: forward and backward / budget", both, 5e-3, at_most=1)
    x = inputs(LONG)
    yield check_selective(str(LONG), x, trains=False)
    forward = seconds(partial(peers.ours, x))
    yield times(f"{LONG}: forward / budget", forward, 1.5e-3, at_most=1)
    yield times(f"{LONG}: forward / exps alone", forward, exp_bound(x["u"].numel() * N))


def mamba2() -> Iterator[Result]:
    for shape in SSD_SHAPES:
        x, work = ssd_inputs(shape, DEVICE), f"`ssd_scan` {shape}"
        grad_y = torch.randn_like(x["x"])
        want = results(peers.ours_ssd, exact(x), grad_y.cpu().double())
        yield parity(work, results(peers.ours_ssd, x, grad_y), want)
        both, forward = map(seconds, (with_backward(peers.ours_ssd, x), partial(peers.ours_ssd, x)))
        yield times(f"{work}: forward and backward / forward", both, forward)


def run() -> Iterator[Result]:
    yield from selective()
    yield from mamba2()
