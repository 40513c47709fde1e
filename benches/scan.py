"""The scan's forward pass on the CPU."""

from collections.abc import Iterator

import torch

import vortex_rs as vx
from benches.harness import Call, Result, race, times
from benches.peers import Inputs, scan_inputs, torch_loop

BATCH, LENGTH, DIM, N = 1, 2048, 1536, 16


def ours(inputs: Inputs) -> Call:
    return lambda: vx.selective_scan(**inputs, delta_softplus=True)[0]


def run() -> Iterator[Result]:
    inputs = scan_inputs(BATCH, LENGTH, DIM, N)
    torch.testing.assert_close(
        torch.from_numpy(ours(inputs)()), torch_loop(inputs), atol=1e-2, rtol=1e-4
    )
    took = race({"ours": ours(inputs), "loop": lambda: torch_loop(inputs)})
    yield times("torch loop / scan forward", took["loop"], took["ours"], at_least=40)
