"""mamba_ssm's `utils.torch`: torch's two decorators for an `autograd.Function` under autocast."""

from typing import Any

import torch

_ON_CUDA: dict[str, Any] = {"device_type": "cuda"}


def custom_fwd(*args: Any, **kwargs: Any) -> Any:
    """`torch.amp.custom_fwd`, for CUDA's autocast."""
    return torch.amp.custom_fwd(*args, **kwargs | _ON_CUDA)


def custom_bwd(*args: Any, **kwargs: Any) -> Any:
    """`torch.amp.custom_bwd`, for CUDA's autocast."""
    return torch.amp.custom_bwd(*args, **kwargs | _ON_CUDA)
