"""Makes a backward pass raise at a result that has no gradient, instead of silently stopping."""

from typing import Any

import torch
from torch import Tensor

from vortex_rs.torch._ops.framework.library import define


def without_gradient(y: Tensor, inputs: tuple[Any, ...], message: str) -> Tensor:
    """Returns `y`, computed from `inputs` with gradients off, with a backward that raises."""
    if not torch.is_grad_enabled():
        return y
    tracked = [each for each in inputs if isinstance(each, Tensor) and each.requires_grad]
    found: Tensor = _RaiseInBackward.apply(y, message, *tracked) if tracked else y
    return found


def _raise(is_real: bool, gradient: Tensor, message: str) -> tuple[Tensor]:
    if is_real:
        raise RuntimeError(message)
    return (gradient.new_empty(()),)


# The compiler traces the backward pass even if it never runs. An operator raises only when it runs.
_RAISE = define("no_gradient", "Tensor gradient, str message", 1, _raise)


class _RaiseInBackward(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(y: Tensor, message: str, *inputs: Tensor) -> Tensor:
        return y.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.message, ctx.shapes = inputs[1], [each.shape for each in inputs[2:]]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        unreached = _RAISE(gradient, ctx.message)
        return None, None, *(unreached.expand(shape) for shape in ctx.shapes)
