"""The kernels as torch operators, so that autograd, the compiler and the exporter can see them.

They are made with `define` and `impl`, which cost about half as much per call as `custom_op`.
"""

import functools
import importlib
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, NoReturn

import torch
from torch import Tensor

from vortex_rs.torch._tensors import CHUNK, ConvInputs, Gradients, ScanInputs, state_dtype

_SCAN = (
    "Tensor u, Tensor delta, Tensor A, Tensor B, Tensor C, Tensor? D, Tensor? z, "
    "Tensor? delta_bias, Tensor? initial_state, Tensor? reset, Tensor? mask, "
    "bool delta_softplus, bool scale_input"
)
_CONV = (
    "Tensor x, Tensor weight, Tensor? bias, Tensor? initial_state, Tensor? reset, Tensor? mask, "
    "bool silu"
)
# How many of the leading arguments are floats, and how many are tensors.
_SCAN_FLOATS, _SCAN_TENSORS = 9, 11
_CONV_FLOATS, _CONV_TENSORS = 4, 6

# The function behind each operator, by name. It takes a backend's kernels in place of its name.
direct: dict[str, Callable[..., Any]] = {}


@functools.cache
def kernels_of(backend: str) -> ModuleType:
    return importlib.import_module(f"vortex_rs.torch._backends.{backend}")


def _operator(signature: str) -> Callable[[Callable[..., Any]], Any]:
    """Defines an operator from a function that allocates its results and then, if it is given a
    backend's kernels, fills them. Without kernels it serves for tracing and the meta device.
    """

    def define(function: Callable[..., Any]) -> Any:
        direct[function.__name__] = function
        name = f"vortex_rs::{function.__name__}"
        torch.library.define(name, signature, tags=[torch.Tag.pt2_compliant_tag])
        torch.library.impl(name, "default", lambda backend, *x: function(kernels_of(backend), *x))
        torch.library.register_fake(name, lambda backend, *x: function(None, *x))
        return getattr(torch.ops.vortex_rs, function.__name__).default

    return define


def _checkpoint_shape(x: ScanInputs) -> tuple[int, int, int, int]:
    batch, length, dim = x.u.shape
    return batch, (length + CHUNK - 1) // CHUNK, x.A.shape[1], dim


def _empty_gradients(floats: Sequence[Tensor | None]) -> Gradients:
    return tuple(None if tensor is None else torch.empty_like(tensor) for tensor in floats)


def _present(gradients: Gradients) -> list[Tensor]:
    return [gradient for gradient in gradients if gradient is not None]


@_operator(f"(str backend, bool keep, {_SCAN}) -> (Tensor, Tensor, Tensor)")
def scan(kernels: Any, keep: bool, *inputs: Any) -> tuple[Tensor, Tensor, Tensor]:
    """Gives y, the final state and, if `keep`, the checkpoints.

    Those are flat, or the compiler would specialise on whether there is just one chunk.
    """
    x = ScanInputs(*inputs)
    shape = batch, chunks, n, dim = _checkpoint_shape(x)
    y = torch.empty_like(x.u)
    state = x.u.new_empty((batch, dim, n), dtype=state_dtype(x.u))
    checkpoints = state.new_empty(batch * chunks * n * dim if keep else 0)
    if kernels is not None:
        kernels.scan_forward(x, y, state, checkpoints.view(shape) if keep else None)
    return y, state, checkpoints


@_operator(f"(str backend, Tensor checkpoints, Tensor of_y, Tensor? of_state, {_SCAN}) -> Tensor[]")
def scan_backward(
    kernels: Any, checkpoints: Tensor, grad_y: Tensor, grad_state: Tensor | None, *inputs: Any
) -> list[Tensor]:
    x, gradients = ScanInputs(*inputs), _empty_gradients(inputs[:_SCAN_FLOATS])
    if kernels is not None:
        kernels.scan_backward(
            x, checkpoints.view(_checkpoint_shape(x)), grad_y, grad_state, gradients
        )
    return _present(gradients)


@_operator(f"(str backend, {_CONV}) -> (Tensor, Tensor)")
def conv(kernels: Any, *inputs: Any) -> tuple[Tensor, Tensor]:
    x = ConvInputs(*inputs)
    dim, width = x.weight.shape
    y, state = torch.empty_like(x.x), x.x.new_empty((x.x.shape[0], dim, width - 1))
    if kernels is not None:
        kernels.conv_forward(x, y, state)
    return y, state


@_operator(f"(str backend, Tensor of_y, Tensor? of_state, {_CONV}) -> Tensor[]")
def conv_backward(
    kernels: Any, grad_y: Tensor, grad_state: Tensor | None, *inputs: Any
) -> list[Tensor]:
    gradients = _empty_gradients(inputs[:_CONV_FLOATS])
    if kernels is not None:
        kernels.conv_backward(ConvInputs(*inputs), grad_y, grad_state, gradients)
    return _present(gradients)


def _save_scan(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.backend, ctx.keep, *rest = inputs
    ctx.options = rest[_SCAN_TENSORS:]
    ctx.save_for_backward(output[2], *rest[:_SCAN_TENSORS])
    ctx.mark_non_differentiable(output[2])
    ctx.set_materialize_grads(False)


def _differentiate_scan(ctx: Any, grad_y: Tensor | None, grad_state: Tensor | None, _: Any) -> Any:
    checkpoints, *tensors = ctx.saved_tensors
    inputs = (*tensors, *ctx.options)
    if not ctx.keep:
        # The call was traced without gradients, and is now being trained.
        checkpoints = scan(ctx.backend, True, *inputs)[2]
    found = scan_backward(
        ctx.backend, checkpoints, _or_zeros(grad_y, inputs[0]), grad_state, *inputs
    )
    return None, None, *_in_place(found, inputs, _SCAN_FLOATS)


def _save_conv(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.backend, *rest = inputs
    ctx.options = rest[_CONV_TENSORS:]
    ctx.save_for_backward(*rest[:_CONV_TENSORS])
    ctx.set_materialize_grads(False)


def _differentiate_conv(ctx: Any, grad_y: Tensor | None, grad_state: Tensor | None) -> Any:
    inputs = (*ctx.saved_tensors, *ctx.options)
    found = conv_backward(ctx.backend, _or_zeros(grad_y, inputs[0]), grad_state, *inputs)
    return None, *_in_place(found, inputs, _CONV_FLOATS)


def _or_zeros(gradient: Tensor | None, like: Tensor) -> Tensor:
    return like.new_zeros(()).expand_as(like) if gradient is None else gradient


def _in_place(found: list[Tensor], inputs: tuple[Any, ...], floats: int) -> Gradients:
    """One gradient for each input, with None for those that are absent or not floats."""
    rest = iter(found)
    return tuple(next(rest) if i < floats and x is not None else None for i, x in enumerate(inputs))


def _refuse_second_derivative(ctx: Any, *_: Any) -> NoReturn:
    raise NotImplementedError(
        "the vortex-rs kernels have no second derivative; use backend='reference'"
    )


torch.library.register_autograd(scan, _differentiate_scan, setup_context=_save_scan)
torch.library.register_autograd(conv, _differentiate_conv, setup_context=_save_conv)
torch.library.register_autograd(scan_backward, _refuse_second_derivative)
torch.library.register_autograd(conv_backward, _refuse_second_derivative)
