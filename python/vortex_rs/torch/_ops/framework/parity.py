"""Runs an operator beside its float64 reference, and measures the difference."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vortex_rs._core import arrays
from vortex_rs.torch._ops.framework.base import Base
from vortex_rs.torch._ops.framework.cases import Arguments, ParitySpec
from vortex_rs.torch._ops.framework.checks import state_dtype

LIMITS = {torch.float64: 1e-11, torch.float32: 5e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}


def relative_error(got: Tensor, want: Tensor, channel_axis: int | None = None) -> float:
    """The worst channel's max|error| / max|reference|. NaN counts as infinite."""
    if want.numel() == 0:
        return 0.0
    want = want.detach().to("cpu", torch.float64)
    both = torch.stack([got.detach().to(want) - want, want]).abs()
    both = both[:, None] if channel_axis is None else both.movedim(channel_axis + 1, 1)
    error, scale = both.reshape(2, both.shape[1], -1).amax(2)
    worst = float(torch.where(error == 0, 0, error / scale).max())
    return math.inf if math.isnan(worst) else worst


def compare(
    spec: ParitySpec,
    function: Callable[..., Any],
    arguments: Arguments,
    device: torch.device | str = "cpu",
    gradients: bool = True,
    by_channel: bool = True,
) -> dict[str, tuple[float, float]]:
    """The error, and the largest error that passes, for each result and gradient of `function`.

    `function` takes the required tensors in their declared order and the other arguments by name,
    and returns all the declared results.
    """
    operator, generator = spec.operator, torch.Generator().manual_seed(1)
    declared = operator.inputs.type._fields
    x = operator.inputs.type(**{name: arguments[name] for name in arguments if name in declared})
    weights = {
        name: torch.randn(result.shape, generator=generator).to(result.dtype)
        for name, result in operator.allocate(x)._asdict().items()
    }
    evaluate = functools.partial(
        _evaluate, operator, arguments, weights, gradients and spec.has_gradients
    )
    got = evaluate(function, lambda each: each.to(device, copy=True))
    want = evaluate(
        functools.partial(spec.run, backend="reference"),
        lambda each: each.double() if _is_float(each) else each,
    )
    axes = {field.name: field.axes for field in operator.results.tensors}
    axes |= {f"grad {field.name}": field.axes for field in operator.inputs.floats}
    errors = {}
    for name, tensor in got.items():
        has_channels = by_channel and {spec.batch_axis, spec.channel_axis} <= set(axes[name])
        axis = axes[name].index(spec.channel_axis) if has_channels else None
        # The first input decides the precision, so a float64 tensor may have float32's accuracy.
        limit = max(LIMITS[tensor.dtype], LIMITS[state_dtype(x[0])])
        errors[name] = relative_error(tensor, want[name], axis), limit
    return errors


def _is_float(value: object) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()


@torch.enable_grad()
def _evaluate(
    operator: Base[Any, Any],
    arguments: Arguments,
    weights: dict[str, Tensor],
    gradients: bool,
    function: Callable[..., Any],
    convert: Callable[[Tensor], Tensor],
) -> dict[str, Tensor]:
    """The results, and the gradients of their sum weighted by `weights`, which has their shapes."""
    given = {
        name: convert(value).detach() if isinstance(value, Tensor) else value
        for name, value in arguments.items()
    }
    floats = {name: x.requires_grad_(gradients) for name, x in given.items() if _is_float(x)}
    leading = [field.name for field in operator.inputs.tensors if not field.is_optional]
    options = {name: value for name, value in given.items() if name not in leading}
    outputs = function(*(given[name] for name in leading), **options)
    results = {
        name: arrays.to_tensor(value) if isinstance(value, np.ndarray) else value
        for name, value in zip(weights, outputs, strict=True)
    }
    weights = {name: convert(weight) for name, weight in weights.items()}
    for name, result in results.items():
        found, wanted = ((tuple(each.shape), each.dtype) for each in (result, weights[name]))
        if found != wanted:
            raise ValueError(f"{name} has shape and dtype {found}; expected {wanted}")
    if gradients:
        pairs = [(results[name], weights[name]) for name in results if results[name].requires_grad]
        if not pairs:
            raise ValueError("the results have no gradient; pass gradients=False if that is meant")
        outputs, grad_outputs = zip(*pairs, strict=True)
        grads = torch.autograd.grad(
            outputs, list(floats.values()), grad_outputs, materialize_grads=True
        )
        results |= {f"grad {name}": grad for name, grad in zip(floats, grads, strict=True)}
    for name, tensor in floats.items():
        if not torch.allclose(tensor, convert(arguments[name]), 0, 0, equal_nan=True):
            raise ValueError(f"the call changed its input {name}")
    return results
