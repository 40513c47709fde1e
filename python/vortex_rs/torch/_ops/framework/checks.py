"""The checks of tensors that every function and backend shares."""

import torch
from torch import Tensor

from vortex_rs._core.shapes import expect_shape
from vortex_rs._core.tensors import check_memory

FLOATS = frozenset({torch.float16, torch.bfloat16, torch.float32, torch.float64})
INTEGERS = frozenset({torch.int32, torch.int64})


def state_dtype(tensor: Tensor) -> torch.dtype:
    """The dtype of the arithmetic and of the states, given an operator's first input."""
    return torch.float64 if tensor.dtype == torch.float64 else torch.float32


def check_tensors(required: dict[str, Tensor], **optional: Tensor | None) -> None:
    """Checks that all the tensors are dense and on the device of the first. `mask` and `reset` must
    be bool, and the others floats.
    """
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
        elif tensor.dtype not in FLOATS:
            expected = "float16, bfloat16, float32 or float64"
            raise TypeError(f"{name} has dtype {tensor.dtype}; expected {expected}")
        if device is None:
            device = tensor.device
        elif tensor.device != device:
            raise ValueError(f"{name} is on device {tensor.device}, but {first} is on {device}")
        check_memory(name, tensor)


def check_integers(name: str, tensor: Tensor | None, like: Tensor, axes: str, *sizes: int) -> None:
    if tensor is None:
        return
    if not isinstance(tensor, Tensor) or tensor.dtype not in INTEGERS:
        raise TypeError(f"{name} is not a tensor of int32 or int64")
    if tensor.device != like.device:
        raise ValueError(f"{name} is on device {tensor.device}, but x is on {like.device}")
    expect_shape(name, tensor, axes, *sizes)
    check_memory(name, tensor)
