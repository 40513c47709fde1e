"""A differentiable operator, and the route that each call of it takes."""

from typing import Any

import torch
from torch import Tensor

from vortex_rs.torch import _backends
from vortex_rs.torch._ops.framework import autograd, modes, vmap
from vortex_rs.torch._ops.framework.base import Inputs, Results
from vortex_rs.torch._ops.framework.library import as_tuple
from vortex_rs.torch._ops.framework.pair import OperatorPair
from vortex_rs.torch._ops.framework.recycling import recycled


class Operator(OperatorPair[Inputs, Results]):
    """An operator with gradients. `pair.py` says which functions its kernel backends must have.

    Args:
        vmap_folds: The sets of axes into which `torch.vmap` may fold its samples, in order of
            preference. Each is a string of axis names; see `vmap.py`.
    """

    def __init__(self, *args: Any, vmap_folds: tuple[str, ...] = (), **options: Any) -> None:
        super().__init__(*args, **options)
        self.function = autograd.register(self)
        vmap.register(self, [tuple(fold.split()) for fold in vmap_folds])

    def __call__(self, x: Inputs, backend: str = "auto") -> Results:
        backend = _backends.choose(backend, x[0], self.backends)
        if backend in self.plain:
            return self.plain[backend](x)
        tensors = self.inputs.present(x)
        if modes.can_bypass_dispatcher(tensors):
            results: Results = self.results.type(*map(recycled, self.allocate(x)))
            self.kernels(backend).forward(x, results, None)
            return results
        if modes.may_have_tangents(tensors):
            return self.plain["reference"](x)
        if modes.is_differentiated_by_transform(tensors):
            outputs = self.function.apply(backend, *x)
        else:
            keep = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
            outputs = self.op(*self.leading(backend, keep), *x)
        found: Results = self.results.type(*as_tuple(outputs)[: len(self.results.tensors)])
        return found

    def gradients(self, x: Inputs, *grad_results: Tensor | None) -> list[Tensor | None]:
        """The gradient of each float input, or None if it is absent, without autograd's graph.

        It is for an operator with no checkpoints. Only the first result's gradient is required.
        """
        backend = _backends.choose("auto", x[0], self.backends)
        floats = {field.name: getattr(x, field.name) for field in self.inputs.floats}
        if backend not in self.plain:
            found = as_tuple(self.grad_op(backend, *grad_results, *x))
            return [
                None if each is None else grad
                for each, grad in zip(floats.values(), found, strict=True)
            ]
        named = dict(zip(self.inputs.type._fields, x, strict=True))
        given = {name: each for name, each in floats.items() if each is not None}
        results, back = torch.func.vjp(
            lambda given: self.plain[backend](type(x)(**named | given)), given
        )[:2]
        pairs = zip(results, grad_results, strict=True)
        (grads,) = back(results._make(torch.zeros_like(y) if g is None else g for y, g in pairs))
        return [grads.get(name) for name in floats]
