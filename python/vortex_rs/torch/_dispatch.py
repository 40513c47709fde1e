"""Sends checked arguments to a backend."""

import torch
from torch import Tensor
from torch.autograd import forward_ad

from vortex_rs.torch import _backends
from vortex_rs.torch._backends import reference
from vortex_rs.torch._ops import operator as _ops
from vortex_rs.torch._tensors import ConvInputs, ScanInputs

# The most states of a channel that the Triton kernels hold in registers.
_REGISTER_STATES = 32
_PLAIN = (Tensor, torch.nn.Parameter)


def scan(x: ScanInputs, backend: str) -> tuple[Tensor, Tensor]:
    backend = _backends.choose(backend, x.u)
    if backend == "reference":
        return reference.scan(*x)
    if backend == "triton" and x.A.shape[1] > _REGISTER_STATES:
        return _scan_in_slices(x, backend)
    floats = [tensor for tensor in x[:9] if tensor is not None]
    if _is_unobserved(floats):
        y, state, _ = _ops.direct["scan"](_ops.kernels_of(backend), False, *x)
    else:
        _refuse_tangents(floats)
        keep = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in floats)
        y, state, _ = _ops.scan(backend, keep, *x)
    return y, state


def _scan_in_slices(x: ScanInputs, backend: str) -> tuple[Tensor, Tensor]:
    """Inputs that the slices share are widened first, so that their gradients are rounded once."""
    u, delta, z, bias = (
        None if each is None else each.float() for each in (x.u, x.delta, x.z, x.delta_bias)
    )
    wide = ScanInputs._make((u, delta, *x[2:6], z, bias, *x[8:]))
    total, states = None, []
    for first in range(0, x.A.shape[1], _REGISTER_STATES):
        y, state = scan(wide.with_states(slice(first, first + _REGISTER_STATES)), backend)
        total = y if total is None else total + y
        states.append(state)
    assert total is not None
    return total.to(x.u.dtype), torch.cat(states, -1)


def conv(x: ConvInputs, backend: str) -> tuple[Tensor, Tensor]:
    """The causal convolution, and its last inputs in the dtype of `x.x`."""
    backend = _backends.choose(backend, x.x)
    if backend == "reference":
        return reference.conv(*x)
    floats = [tensor for tensor in x[:4] if tensor is not None]
    if _is_unobserved(floats):
        y, state = _ops.direct["conv"](_ops.kernels_of(backend), *x)
    else:
        _refuse_tangents(floats)
        y, state = _ops.conv(backend, *x)
    return y, state


def _is_unobserved(tensors: list[Tensor]) -> bool:
    """Whether no gradient, tracer, mode or subclass needs to see this call. It can then skip
    torch's dispatcher, which costs more than a one-token kernel.
    """
    if torch.compiler.is_compiling() or torch.is_grad_enabled() or tensors[0].is_meta:
        return False
    for tensor in tensors:
        if type(tensor) not in _PLAIN or tensor.is_neg():
            return False
    return not (
        forward_ad._current_level >= 0
        or torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or torch._C._get_tracing_state()
    )


def _refuse_tangents(tensors: list[Tensor]) -> None:
    """torch drops a tangent that enters a custom operator, which reads as a derivative of 0."""
    if any(forward_ad.unpack_dual(tensor).tangent is not None for tensor in tensors):
        raise NotImplementedError(
            "the vortex-rs kernels have no forward-mode derivative; use backend='reference'"
        )
