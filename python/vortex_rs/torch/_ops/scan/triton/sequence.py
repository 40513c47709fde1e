"""Plans and launches the kernels over sequences, for as many states as fit in registers."""

import math
import os
from typing import Any

import torch
import triton
from torch import Tensor

from vortex_rs.torch._backends.triton import launch as device
from vortex_rs.torch._backends.triton.launch import strided
from vortex_rs.torch._ops.scan.inputs import ScanInputs
from vortex_rs.torch._ops.scan.triton import backward_kernel, forward_kernels, steps

# Steps between two checkpoints.
CHUNK = 64
# The most states of a channel that each pass holds in registers.
FORWARD_STATES, BACKWARD_STATES = 32, 16
_CHANNELS, _TILE = steps.CHANNELS.value, steps.TILE.value
# Programs for each multiprocessor. Below the first count time is split, aiming at the second.
# Splitting nearly doubles the exps, so it pays only when most schedulers would otherwise idle.
_TOO_FEW, _ENOUGH = 3, 16
# Backward programs in one launch, which bounds their scratch memory.
_WAVE = 4096
# The orders in which the backward pass holds a slice's states. `backward_kernel._fold` says why.
# Each order has its own copy of B and C, which the threads read through the cache.
_ORDERS = 2


class _Plan:
    """How one call is cut into programs, and the arguments that its kernels share."""

    def __init__(self, x: ScanInputs, orders: int) -> None:
        (self.batch, length, self.dim), self.n = x.u.shape, x.A.shape[1]
        self.groups = math.lcm(x.B.shape[2], x.C.shape[2])
        self.per_group = self.dim // self.groups
        self.blocks = self.groups * triton.cdiv(self.per_group, _CHANNELS)
        self.device, self.tiles = x.u.device, triton.cdiv(length, _TILE)
        span = _span(self.batch * self.blocks, length, self.device)
        self.segments = max(1, triton.cdiv(length, span * CHUNK))
        self.programs = self.batch * self.segments * self.blocks
        self.states = triton.next_power_of_2(self.n)
        per_slice = min(self.states, steps.SLICE.value)
        self.slices, orders = (self.states // per_slice, per_slice), min(orders, per_slice)

        reset = x.reset if x.reset is None or x.mask is None else x.reset & x.mask
        floats = map(strided, (x.u, x.delta, x.z, x.A[None], x.D, x.delta_bias))
        masks = (None if each is None else each.contiguous() for each in (x.mask, reset))
        self.inputs = steps.Inputs._make([*floats, self._pack(x, orders), *masks, None])
        self.shared = {
            "sizes": steps.Sizes(self.dim, self.per_group),
            "length": length,
            "span": span,
            "n": self.n,
            "one": 1,
            "SOFTPLUS": x.delta_softplus,
            "SCALE": x.scale_input,
            "N": self.states,
            "T": _TILE,
            "CHUNK": CHUNK,
            "ORDERS": orders,
        }

    def _pack(self, x: ScanInputs, orders: int) -> Tensor:
        """B and C as float32 (batch, groups, tiles, slices, 2, steps of a tile, orders · states of
        a slice), with zeros on masked and spare steps. Every thread reads all of B and C, so they
        are widened once, here, and what a slice needs for a tile is put together.
        """
        length, per_slice = x.u.shape[1], self.slices[1]
        both = self.floats(2, self.batch, self.tiles * _TILE, self.groups, self.states)
        if (both.shape[2], self.states) != (length, self.n):
            both.zero_()
        for wide, matrix in zip(both, (x.B, x.C), strict=True):
            by_group = wide[:, :length, :, : self.n].unflatten(2, (matrix.shape[2], -1))
            by_group.copy_(_where_real(matrix, x.mask)[:, :, :, None])
        both = both.view(2, self.batch, self.tiles, _TILE, self.groups, *self.slices)
        both = both.permute(1, 4, 2, 5, 0, 3, 6)
        if orders > 1:
            k = torch.arange(per_slice, device=self.device)
            both = both.index_select(-1, (k ^ k[:: per_slice // orders, None]).flatten())
        return both.contiguous()

    def floats(self, *shape: int) -> Tensor:
        return torch.empty(shape, dtype=torch.float32, device=self.device)

    def per_segment(self, n: int) -> Tensor:
        """(batch · segments, dim, n), with channels adjacent in memory."""
        return self.floats(self.batch * self.segments, n, self.dim).mT

    def launch(self, kernel: Any, programs: int, *args: Any) -> None:
        is_widest = kernel is backward_kernel.backward and self.states == BACKWARD_STATES
        options = self.shared | (device.THRIFTY if is_widest else device.ALL_REGISTERS)
        device.launch(kernel, programs, self.device, self.inputs, *args, **options, num_warps=1)

    def summaries(self, grad_y: Tensor | None) -> tuple[Any, ...] | None:
        if self.segments == 1:
            return None
        found = strided(self.floats(2 * self.batch * self.segments, self.n, self.dim).mT)
        sources = self.inputs.u if grad_y is None else strided(grad_y)
        self.launch(forward_kernels.summarise, self.programs, sources, grad_y is not None, found)
        return found


def _where_real(matrix: Tensor, mask: Tensor | None) -> Tensor:
    return matrix if mask is None else torch.where(mask[..., None, None], matrix, 0)


def _span(programs: int, length: int, on: torch.device) -> int:
    """The chunks in a segment."""
    processors, segments = device.processors(on), 1
    if forced := os.environ.get("VORTEX_RS_SEGMENTS"):
        if not forced.isdecimal() or int(forced) < 1:
            raise ValueError(f"VORTEX_RS_SEGMENTS is {forced!r}; expected a positive integer")
        segments = int(forced)
    elif programs < _TOO_FEW * processors and processors > 1:
        # Each segment goes through the summaries of all before it, so very many would not pay.
        segments = min(_ENOUGH * processors // programs, math.isqrt(length) + 1)
    return max(1, triton.cdiv(length, segments * CHUNK))


def forward(x: ScanInputs, y: Tensor, state: Tensor, checkpoints: Tensor | None) -> None:
    if state.numel() == 0:
        return
    plan = _Plan(x, orders=1)
    saved = None if checkpoints is None else checkpoints.flatten(0, 1).mT
    outputs = map(strided, (y, state, saved))
    plan.launch(
        forward_kernels.forward,
        plan.programs,
        strided(x.initial_state),
        plan.summaries(None),
        *outputs,
    )


def backward(
    x: ScanInputs, checkpoints: Tensor, grad_y: Tensor, grad_state: Tensor | None, out: ScanInputs
) -> None:
    if x.u.shape[0] * x.u.shape[2] == 0:
        for gradient in out:
            if isinstance(gradient, Tensor):
                gradient.zero_()
        return
    plan = _Plan(x, _ORDERS)
    totals = out.A, out.D, out.delta_bias
    parts = [
        None if each is None else plan.per_segment(each.numel() // plan.dim) for each in totals
    ]
    slices, per_slice = plan.slices
    by_block = plan.floats(plan.batch, plan.blocks, plan.tiles, slices, 2, per_slice, _TILE)
    series = out.u, out.delta, out.z, out.initial_state, *parts
    slots = backward_kernel.FIRST_TILE.value + CHUNK // _TILE
    arguments = (
        *map(strided, (checkpoints.flatten(0, 1).mT, grad_y, grad_state)),
        plan.summaries(grad_y),
        backward_kernel.Gradients._make([*map(strided, series), by_block, None]),
        plan.floats(min(plan.programs, _WAVE), slots, plan.states, _CHANNELS),
    )
    for first in range(0, plan.programs, _WAVE):
        programs = min(_WAVE, plan.programs - first)
        plan.launch(backward_kernel.backward, programs, *arguments, first, plan.blocks)

    for total, part in zip(totals, parts, strict=True):
        if total is not None and part is not None:
            total.copy_(part.sum(0).view_as(total))
    sums = by_block.unflatten(1, (plan.groups, -1)).sum(2)
    sums = sums.permute(4, 0, 2, 6, 1, 3, 5).flatten(5).flatten(2, 3)
    sums = sums[:, :, : x.u.shape[1], :, : plan.n]
    for by_group, total in zip(sums, (out.B, out.C), strict=True):
        total.copy_(_where_real(by_group.unflatten(2, (total.shape[2], -1)).sum(3), x.mask))
