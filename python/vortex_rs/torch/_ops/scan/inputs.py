"""The scan's inputs, results and shape rules."""

from typing import Annotated, NamedTuple

import torch
from torch import Tensor

from vortex_rs._core.shapes import check_groups, check_n
from vortex_rs.torch._ops.framework.checks import INTEGERS, state_dtype
from vortex_rs.torch._ops.framework.fields import BOOLS


class ScanInputs(NamedTuple):
    u: Annotated[Tensor, "batch length dim"]
    delta: Annotated[Tensor, "batch length dim"]
    A: Annotated[Tensor, "dim n"]
    B: Annotated[Tensor, "batch length B_groups n"]
    C: Annotated[Tensor, "batch length C_groups n"]
    D: Annotated[Tensor | None, "dim"] = None
    z: Annotated[Tensor | None, "batch length dim"] = None
    delta_bias: Annotated[Tensor | None, "dim"] = None
    initial_state: Annotated[Tensor | None, "batch dim n"] = None
    reset: Annotated[Tensor | None, "batch length", BOOLS] = None
    mask: Annotated[Tensor | None, "batch length", BOOLS] = None
    delta_softplus: bool = False
    scale_input: bool = True


class ScanResults(NamedTuple):
    y: Annotated[Tensor, "batch length dim"]
    final_state: Annotated[Tensor, "batch dim n"]


class ScanStepInputs(NamedTuple):
    """Channel d of head h is channel `h · dim + d` of the scan. Heads are an axis of their own
    because Mamba-2 expands its parameters along `dim`, and flattening those would copy them.
    """

    x: Annotated[Tensor, "batch heads dim"]
    state: Annotated[Tensor, "slots heads dim n"]
    dt: Annotated[Tensor, "batch heads dim"]
    A: Annotated[Tensor, "heads dim n"]
    B: Annotated[Tensor, "batch B_groups n"]
    C: Annotated[Tensor, "batch C_groups n"]
    D: Annotated[Tensor | None, "heads dim"] = None
    z: Annotated[Tensor | None, "batch heads dim"] = None
    dt_bias: Annotated[Tensor | None, "heads dim"] = None
    state_batch_indices: Annotated[Tensor | None, "batch", INTEGERS] = None
    dt_softplus: bool = False


class ScanStepResults(NamedTuple):
    y: Annotated[Tensor, "batch heads dim"]
    state: Annotated[Tensor, "slots heads dim n"]


def check(sizes: dict[str, int]) -> None:
    check_n(sizes["n"])
    for name in "BC":
        check_groups(name, sizes[f"{name}_groups"], sizes.get("heads", 1) * sizes["dim"])


def allocate(x: ScanInputs) -> ScanResults:
    return ScanResults(torch.empty_like(x.u), _empty_state(x))


def allocate_as_mamba(x: ScanInputs) -> ScanResults:
    return ScanResults(_empty_as_mamba(x), _empty_state(x))


def in_mamba_layout(y: Tensor, x: ScanInputs) -> Tensor:
    """Gives y the strides that mamba_ssm would. Copying y into `_empty_as_mamba` would be simpler,
    but `vmap` does not allow that.
    """
    strides = _empty_as_mamba(x).stride()
    order = sorted(range(3), key=lambda axis: -strides[axis])
    return y.permute(order).contiguous().permute([order.index(axis) for axis in range(3)])


def _empty_as_mamba(x: ScanInputs) -> Tensor:
    """mamba_ssm makes z (or without z, delta) time-contiguous, and gives y the same layout."""
    like = (x.delta if x.z is None else x.z).mT
    layout = torch.preserve_format if like.stride(-1) == 1 else torch.contiguous_format
    return torch.empty_like(like, dtype=x.u.dtype, memory_format=layout).mT


def _empty_state(x: ScanInputs) -> Tensor:
    return x.u.new_empty((x.u.shape[0], *x.A.shape), dtype=state_dtype(x.u))


def allocate_step(x: ScanStepInputs) -> ScanStepResults:
    return ScanStepResults(torch.empty_like(x.x), x.state)
