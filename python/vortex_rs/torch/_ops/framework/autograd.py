"""First derivatives of an operator, from its two torch operators.

`register_autograd` reaches exported and compiled programs, but `torch.func` refuses what it makes.
So the same steps are also a pair of `autograd.Function`s, which calls under `torch.func` take.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn

import torch
from torch import Tensor

from vortex_rs.torch._ops.framework import modes

if TYPE_CHECKING:
    from vortex_rs.torch._ops.framework.operator import Operator


def register(operator: "Operator[Any, Any]") -> Any:
    """Gives the function for `torch.func`, which takes the backend and the inputs."""
    leading = len(operator.leading("", None))

    def save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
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
            """Nothing is needed."""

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
    operator: "Operator[Any, Any]",
    ctx: Any,
    backend: str,
    keep: bool,
    x: tuple[Any, ...],
    output: tuple[Tensor, ...],
) -> None:
    count = len(operator.inputs.tensors)
    ctx.backend, ctx.keep, ctx.options = backend, keep, x[count:]
    checkpoints = output[-1] if operator.checkpoint_axes else None
    ctx.save_for_backward(checkpoints, *x[:count])
    if checkpoints is not None:
        ctx.mark_non_differentiable(checkpoints)
    ctx.set_materialize_grads(False)


def _differentiate(
    operator: "Operator[Any, Any]",
    ctx: Any,
    grads: tuple[Tensor | None, ...],
    grad_op: Callable[..., tuple[Tensor, ...]],
) -> tuple[Tensor | None, ...]:
    """One gradient for each input, with None for those that are absent or not floats."""
    checkpoints, *tensors = ctx.saved_tensors
    x = operator.inputs.type(*tensors, *ctx.options)
    if checkpoints is not None and not ctx.keep:
        # The call was traced without gradients, and is now being trained.
        checkpoints = operator.op(ctx.backend, True, *x)[-1]
    grad_y, *others = grads[: len(operator.results.tensors)]
    if modes.may_have_tangents([grad for grad in grads if grad is not None]):
        _refuse_second_derivative(ctx)
    if grad_y is None:
        grad_y = x[0].new_zeros(()).expand_as(x[0])
    found = grad_op(*operator.leading(ctx.backend, checkpoints), grad_y, *others, *x)
    by_name = dict(zip((field.name for field in operator.inputs.floats), found, strict=True))
    return tuple(None if getattr(x, name) is None else by_name.get(name) for name in x._fields)


def _refuse_second_derivative(ctx: Any, *_: Any) -> NoReturn:
    raise NotImplementedError(
        "the vortex-rs kernels have no second derivative; "
        "make the call inside `with vortex_rs.torch.use_backend('reference'):`"
    )
