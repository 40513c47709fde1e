"""Sends checked arguments to a backend."""

import torch
from torch import Tensor
from torch.autograd import forward_ad

from vortex_rs.torch import _backends, _ops
from vortex_rs.torch._backends import reference
from vortex_rs.torch._tensors import ConvInputs, ScanInputs


def scan(x: ScanInputs, backend: str) -> tuple[Tensor, Tensor]:
    backend = _backends.choose(backend, x.u)
    if backend == "reference":
        return reference.scan(*x)
    floats = [tensor for tensor in x[:9] if tensor is not None]
    _refuse_tangents(floats)
    keep = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in floats)
    y, state, _ = _ops.scan(backend, keep, *x)
    return y, state


def conv(x: ConvInputs, backend: str) -> tuple[Tensor, Tensor]:
    """The causal convolution, and its last inputs in the dtype of `x.x`."""
    backend = _backends.choose(backend, x.x)
    if backend == "reference":
        return reference.conv(*x)
    _refuse_tangents([tensor for tensor in x[:4] if tensor is not None])
    y, state = _ops.conv(backend, *x)
    return y, state


def _refuse_tangents(tensors: list[Tensor]) -> None:
    """torch drops a tangent that enters a custom operator, which reads as a derivative of 0."""
    if any(forward_ad.unpack_dual(tensor).tangent is not None for tensor in tensors):
        raise NotImplementedError(
            "the vortex-rs kernels have no forward-mode derivative; use backend='reference'"
        )
