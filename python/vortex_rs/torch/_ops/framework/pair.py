"""The pair of torch operators, forward and backward, behind a differentiable operator.

    name(backend, [keep], *inputs) -> *results, [checkpoints]
    name_grad(backend, [checkpoints], *grad_results, *inputs) -> a gradient for each float input

The parts in brackets exist only for an operator with checkpoints: values that its forward pass
saves, if `keep` is true, for its backward pass. They are passed as a flat tensor of at least two
values, because the compiler would otherwise specialise on whether there are 0, 1 or more. The
gradient of an absent input is an empty tensor, because `vmap` cannot return None.

Each kernel backend is a module with these functions, which fill tensors that are allocated here:

    forward(x, results, checkpoints)
    backward(x, checkpoints, grad_results, gradients)
    checkpoint_shape(x)    only with checkpoints; without them, `checkpoints` is None

`grad_results` has the type of the results. Any entry but the first is None if that result was not
used. `gradients` has the type of `x`, with an uninitialised tensor for each float input given.
"""

import math
from typing import Any

import torch
from torch import Tensor

from vortex_rs.torch._ops.framework.base import Base, Inputs, Results
from vortex_rs.torch._ops.framework.checks import state_dtype
from vortex_rs.torch._ops.framework.library import define
from vortex_rs.torch._ops.framework.recycling import recycled


class OperatorPair(Base[Inputs, Results]):
    """Defines the two torch operators, `op` and `grad_op`, with no autograd or vmap rule yet.

    Args:
        checkpoint_axes: The names of the checkpoints' axes, if the operator has checkpoints.
    """

    def __init__(self, *args: Any, checkpoint_axes: str = "", **options: Any) -> None:
        super().__init__(*args, **options)
        self.checkpoint_axes = tuple(checkpoint_axes.split())
        keeps, inputs = bool(self.checkpoint_axes), self.inputs.schema()
        first, *others = (field.name for field in self.results.tensors)
        grads = ", ".join([f"Tensor grad_{first}", *(f"Tensor? grad_{name}" for name in others)])
        self.op = define(
            self.name,
            f"str backend, {'bool keep, ' * keeps}{inputs}",
            len(self.results.tensors) + keeps,
            self.forward,
        )
        self.grad_op = define(
            f"{self.name}_grad",
            f"str backend, {'Tensor checkpoints, ' * keeps}{grads}, {inputs}",
            len(self.inputs.floats),
            self.backward,
        )

    def leading(self, backend: str, keep_or_checkpoints: Any) -> tuple[Any, ...]:
        """The arguments that either torch operator takes first."""
        return (backend, keep_or_checkpoints) if self.checkpoint_axes else (backend,)

    def parse(self, arguments: tuple[Any, ...]) -> tuple[str, Any, tuple[Any, ...], Inputs]:
        """Splits the arguments of either torch operator into the backend, `keep` or the checkpoints
        (None without checkpoints), the gradients of the results (if any), and the inputs.
        """
        first, count = 2 if self.checkpoint_axes else 1, len(self.inputs.type._fields)
        keep_or_checkpoints = arguments[1] if self.checkpoint_axes else None
        x = self.inputs.type(*arguments[-count:])
        return arguments[0], keep_or_checkpoints, arguments[first:-count], x

    def unflatten(self, checkpoints: Tensor, backend: str, x: Inputs) -> Tensor:
        """Gives flat checkpoints the shape that the backend's kernels expect."""
        shape = self.kernels(backend).checkpoint_shape(x)
        if (size := math.prod(shape)) < 2:
            checkpoints = checkpoints[..., :size]
        return torch.unflatten(checkpoints, -1, shape)

    def forward(self, is_real: bool, *arguments: Any) -> tuple[Tensor, ...]:
        backend, keep, _, x = self.parse(arguments)
        if is_real:
            self.check(x)
        kernels, results = self.kernels(backend), self.allocate(x)
        if is_real:
            results = self.results.type(*map(recycled, results))
        if not self.checkpoint_axes:
            if is_real:
                kernels.forward(x, results, None)
            return tuple(results)
        size = torch.sym_max(math.prod(kernels.checkpoint_shape(x)), 2) if keep else 0
        checkpoints = x[0].new_empty(size, dtype=state_dtype(x[0]))
        if is_real:
            if size == 2:
                # The kernels do not write the padding, and outputs must be deterministic.
                checkpoints.zero_()
            kernels.forward(x, results, self.unflatten(checkpoints, backend, x) if keep else None)
        return *results, checkpoints

    def backward(self, is_real: bool, *arguments: Any) -> tuple[Tensor, ...]:
        backend, checkpoints, grad_results, x = self.parse(arguments)
        floats = {field.name: getattr(x, field.name) for field in self.inputs.floats}
        found = {name: torch.empty_like(each) for name, each in floats.items() if each is not None}
        if is_real:
            self.check(x, grad_results)
            found = {name: recycled(each) for name, each in found.items()}
            if checkpoints is not None:
                checkpoints = self.unflatten(checkpoints, backend, x)
            tensors = [found.get(field.name) for field in self.inputs.tensors]
            gradients = self.inputs.type(*tensors, *x[len(tensors) :])
            self.kernels(backend).backward(
                x, checkpoints, self.results.type(*grad_results), gradients
            )
        return tuple(found[name] if name in found else x[0].new_empty(0) for name in floats)
