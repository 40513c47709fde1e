"""The convolution's inputs, results and shape rules.

The last tap of a weight is on the newest step. A state holds the last inputs, oldest first.
"""

from typing import Annotated, NamedTuple

import torch
from torch import Tensor

from vortex_rs.torch._ops.framework.checks import INTEGERS
from vortex_rs.torch._ops.framework.fields import BOOLS


class ConvInputs(NamedTuple):
    x: Annotated[Tensor, "batch length dim"]
    weight: Annotated[Tensor, "dim width"]
    bias: Annotated[Tensor | None, "dim"] = None
    initial_state: Annotated[Tensor | None, "batch dim width-1"] = None
    reset: Annotated[Tensor | None, "batch length", BOOLS] = None
    mask: Annotated[Tensor | None, "batch length", BOOLS] = None
    silu: bool = False


class ConvResults(NamedTuple):
    y: Annotated[Tensor, "batch length dim"]
    final_state: Annotated[Tensor, "batch dim width-1"]


class ConvStepInputs(NamedTuple):
    x: Annotated[Tensor, "batch length dim"]
    conv_state: Annotated[Tensor, "slots dim state_len"]
    weight: Annotated[Tensor, "dim width"]
    bias: Annotated[Tensor | None, "dim"] = None
    # Makes each state a ring, whose oldest input is at this index, modulo state_len.
    cache_seqlens: Annotated[Tensor | None, "batch", INTEGERS] = None
    conv_state_indices: Annotated[Tensor | None, "batch", INTEGERS] = None
    silu: bool = False


class ConvStepResults(NamedTuple):
    y: Annotated[Tensor, "batch length dim"]
    conv_state: Annotated[Tensor, "slots dim state_len"]


def check(sizes: dict[str, int]) -> None:
    history = sizes["width"] - 1
    if history < 0:
        raise ValueError("weight has width=0; expected at least 1")
    if (found := sizes.get("width-1", history)) != history:
        raise ValueError(f"initial_state has {found} steps; expected width-1={history}")


def check_step(sizes: dict[str, int]) -> None:
    check(sizes)
    if (kept := sizes["state_len"]) < (history := sizes["width"] - 1):
        raise ValueError(f"conv_state has state_len={kept}; expected at least width-1={history}")


def allocate(x: ConvInputs) -> ConvResults:
    dim, width = x.weight.shape
    return ConvResults(torch.empty_like(x.x), x.x.new_empty((x.x.shape[0], dim, width - 1)))


def allocate_step(x: ConvStepInputs) -> ConvStepResults:
    return ConvStepResults(torch.empty_like(x.x), x.conv_state)
