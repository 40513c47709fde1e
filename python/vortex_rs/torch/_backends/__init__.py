"""The backends, and the choice among them.

`reference` is plain torch, differentiated by autograd. The others are kernels behind the operators
in `_ops`: each is a module with `scan_forward`, `scan_backward`, `conv_forward` and
`conv_backward`, which fill tensors that the operators allocate.
"""

import importlib.util
import os

import torch

NAMES = ("reference", "rust", "triton")
_HAS_TRITON = importlib.util.find_spec("triton") is not None
# Triton reads this when it is imported, and accepts the same words.
_INTERPRETED = os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes", "y")


def check_name(backend: object) -> str:
    if not isinstance(backend, str) or (backend != "auto" and backend not in NAMES):
        raise ValueError(f"backend is {backend!r}; expected 'auto' or one of {NAMES}")
    return backend


def obstacle(backend: str, device: str, dtype: torch.dtype) -> str | None:
    """Why `backend` cannot run on this type of device and this dtype, or None if it can."""
    if backend == "rust" and device not in ("cpu", "meta"):
        return f"it runs on the CPU, and the tensors are on {device}"
    if backend == "triton":
        if not _HAS_TRITON:
            return "Triton is not installed; it comes with torch's CUDA builds for Linux"
        if dtype == torch.float64:
            return "it has no float64"
        if device not in ("cuda", "meta") and not (device == "cpu" and _INTERPRETED):
            return f"it needs a CUDA device or TRITON_INTERPRET=1, and the tensors are on {device}"
    return None


def device_for(backend: str) -> str:
    """The type of device on which to check a backend."""
    return "cuda" if backend == "triton" and torch.cuda.is_available() else "cpu"


def obstacles() -> dict[str, str | None]:
    """For each backend, why this machine cannot run it, or None if it can."""
    return {name: obstacle(name, device_for(name), torch.float32) for name in NAMES}


def require(backend: str, device: str, dtype: torch.dtype) -> str:
    reason = obstacle(check_name(backend), device, dtype)
    if reason is not None:
        raise ValueError(f"backend {backend!r} cannot run: {reason}")
    return backend


def choose(backend: str, tensor: torch.Tensor) -> str:
    if backend == "auto":
        if tensor.is_cpu or tensor.is_meta:
            return "rust"
        usable = tensor.is_cuda and obstacle("triton", "cuda", tensor.dtype) is None
        return "triton" if usable else "reference"
    return require(backend, tensor.device.type, tensor.dtype)
