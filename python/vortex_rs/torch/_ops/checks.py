"""The arguments of the operators, and the checks that every backend shares."""

from typing import NamedTuple

import torch
from torch import Tensor

# Steps between two saved states. The Rust kernel has the same constant.
CHUNK = 64
_FLOATS = frozenset({torch.float16, torch.bfloat16, torch.float32, torch.float64})
# The inputs whose last axis is n.
PER_STATE = ("A", "B", "C", "initial_state")

# One for each float input, in their order.
Gradients = tuple[Tensor | None, ...]


class ScanInputs(NamedTuple):
    u: Tensor
    delta: Tensor
    A: Tensor
    # (batch, length, groups, n), as is C.
    B: Tensor
    C: Tensor
    D: Tensor | None
    z: Tensor | None
    delta_bias: Tensor | None
    initial_state: Tensor | None
    reset: Tensor | None
    mask: Tensor | None
    delta_softplus: bool
    scale_input: bool

    def with_states(self, some: slice) -> "ScanInputs":
        """States do not interact, so each slice of them is a scan of its own, and the ys add up.
        Only the first slice has the skip term.
        """
        A, B, C, initial = (None if x is None else x[..., some] for x in (*self[2:5], self[8]))
        D = None if some.start else self.D
        return ScanInputs._make((*self[:2], A, B, C, D, *self[6:8], initial, *self[9:]))


class ConvInputs(NamedTuple):
    # (batch, length, dim)
    x: Tensor
    # (dim, width)
    weight: Tensor
    bias: Tensor | None
    # (batch, dim, width - 1)
    initial_state: Tensor | None
    reset: Tensor | None
    mask: Tensor | None
    silu: bool


def state_dtype(tensor: Tensor) -> torch.dtype:
    return torch.float64 if tensor.dtype == torch.float64 else torch.float32


def check_tensors(required: dict[str, Tensor], **optional: Tensor | None) -> None:
    """All must be dense and on the first one's device: `mask` and `reset` bool, the rest floats."""
    first, device = next(iter(required)), None
    for name, tensor in (required | optional).items():
        if tensor is None and name in optional:
            continue
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} is a {type(tensor).__name__}; expected a tensor")
        if tensor.layout != torch.strided:
            raise TypeError(f"{name} has layout {tensor.layout}; expected a dense tensor")
        if name in ("mask", "reset"):
            if tensor.dtype != torch.bool:
                raise TypeError(f"{name} has dtype {tensor.dtype}; expected bool")
        elif tensor.dtype not in _FLOATS:
            expected = "float16, bfloat16, float32 or float64"
            raise TypeError(f"{name} has dtype {tensor.dtype}; expected {expected}")
        if device is None:
            device = tensor.device
        elif tensor.device != device:
            raise ValueError(f"{name} is on device {tensor.device}, but {first} is on {device}")
