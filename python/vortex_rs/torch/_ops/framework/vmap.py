"""The `torch.vmap` rules of an operator. Where they can, they run all the samples in one call.

They do so by *folding* the samples into an axis along which the operator's work is independent: as
more sequences, say, or as more channels in groups of their own. A fold is the set of axes that grow
together, such as the channels and their groups, and each operator declares its folds. One can be
used if every tensor that differs between samples, going in or coming out, has one of its axes. If
none can, each sample gets a call of its own.
"""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from vortex_rs.torch._ops.framework.library import as_returned, as_tuple
from vortex_rs.torch._ops.framework.pair import OperatorPair

Axes = tuple[str, ...]


class _Argument(NamedTuple):
    """An argument. If `varies`, it is a tensor with samples on an axis ahead of its own `axes`."""

    given: Any
    axes: Axes
    varies: bool

    def sample(self, index: int) -> Any:
        return self.given[index] if self.varies else self.given

    def folded(self, fold: Axes, samples: int) -> Any:
        axis = _find(fold, self.axes)
        if self.given is None or axis is None:
            return self.given
        each = self.given if self.varies else self.given.expand(samples, *self.given.shape)
        return each.movedim(0, axis).flatten(axis, axis + 1)


def register(operator: OperatorPair[Any, Any], folds: list[Axes]) -> None:
    torch.library.register_vmap(operator.op, functools.partial(_forward, operator, folds))
    torch.library.register_vmap(operator.grad_op, functools.partial(_backward, operator, folds))


def _forward(
    operator: OperatorPair[Any, Any], folds: list[Axes], info: Any, in_dims: Any, *arguments: Any
) -> Any:
    backend, keep, _, x = operator.parse(arguments)
    inputs = _arguments(x, operator.parse(in_dims)[3], [f.axes for f in operator.inputs.tensors])

    def call(*values: Any) -> tuple[Tensor, ...]:
        outputs = as_tuple(operator.op(*operator.leading(backend, keep), *values))
        if not keep:
            return outputs[: len(operator.results.tensors)]
        return *outputs[:-1], operator.unflatten(
            outputs[-1], backend, operator.inputs.type(*values)
        )

    axes = [field.axes for field in operator.results.tensors]
    found = _map(
        call, folds, inputs, axes + [operator.checkpoint_axes] * bool(keep), info.batch_size
    )
    if operator.checkpoint_axes:
        found.append(found.pop().flatten(1) if keep else found[0].new_empty(info.batch_size, 0))
    return as_returned(tuple(found)), as_returned((0,) * len(found))


def _backward(
    operator: OperatorPair[Any, Any], folds: list[Axes], info: Any, in_dims: Any, *arguments: Any
) -> Any:
    backend, checkpoints, grads, x = operator.parse(arguments)
    _, checkpoints_dim, grad_dims, dims = operator.parse(in_dims)
    inputs = _arguments(x, dims, [field.axes for field in operator.inputs.tensors])
    saved = _arguments([checkpoints], [checkpoints_dim], [operator.checkpoint_axes])[0]
    if checkpoints is not None:
        first = operator.inputs.type(*(value.sample(0) for value in inputs))
        saved = saved._replace(given=operator.unflatten(saved.given, backend, first))
    floats = operator.inputs.floats
    given = [field for field in floats if getattr(x, field.name) is not None]

    def call(checkpoints: Tensor | None, *values: Any) -> tuple[Tensor, ...]:
        flat = None if checkpoints is None else checkpoints.flatten()
        outputs = as_tuple(operator.grad_op(*operator.leading(backend, flat), *values))
        return tuple(each for field, each in zip(floats, outputs, strict=True) if field in given)

    grad_values = _arguments(grads, grad_dims, [field.axes for field in operator.results.tensors])
    found = iter(
        _map(call, folds, [saved, *grad_values, *inputs], [f.axes for f in given], info.batch_size)
    )
    gradients = (
        next(found) if field in given else inputs[0].given.new_empty(info.batch_size, 0)
        for field in floats
    )
    return as_returned(tuple(gradients)), as_returned((0,) * len(floats))


def _arguments(given: Any, dims: Any, axes: list[Axes]) -> list[_Argument]:
    """Moves each tensor's samples to its first axis. Values past the end of `axes` are options."""
    return [
        _Argument(
            value if dim is None else value.movedim(dim, 0),
            axes[i] if i < len(axes) else (),
            dim is not None,
        )
        for i, (value, dim) in enumerate(zip(given, dims, strict=True))
    ]


def _map(
    call: Any, folds: list[Axes], values: list[_Argument], result_axes: list[Axes], samples: int
) -> list[Tensor]:
    """The results of `call` for each sample, on a new first axis."""
    differing = [value.axes for value in values if value.varies] + result_axes
    for fold in folds:
        if all(_find(fold, axes) is not None for axes in differing):
            results = call(*(value.folded(fold, samples) for value in values))
            return [
                _unfolded(result, _find(fold, axes) or 0, samples)
                for result, axes in zip(results, result_axes, strict=True)
            ]
    each = [call(*(value.sample(index) for value in values)) for index in range(samples)]
    return [torch.stack(results) for results in zip(*each, strict=True)]


def _find(fold: Axes, axes: Axes) -> int | None:
    return next((index for index, axis in enumerate(axes) if axis in fold), None)


def _unfolded(result: Tensor, axis: int, samples: int) -> Tensor:
    size = result.shape[axis] // max(samples, 1)
    return torch.unflatten(result, axis, (samples, size)).movedim(axis, 0)
