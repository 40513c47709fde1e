"""First derivatives of an operator, from its pair of torch operators.

A formula given to `register_autograd` also reaches exported and compiled programs, but `torch.func`
rejects it. So the same formula is also an `autograd.Function`, for calls under `torch.func`.
"""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor

from vortex_rs.torch._ops.framework import modes
from vortex_rs.torch._ops.framework.library import as_tuple
from vortex_rs.torch._ops.framework.pair import OperatorPair


def register(operator: OperatorPair[Any, Any]) -> Any:
    """Registers the formula, and returns the `autograd.Function` of `(backend, *inputs)`."""
    leading = len(operator.leading("", None))

    def save(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        backend, keep, _, x = operator.parse(inputs)
        _save(operator, ctx, backend, keep, x, output)

    def differentiate(ctx: Any, *grads: Tensor | None) -> Any:
        return (None,) * leading + _differentiate(operator, ctx, grads, operator.grad_op)

    torch.library.register_autograd(operator.op, differentiate, setup_context=save)
    torch.library.register_autograd(operator.grad_op, _refuse_second_derivative)

    class Backward(torch.autograd.Function):
        generate_vmap_rule = True

        @staticmethod
        def forward(*arguments: Any) -> Any:
            return operator.grad_op(*arguments)

        @staticmethod
        def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
            """Saves nothing, because `backward` only raises."""

        @staticmethod
        def backward(ctx: Any, *grads: Any) -> Any:
            _refuse_second_derivative(ctx)

    class Forward(torch.autograd.Function):
        generate_vmap_rule = True

        @staticmethod
        def forward(*arguments: Any) -> Any:
            return operator.op(*operator.leading(arguments[0], True), *arguments[1:])

        @staticmethod
        def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
            _save(operator, ctx, inputs[0], True, inputs[1:], output)

        @staticmethod
        def backward(ctx: Any, *grads: Any) -> Any:
            return None, *_differentiate(operator, ctx, grads, Backward.apply)

    return Forward


def _save(
    operator: OperatorPair[Any, Any],
    ctx: Any,
    backend: str,
    keep: bool,
    x: tuple[Any, ...],
    output: Any,
) -> None:
    count = len(operator.inputs.tensors)
    ctx.backend, ctx.keep, ctx.options = backend, keep, x[count:]
    checkpoints = output[-1] if operator.checkpoint_axes else None
    ctx.save_for_backward(checkpoints, *x[:count])
    if checkpoints is not None:
        ctx.mark_non_differentiable(checkpoints)
    ctx.set_materialize_grads(False)


def _differentiate(
    operator: OperatorPair[Any, Any],
    ctx: Any,
    grads: tuple[Tensor | None, ...],
    grad_op: Callable[..., Any],
) -> tuple[Tensor | None, ...]:
    """One gradient for each input, with None for those that are absent or not floats."""
    checkpoints, *tensors = ctx.saved_tensors
    x = operator.inputs.type(*tensors, *ctx.options)
    if checkpoints is not None and not ctx.keep:
        # The call was traced without gradients, and is now being trained.
        checkpoints = operator.op(ctx.backend, True, *x)[-1]
    first, *others = grads[: len(operator.results.tensors)]
    if modes.may_have_tangents([grad for grad in grads if grad is not None]):
        _refuse_second_derivative(ctx)
    if first is None:
        # The first result was not used, but the backward operator requires its gradient.
        like = operator.allocate(x)[0]
        first = like.new_zeros(()).expand_as(like)
    found = as_tuple(grad_op(*operator.leading(ctx.backend, checkpoints), first, *others, *x))
    by_name = dict(zip((field.name for field in operator.inputs.floats), found, strict=True))
    return tuple(None if getattr(x, name) is None else by_name.get(name) for name in x._fields)


def _refuse_second_derivative(ctx: Any, *_: Any) -> NoReturn:
    raise NotImplementedError(
        "the vortex-rs kernels have no second derivative; "
        "make the call inside `with vortex_rs.torch.use_backend('reference'):`"
    )
