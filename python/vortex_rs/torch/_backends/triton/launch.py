"""Starts kernels."""

import contextlib
from typing import Any

import torch
from torch import Tensor

# Triton is about to stop fusing multiplications and additions by default.
COMPILER = {"enable_fp_fusion": True}
# For a kernel that needs every register. At its usual level, ptxas starts so much work early that
# it runs out of registers, and spills.
THRIFTY: dict[str, Any] = {"ptx_options": "--register-usage-level=2"}
# For a kernel that needs most registers. With no limit given, ptxas would spill a few values to
# make room for one more warp. A kernel that needs few registers would waste them under this limit.
ALL_REGISTERS = THRIFTY | {"maxnreg": 255}
if torch.version.hip is not None:
    THRIFTY = ALL_REGISTERS = {}


def strided(tensor: Tensor | None) -> tuple[Any, ...] | None:
    """The form in which a kernel takes a tensor of any strides."""
    return None if tensor is None else (tensor, *tensor.stride())


def launch(kernel: Any, programs: int, device: torch.device, *args: Any, **options: Any) -> None:
    """Runs on the current stream of `device`. The grid has one axis: others end at 65,535."""
    if programs:
        with torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext():
            kernel[(programs,)](*args, **options, **COMPILER)


def processors(device: torch.device) -> int:
    if device.type != "cuda":
        return 1
    return int(torch.cuda.get_device_properties(device).multi_processor_count)
