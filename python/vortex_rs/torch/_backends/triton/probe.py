"""Finds out whether Triton works here. It builds C code on first use, which needs a compiler."""

import torch
import triton

from vortex_rs.torch._backends.triton import launch


@triton.jit
def _nothing(unused: int) -> None:
    pass


def run(device: torch.device) -> None:
    launch.launch(_nothing, 1, device, 0)
