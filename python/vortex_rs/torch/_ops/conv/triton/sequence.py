"""Launches the kernels over sequences."""

from typing import Any

import torch
import triton
from torch import Tensor

from vortex_rs.torch._backends.triton import launch as device
from vortex_rs.torch._backends.triton.launch import strided
from vortex_rs.torch._ops.conv.inputs import ConvInputs, ConvResults
from vortex_rs.torch._ops.conv.triton import kernels

# The steps and channels of a tile.
_STEPS, _CHANNELS = 32, 64


def forward(x: ConvInputs, results: ConvResults, checkpoints: None) -> None:
    length = x.x.shape[1]
    steps = 4 if length <= 4 else _STEPS
    tiles = max(1, triton.cdiv(length, steps))
    _launch(kernels.forward, x, steps, tiles, strided(results.y), strided(results.final_state))


def backward(x: ConvInputs, checkpoints: None, grad: ConvResults, out: ConvInputs) -> None:
    (batch, length, dim), width = x.x.shape, x.weight.shape[1]
    tiles = triton.cdiv(width - 1, _STEPS) + triton.cdiv(length, _STEPS)
    sums = x.x.new_empty((batch * tiles, width + 1, dim), dtype=torch.float32)
    tensors = map(strided, (grad.y, grad.final_state, out.x, out.initial_state))
    _launch(kernels.backward, x, _STEPS, tiles, *tensors, sums, **device.ALL_REGISTERS)
    total = sums.sum(0)
    for gradient, values in ((out.weight, total[:width].T), (out.bias, total[width])):
        if gradient is not None:
            gradient.copy_(values)


def _launch(kernel: Any, x: ConvInputs, steps: int, tiles: int, *args: Any, **options: Any) -> None:
    batch, length, dim = x.x.shape
    floats = map(strided, (x.x, x.weight[None], x.bias, x.initial_state))
    device.launch(
        kernel,
        batch * tiles * triton.cdiv(dim, _CHANNELS),
        x.x.device,
        kernels.Inputs._make([*floats, *_ranks(x), None]),
        *args,
        length,
        dim,
        tiles,
        SILU=x.silu,
        WIDTH=x.weight.shape[1],
        T=steps,
        D=_CHANNELS,
        num_warps=8,
        **options,
    )


def _ranks(x: ConvInputs) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    order = count = horizon = None
    if x.mask is not None:
        order = x.mask.to(torch.uint8).argsort(dim=1, descending=True, stable=True).contiguous()
        count = x.mask.sum(1)
    if x.reset is not None:
        reset = x.reset if order is None else x.reset.gather(1, order)
        ranks = torch.arange(reset.shape[1], device=reset.device)
        horizon = torch.where(reset, ranks, -x.weight.shape[1]).cummax(1).values.contiguous()
    return order, count, horizon
