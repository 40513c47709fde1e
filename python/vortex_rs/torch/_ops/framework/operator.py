"""An operator over whole sequences, with gradients.

A module of kernels has these, which fill tensors that are allocated here:

    forward(x, results, checkpoints)
    backward(x, checkpoints, grad_results, gradients)
    checkpoint_shape(x)    only if the operator has checkpoints, which are otherwise None

`grad_results` has the type of the results, with None for any but the first that was not used.
`gradients` has the type of `x`, with an empty tensor for each float input that was given.
"""

import math
from typing import Any

import torch
from torch import Tensor

from vortex_rs.torch import _backends
from vortex_rs.torch._ops.framework import autograd, modes, vmap
from vortex_rs.torch._ops.framework.base import Base, Inputs, Results, define
from vortex_rs.torch._ops.framework.checks import state_dtype


class Operator(Base[Inputs, Results]):
    """It is two torch operators. Only if it has checkpoints are the parts in brackets there.

        name(backend, [keep], *inputs) -> *results, [checkpoints]
        name_grad(backend, [checkpoints], *grad_results, *inputs) -> a gradient for each float input

    The checkpoints are empty unless `keep`. They are flat, with room for at least two values, or
    the compiler would specialise on how many there are. The gradient of an absent input is empty,
    since `vmap` has no place for None.

    Args:
        checkpoint_axes: The axes of what the forward pass keeps for the backward pass, if anything.
    """

    def __init__(self, *args: Any, checkpoint_axes: str = "", **options: Any) -> None:
        self.checkpoint_axes = tuple(checkpoint_axes.split())
        super().__init__(*args, **options)

    def __call__(self, x: Inputs, backend: str = "auto") -> Results:
        backend = _backends.choose(backend, x[0], self.backends)
        if backend in self.plain:
            return self.plain[backend](x)
        tensors = self.inputs.present(x)
        if modes.can_bypass_dispatcher(tensors):
            results = self.allocate(x)
            self.kernels(backend).forward(x, results, None)
            return results
        if modes.may_have_tangents(tensors):
            return self.plain["reference"](x)
        if modes.is_differentiated_by_transform(tensors):
            outputs = self.function.apply(backend, *x)
        else:
            keep = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
            outputs = self.op(*self.leading(backend, keep), *x)
        found: Results = self.results.type(*outputs[: len(self.results.tensors)])
        return found

    def leading(self, backend: str, for_checkpoints: Any) -> tuple[Any, ...]:
        """The first arguments of either torch operator."""
        return (backend, for_checkpoints) if self.checkpoint_axes else (backend,)

    def parse(self, arguments: tuple[Any, ...]) -> tuple[str, Any, tuple[Any, ...], Inputs]:
        """The arguments of either torch operator: the backend, `keep` or the checkpoints (or None),
        the gradients of the results (if any), and the inputs.
        """
        first, count = 2 if self.checkpoint_axes else 1, len(self.inputs.type._fields)
        for_checkpoints = arguments[1] if self.checkpoint_axes else None
        x = self.inputs.type(*arguments[-count:])
        return arguments[0], for_checkpoints, arguments[first:-count], x

    def unflatten(self, checkpoints: Tensor, backend: str, x: Inputs) -> Tensor:
        shape = self.kernels(backend).checkpoint_shape(x)
        if (size := math.prod(shape)) < 2:
            checkpoints = checkpoints[..., :size]
        return torch.unflatten(checkpoints, -1, shape)

    def _register(self) -> None:
        keeps, inputs = bool(self.checkpoint_axes), self.inputs.schema()
        first, *others = (field.name for field in self.results.tensors)
        grads = ", ".join([f"Tensor grad_{first}", *(f"Tensor? grad_{name}" for name in others)])
        results, gradients = (
            ", ".join(["Tensor"] * count)
            for count in (len(self.results.tensors) + keeps, len(self.inputs.floats))
        )
        self.op = define(
            self.name,
            f"(str backend, {'bool keep, ' * keeps}{inputs}) -> ({results})",
            self.forward,
        )
        self.grad_op = define(
            f"{self.name}_grad",
            f"(str backend, {'Tensor checkpoints, ' * keeps}{grads}, {inputs}) -> ({gradients})",
            self.backward,
        )
        self.function = autograd.register(self)
        vmap.register(self)

    def forward(self, is_real: bool, *arguments: Any) -> tuple[Tensor, ...]:
        backend, keep, _, x = self.parse(arguments)
        if is_real:
            self.check(x)
        kernels, results = self.kernels(backend), self.allocate(x)
        if not self.checkpoint_axes:
            if is_real:
                kernels.forward(x, results, None)
            return tuple(results)
        size = torch.sym_max(math.prod(kernels.checkpoint_shape(x)), 2) if keep else 0
        checkpoints = x[0].new_empty(size, dtype=state_dtype(x[0]))
        if is_real:
            kernels.forward(x, results, self.unflatten(checkpoints, backend, x) if keep else None)
        return *results, checkpoints

    def backward(self, is_real: bool, *arguments: Any) -> tuple[Tensor, ...]:
        backend, checkpoints, grad_results, x = self.parse(arguments)
        floats = {field.name: getattr(x, field.name) for field in self.inputs.floats}
        found = {name: torch.empty_like(each) for name, each in floats.items() if each is not None}
        if is_real:
            self.check(x, grad_results)
            if checkpoints is not None:
                checkpoints = self.unflatten(checkpoints, backend, x)
            self.kernels(backend).backward(
                x, checkpoints, self.results.type(*grad_results), self.inputs.type(**found)
            )
        return tuple(found[name] if name in found else x[0].new_empty(0) for name in floats)
