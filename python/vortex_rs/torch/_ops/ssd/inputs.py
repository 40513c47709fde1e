"""The inputs, results and shape rules of Mamba-2's scan."""

import math
from typing import Annotated, Any, NamedTuple

import torch
from torch import Tensor

from vortex_rs._core.shapes import check_n
from vortex_rs.torch._ops.framework.checks import INTEGERS, state_dtype
from vortex_rs.torch._ops.framework.fields import BOOLS
from vortex_rs.torch._ops.scan.inputs import ScanStepInputs


class SsdInputs(NamedTuple):
    x: Annotated[Tensor, "batch length heads head_dim"]
    dt: Annotated[Tensor, "batch length heads"]
    A: Annotated[Tensor, "heads"]
    B: Annotated[Tensor, "batch length groups n"]
    C: Annotated[Tensor, "batch length groups n"]
    D: Annotated[Tensor | None, "heads head_dim"] = None
    z: Annotated[Tensor | None, "batch length heads head_dim"] = None
    dt_bias: Annotated[Tensor | None, "heads"] = None
    initial_state: Annotated[Tensor | None, "batch heads head_dim n"] = None
    reset: Annotated[Tensor | None, "batch length", BOOLS] = None
    mask: Annotated[Tensor | None, "batch length", BOOLS] = None
    dt_softplus: bool = False
    dt_min: float = 0.0
    dt_max: float = math.inf


class SsdResults(NamedTuple):
    y: Annotated[Tensor, "batch length heads head_dim"]
    final_state: Annotated[Tensor, "batch heads head_dim n"]


class SsdStepInputs(NamedTuple):
    """As in mamba_ssm's decoding step, dt is not clamped."""

    x: Annotated[Tensor, "batch heads head_dim"]
    state: Annotated[Tensor, "slots heads head_dim n"]
    dt: Annotated[Tensor, "batch heads"]
    A: Annotated[Tensor, "heads"]
    B: Annotated[Tensor, "batch groups n"]
    C: Annotated[Tensor, "batch groups n"]
    D: Annotated[Tensor | None, "heads head_dim"] = None
    z: Annotated[Tensor | None, "batch heads head_dim"] = None
    dt_bias: Annotated[Tensor | None, "heads"] = None
    state_batch_indices: Annotated[Tensor | None, "batch", INTEGERS] = None
    dt_softplus: bool = False


class SsdStepResults(NamedTuple):
    y: Annotated[Tensor, "batch heads head_dim"]
    state: Annotated[Tensor, "slots heads head_dim n"]


def as_scan_step(x: SsdStepInputs) -> ScanStepInputs:
    """Expresses the step as a selective scan's, by expanding each head's parameters."""
    shape = x.state.shape[1:]
    expanded: dict[str, Any] = {
        "dt": x.dt.unsqueeze(2).expand(x.x.shape),
        "A": x.A.view(-1, 1, 1).expand(shape),
        "dt_bias": None if x.dt_bias is None else x.dt_bias.unsqueeze(1).expand(shape[:2]),
    }
    return ScanStepInputs(**x._asdict() | expanded)


def check(sizes: dict[str, int]) -> None:
    check_n(sizes["n"], "B")
    heads, groups = sizes["heads"], sizes["groups"]
    if groups == 0 or heads % groups != 0:
        raise ValueError(f"B has {groups} groups, which do not divide heads={heads}")


def allocate(x: SsdInputs) -> SsdResults:
    batch, _, heads, head_dim = x.x.shape
    state = x.x.new_empty((batch, heads, head_dim, x.B.shape[3]), dtype=state_dtype(x.x))
    return SsdResults(x.x.new_empty(x.x.shape), state)


def allocate_step(x: SsdStepInputs) -> SsdStepResults:
    return SsdStepResults(torch.empty_like(x.x), x.state)
