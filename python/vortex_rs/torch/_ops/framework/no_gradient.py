"""Makes a backward pass fail at a result that has no gradient, where it would stop in silence."""

from typing import Any

import torch
from torch import Tensor

from vortex_rs.torch._ops.framework.base import define


def without_gradient(y: Tensor, inputs: tuple[Any, ...], message: str) -> Tensor:
    """`y`, which was computed from `inputs` with gradients off. Its backward raises `message`."""
    if not torch.is_grad_enabled():
        return y
    followed = [each for each in inputs if isinstance(each, Tensor) and each.requires_grad]
    found: Tensor = _Refusal.apply(y, message, *followed) if followed else y
    return found


def _refuse(is_real: bool, gradient: Tensor, message: str) -> Tensor:
    if is_real:
        raise RuntimeError(message)
    return gradient.new_empty(())


# The compiler traces a backward pass that may never run, so the error comes from an operator.
_REFUSE = define("no_gradient", "(Tensor gradient, str message) -> Tensor", _refuse)


class _Refusal(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(y: Tensor, message: str, *inputs: Tensor) -> Tensor:
        return y.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.message, ctx.shapes = inputs[1], [each.shape for each in inputs[2:]]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        never = _REFUSE(gradient, ctx.message)
        return None, None, *(never.expand(shape) for shape in ctx.shapes)
