"""The names of the backends, where each can run, and which of them a call takes."""

import contextlib
import functools
import importlib.util
import os
import threading
from collections.abc import Iterator

import torch

from vortex_rs._core.warn import warn

NAMES = ("reference", "rust", "triton", "chunked")
_HAS_TRITON = importlib.util.find_spec("triton") is not None
# Triton reads this when it is imported, and accepts the same words.
_INTERPRETED = os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes", "y")
_NO_TRITON = "Triton is not installed; it comes with torch's CUDA builds for Linux"


class _Setting(threading.local):
    def __init__(self) -> None:
        self.backend = "auto"


_setting = _Setting()


@contextlib.contextmanager
def use_backend(backend: str) -> Iterator[None]:
    """Sets what `backend="auto"` means, for this thread, in every function and layer. That includes
    `vortex_rs.mamba` and accelerated models, which have no such argument. An operator that lacks
    the backend makes its usual choice.

        with use_backend("reference"):
            penalty = gradient_penalty(model, x)

    Args:
        backend: A backend's name, or "auto" for the usual choice.
    """
    before, _setting.backend = _setting.backend, check_name(backend)
    try:
        yield
    finally:
        _setting.backend = before


def check_name(backend: object, offered: tuple[str, ...] = NAMES) -> str:
    if not isinstance(backend, str) or (backend != "auto" and backend not in offered):
        raise ValueError(f"backend is {backend!r}; expected 'auto' or one of {offered}")
    return backend


def unavailable_reason(backend: str, device: str, dtype: torch.dtype) -> str | None:
    """Why `backend` cannot run on this type of device and this dtype, or None if it can."""
    if backend == "rust" and device not in ("cpu", "meta"):
        return f"it runs on the CPU, and the tensors are on {device}"
    if device == "mps" and dtype == torch.float64:
        return "Apple's GPUs have no float64"
    if backend == "triton":
        if not _HAS_TRITON:
            return _NO_TRITON
        if dtype == torch.float64:
            return "it has no float64"
        if device not in ("cuda", "meta") and not (device == "cpu" and _INTERPRETED):
            return f"it needs a CUDA device or TRITON_INTERPRET=1, and the tensors are on {device}"
    return None


def device_for(backend: str) -> str:
    """The type of device on which to check a backend."""
    if backend in ("triton", "chunked") and torch.cuda.is_available():
        return "cuda"
    return "mps" if backend == "chunked" and torch.backends.mps.is_available() else "cpu"


def unavailable_reasons() -> dict[str, str | None]:
    """For each backend, why this machine cannot run it, or None if it can."""
    return {name: unavailable_reason(name, device_for(name), torch.float32) for name in NAMES}


def require(backend: str, device: str, dtype: torch.dtype) -> str:
    reason = unavailable_reason(check_name(backend), device, dtype)
    if reason is not None:
        raise ValueError(f"backend {backend!r} cannot run: {reason}")
    return backend


def choose(backend: str, tensor: torch.Tensor, offered: tuple[str, ...] = NAMES) -> str:
    """Which of the backends that an operator offers is to run on `tensor`."""
    if backend == "auto" and _setting.backend in offered:
        backend = _setting.backend
    if backend != "auto":
        return require(check_name(backend, offered), tensor.device.type, tensor.dtype)
    if (tensor.is_cpu or tensor.is_meta) and "rust" in offered:
        return "rust"
    if tensor.is_cuda and "triton" in offered and tensor.dtype != torch.float64:
        # Code that is being traced can neither warn nor launch the test kernel.
        is_traced = torch.compiler.is_compiling()
        if _why_not_triton() is None if is_traced else _triton_works(tensor.device):
            return "triton"
    return "chunked" if "chunked" in offered else "reference"


def _why_not_triton() -> str | None:
    if not _HAS_TRITON:
        return _NO_TRITON
    return None if torch.version.hip is None else "its Triton kernels are not tested on ROCm"


@functools.cache
def _triton_works(device: torch.device) -> bool:
    reason = _why_not_triton()
    if reason is None:
        try:
            importlib.import_module("vortex_rs.torch._backends.triton.probe").run(device)
        except Exception as error:  # A missing compiler or header surfaces in many ways.
            found = f"{type(error).__name__}: {error}"
            reason = f"Triton, which needs a C compiler and Python.h, cannot start ({found})"
    if reason is not None:
        _warn_once(f"vortex-rs is using its slow reference backend on the GPU, because {reason}")
    return reason is None


_warn_once = functools.cache(warn)
