"""Detects the torch features that must see a call: autograd, tracers, modes, transforms and hooks.

This file holds every private name of torch's that an eager call uses. If a release of torch drops
one, the functions give the cautious answer, and calls take a slower path that is still correct.
"""

import torch
from torch import Tensor
from torch.autograd import forward_ad

from vortex_rs._core.tensors import PLAIN


def can_bypass_dispatcher(tensors: list[Tensor]) -> bool:
    """Whether no gradient, tracer, mode or subclass needs to see this call. It can then skip
    torch's dispatcher, which costs more than a one-token kernel.
    """
    if not is_eager(tensors):
        return False
    return not (torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors))


def is_eager(tensors: list[Tensor]) -> bool:
    """Whether nothing but reverse-mode autograd needs to see this call."""
    if torch.compiler.is_compiling() or tensors[0].is_meta:
        return False
    for tensor in tensors:
        if type(tensor) not in PLAIN or tensor.is_neg():
            return False
    try:
        return not (
            forward_ad._current_level >= 0
            or torch._C._len_torch_dispatch_stack()
            or torch._C._are_functorch_transforms_active()
            or torch._C._get_tracing_state()
        )
    except AttributeError:
        return False


def is_plain_gradient(gradient: Tensor) -> bool:
    """Whether a backward pass may give this to a kernel, and not only to torch's operators.

    With `is_grads_batched`, the gradient looks like a plain tensor, but has no storage.
    """
    has_storage = getattr(torch._C, "_has_storage", None)
    return can_bypass_dispatcher([gradient]) and has_storage is not None and has_storage(gradient)


def has_function_mode() -> bool:
    """Whether a torch function mode or autocast would intercept a call such as `linear`."""
    is_enabled = getattr(torch._C, "_is_torch_function_mode_enabled", None)
    return is_enabled is None or is_enabled() or torch.is_autocast_enabled("cpu")


def has_saved_tensor_hooks() -> bool:
    """Whether the tensors that autograd saves go to a hook, as in activation checkpointing."""
    top = getattr(torch._C._autograd, "_top_saved_tensors_default_hooks", None)
    return top is None or top(True) is not None


def has_hooks(module: torch.nn.Module) -> bool:
    """Whether a call of this module would run a hook, its own or a global one."""
    own, shared = vars(module), vars(torch.nn.modules.module)
    if (
        own.get("_forward_hooks", True)
        or own.get("_forward_pre_hooks", True)
        or shared.get("_global_forward_hooks", True)
        or shared.get("_global_forward_pre_hooks", True)
    ):
        return True
    return torch.is_grad_enabled() and bool(
        own.get("_backward_hooks", True)
        or own.get("_backward_pre_hooks", True)
        or shared.get("_global_backward_hooks", True)
        or shared.get("_global_backward_pre_hooks", True)
    )


def is_hooked(module: torch.nn.Module) -> bool:
    """Whether a call of this module may run more than its class's `forward`."""
    return "forward" in vars(module) or has_hooks(module)


def may_have_tangents(tensors: list[Tensor]) -> bool:
    """Whether forward-mode differentiation may be tracking any of the tensors.

    torch drops a tangent that enters a custom operator, which would give a derivative of 0.
    """
    if getattr(forward_ad, "_current_level", 0) < 0:
        return False
    # A tangent under another transform's wrapper cannot be seen.
    return is_transformed(tensors) or any(
        forward_ad.unpack_dual(tensor).tangent is not None for tensor in tensors
    )


def is_transformed(tensors: list[Tensor]) -> bool:
    """Whether `torch.func` has wrapped any of the tensors."""
    is_active = getattr(torch._C, "_are_functorch_transforms_active", None)
    if torch.compiler.is_compiling():
        return is_active is not None and is_active()
    if is_active is not None and not is_active():
        return False
    return any(torch.func.debug_unwrap(tensor) is not tensor for tensor in tensors)


def is_differentiated_by_transform(tensors: list[Tensor]) -> bool:
    """Whether a reverse-mode transform, such as `torch.func.grad`, tracks any of the tensors."""
    # The compiler would trace an `autograd.Function` into one whose second derivative is silently
    # 0. Given the torch operator instead, it leaves the whole transform uncompiled.
    if torch.compiler.is_compiling() or not is_transformed(tensors):
        return False
    for tensor in tensors:
        while (inner := torch.func.debug_unwrap(tensor, recurse=False)) is not tensor:
            if tensor.requires_grad:
                return True
            tensor = inner
    return False
