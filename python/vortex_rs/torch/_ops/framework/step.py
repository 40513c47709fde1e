"""An operator for decoding: it updates a state in place, and has no gradient.

A module of kernels has `step(x, y)`, which fills y and updates the state among the inputs.
"""

from typing import Any

import torch
from torch import Tensor

from vortex_rs._core.memory import overlaps_itself
from vortex_rs.torch import _backends
from vortex_rs.torch._ops.framework import modes
from vortex_rs.torch._ops.framework.base import Base, Inputs, Results, define


class StepOperator(Base[Inputs, Results]):
    """It is the torch operator `name(backend, *inputs) -> y`. Its results are declared as y and the
    state, which has the name of the input that it is. Call it with gradients off.
    """

    def __call__(self, x: Inputs, backend: str = "auto") -> Tensor:
        backend, tensors = _backends.choose(backend, x[0], self.backends), self.inputs.present(x)
        if backend in self.plain:
            y: Tensor = self.plain[backend](x)[0]
        elif modes.can_bypass_dispatcher(tensors):
            y = self._run(backend, x)
        elif self._needs_reference(x, tensors):
            y = self.plain["reference"](x)[0]
        else:
            y = self.op(backend, *x)
        return y

    def _needs_reference(self, x: Inputs, tensors: list[Tensor]) -> bool:
        # The dispatcher cannot write back to a view that stores minus its values.
        is_negated = not torch.compiler.is_compiling() and getattr(x, self.state).is_neg()
        return is_negated or modes.is_transformed(tensors) or modes.may_have_tangents(tensors)

    def _register(self) -> None:
        self.state = self.results.tensors[1].name
        schema = f"(str backend, {self.inputs.schema(written=self.state)}) -> Tensor"
        self.op = define(self.name, schema, self._from_torch)

    def _from_torch(self, is_real: bool, backend: str, *values: Any) -> Any:
        x = self.inputs.type(*values)
        if not is_real:
            return self.allocate(x)[0]
        self.check(x)
        return self._run(backend, x)

    def _run(self, backend: str, x: Inputs) -> Tensor:
        results: tuple[Tensor, ...] = self.allocate(x)
        y, state = results
        if not state.is_contiguous() and overlaps_itself(state.shape, state.stride()):
            raise ValueError(
                f"{self.state} has elements that share memory, as an expanded view does"
            )
        self.kernels(backend).step(x, y)
        # So that autograd refuses to use what was saved of the old values.
        torch.autograd.graph.increment_version(state)
        return y
