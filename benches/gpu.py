"""The scans on a GPU. The selective one is in bfloat16 with n 16, with budgets for an H100."""

import importlib.util
from collections.abc import Iterator
from functools import partial

import torch
from triton.testing import do_bench

from benches import peers
from benches.harness import Call, Result, times
from benches.peers import SERIES, Inputs, N, scan_inputs, ssd_inputs, with_backward
from vortex_rs import mamba
from vortex_rs.torch import ssd_scan

# A shape, with its budgets in seconds for the forward pass and for both passes.
SHAPES = [((8, 2048, 8192), 1.2e-3, 5e-3), ((1, 32768, 2048), 1.5e-3, None)]
EXPS_PER_PROCESSOR_AND_CYCLE = 16


def seconds(call: Call) -> float:
    return do_bench(call, return_mode="median") / 1e3


def exp_bound(updates: int) -> float:
    card = torch.cuda.get_device_properties()
    return updates / (
        EXPS_PER_PROCESSOR_AND_CYCLE * card.multi_processor_count * card.clock_rate * 1e3
    )


def original(x: Inputs) -> torch.Tensor:
    from mamba_ssm import selective_scan_fn

    return selective_scan_fn(**x, delta_softplus=True)


def run() -> Iterator[Result]:
    yield from selective()
    yield from mamba2()


def mamba2() -> Iterator[Result]:
    """Against transformers' function, which without mamba_ssm is plain torch too."""
    from transformers.models.mamba2.modeling_mamba2 import mamba2_chunk_scan

    def ours(x: Inputs) -> torch.Tensor:
        return ssd_scan(**x, dt_softplus=True)[0]

    def theirs(x: Inputs) -> torch.Tensor:
        given = [x[name] for name in ("x", "dt", "A", "B", "C")]
        return mamba2_chunk_scan(*given, chunk_size=256, D=x["D"], dt_softplus=True)

    for shape in [(1, 2048, 24, 64), (4, 2048, 24, 64)]:
        x = ssd_inputs(shape, "cuda")
        took = (seconds(partial(scan, x)) for scan in (theirs, ours))
        yield times(f"transformers / `ssd_scan` forward, {shape}", *took)
        took = (seconds(with_backward(scan, x)) for scan in (theirs, ours))
        yield times(f"transformers / `ssd_scan` forward and backward, {shape}", *took)


def selective() -> Iterator[Result]:
    for shape, forward_budget, both_budget in SHAPES:
        x = scan_inputs(*shape, N, "cuda")
        x |= {name: x[name].bfloat16() for name in SERIES}
        by_time = x | {name: x[name].mT.contiguous() for name in SERIES}
        forward, both = seconds(partial(peers.ours, x)), seconds(with_backward(peers.ours, x))
        yield times(f"forward / budget, {shape}", forward, forward_budget, at_most=1)
        if both_budget is not None:
            yield times(f"forward and backward / budget, {shape}", both, both_budget, at_most=1)
        yield times(f"forward / exp bound, {shape}", forward, exp_bound(x["u"].numel() * N))
        yield times(
            f"torch loop / forward, {shape}", seconds(partial(peers.torch_loop, x)), forward
        )
        transposed = seconds(partial(mamba.selective_scan_fn, **by_time, delta_softplus=True))
        yield times(f"time-contiguous / plain, {shape}", transposed, forward, at_most=1.5)
        if importlib.util.find_spec("mamba_ssm") is not None:
            yield times(
                f"mamba_ssm / forward, {shape}", seconds(partial(original, by_time)), forward
            )
            theirs = seconds(with_backward(original, by_time))
            yield times(f"mamba_ssm / forward and backward, {shape}", theirs, both)
