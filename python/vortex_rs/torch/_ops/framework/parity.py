"""Runs an operator beside its float64 reference, and measures the difference."""

import functools
import importlib
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from vortex_rs._core import arrays
from vortex_rs.torch._ops import OPERATORS
from vortex_rs.torch._ops.framework.base import Base
from vortex_rs.torch._ops.framework.checks import state_dtype
from vortex_rs.torch._ops.framework.step import StepOperator

Arguments = dict[str, Any]
Cases = Callable[[], Iterator[tuple[str, Arguments]]]

LIMITS = {torch.float64: 1e-11, torch.float32: 5e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}
# Neither a whole number of chunks nor of vectors.
SHAPE = (2, 131, 19)


class Subject(NamedTuple):
    """What to check. Each operator's folder has a module `cases`, with these in `SUBJECTS`."""

    operator: Base[Any, Any]
    # Takes the required tensors in order, then the rest and `backend` by name. Gives the results.
    function: Callable[..., Any]
    cases: Cases

    @classmethod
    def of(cls, operator: Any, cases: Cases) -> "Subject":
        """For an operator with no public function of that form."""

        def function(*required: Tensor, backend: str, **rest: Any) -> Any:
            x = operator.inputs.type(*required, **rest)
            if not isinstance(operator, StepOperator):
                return operator(x, backend)
            states = {name: getattr(x, name).clone() for name in operator.states}
            with torch.no_grad():
                return operator(x._replace(**states), backend), *states.values()

        return cls(operator, function, cases)

    @property
    def has_gradients(self) -> bool:
        return not isinstance(self.operator, StepOperator)


def subjects() -> dict[str, Subject]:
    modules = (importlib.import_module(f"{operator.package}.cases") for operator in OPERATORS)
    return {name: subject for module in modules for name, subject in module.SUBJECTS.items()}


def flags() -> tuple[Tensor, Tensor]:
    """A reset and a mask for `SHAPE`, with changes at the ends of chunks and within them."""
    reset = torch.zeros(SHAPE[:2], dtype=torch.bool, device="cpu")
    mask = ~reset
    reset[0, [37, 64, 100]], reset[1, [0, 70, 71, 127]] = True, True
    mask[0, :5], mask[0, 60:67], mask[1, 90], mask[1, 120:] = False, False, False, False
    return reset, mask


def with_padding(arguments: Arguments, mask: Tensor) -> Arguments:
    """Adds the mask, and puts NaN in every series of a scan wherever it is false."""
    names = arguments.keys() & {"u", "x", "delta", "dt", "z", "B", "C"}
    series = {name: arguments[name].clone() for name in names}
    for tensor in series.values():
        tensor[~mask] = torch.nan
    return arguments | series | {"mask": mask}


def reversed_axes(arguments: Arguments) -> Arguments:
    """The same values, with the first axis of each tensor adjacent in memory."""

    def flip(tensor: Tensor) -> Tensor:
        return tensor.permute(*range(tensor.ndim)[::-1])

    return {
        name: flip(flip(value).contiguous()) if isinstance(value, Tensor) else value
        for name, value in arguments.items()
    }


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
    subject: Subject,
    function: Callable[..., Any],
    arguments: Arguments,
    device: torch.device | str = "cpu",
    gradients: bool = True,
    by_channel: bool = True,
) -> dict[str, tuple[float, float]]:
    """The error and the limit for each result and gradient of `function`."""
    operator, generator = subject.operator, torch.Generator().manual_seed(1)
    declared = operator.inputs.type._fields
    x = operator.inputs.type(**{name: arguments[name] for name in arguments if name in declared})
    weights = {
        name: torch.randn(result.shape, generator=generator).to(result.dtype)
        for name, result in operator.allocate(x)._asdict().items()
    }
    evaluate = functools.partial(
        _evaluate, operator, arguments, weights, gradients and subject.has_gradients
    )
    got = evaluate(function, lambda each: each.to(device, copy=True))
    want = evaluate(
        functools.partial(subject.function, backend="reference"),
        lambda each: each.double() if _is_float(each) else each,
    )
    axes = {field.name: field.axes for field in operator.results.tensors}
    axes |= {f"grad {field.name}": field.axes for field in operator.inputs.floats}
    errors = {}
    for name, tensor in got.items():
        # The gradient of a parameter is a sum, and is measured as a whole.
        channels = "dim" if "dim" in axes[name] else "heads"
        has_channels = by_channel and {"batch", channels} <= set(axes[name])
        axis = axes[name].index(channels) if has_channels else None
        # Arithmetic follows the first input, so a wider one beside it has float32 accuracy.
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
    """The results, and the gradients of their sum with `weights`, which are shaped like them."""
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
            raise ValueError(f"the scan changed its input {name}")
    return results
