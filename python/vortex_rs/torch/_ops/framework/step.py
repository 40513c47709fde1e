"""An operator for decoding: it updates its states in place, and has no gradient.

Each kernel backend is a module with `step(x, output)`, which fills `output` and updates the states
among the inputs `x`.
"""

from typing import Any

import torch
from torch import Tensor

from vortex_rs._core.memory import overlaps_itself
from vortex_rs.torch import _backends
from vortex_rs.torch._ops.framework import modes
from vortex_rs.torch._ops.framework.base import Base, Inputs, Results
from vortex_rs.torch._ops.framework.library import define


class StepOperator(Base[Inputs, Results]):
    """The torch operator `name(backend, *inputs) -> output`. Call it with gradients off.

    Its first declared result is the output. The other results are its states, and each has the name
    of the input that is updated.
    """

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self.states = tuple(field.name for field in self.results.tensors[1:])
        parameters = f"str backend, {self.inputs.schema(written=self.states)}"
        self.op = define(self.name, parameters, 1, self._from_torch)

    def __call__(self, x: Inputs, backend: str = "auto") -> Tensor:
        backend, tensors = _backends.choose(backend, x[0], self.backends), self.inputs.present(x)
        if backend in self.plain:
            output: Tensor = self.plain[backend](x)[0]
        elif modes.can_bypass_dispatcher(tensors):
            output = self._run(backend, x)
        elif self._needs_reference(x, tensors):
            output = self.plain["reference"](x)[0]
        else:
            output = self.op(backend, *x)
        return output

    def _needs_reference(self, x: Inputs, tensors: list[Tensor]) -> bool:
        # The dispatcher cannot write back to a lazily negated view, such as `z.conj().imag`.
        is_negated = not torch.compiler.is_compiling() and any(
            getattr(x, name).is_neg() for name in self.states
        )
        return is_negated or modes.is_transformed(tensors) or modes.may_have_tangents(tensors)

    def _from_torch(self, is_real: bool, backend: str, *values: Any) -> tuple[Tensor]:
        x = self.inputs.type(*values)
        if not is_real:
            return (self.allocate(x)[0],)
        self.check(x)
        return (self._run(backend, x),)

    def _run(self, backend: str, x: Inputs) -> Tensor:
        results: tuple[Tensor, ...] = self.allocate(x)
        output, states = results[0], results[1:]
        for name in self.states:
            state = getattr(x, name)
            if not state.is_contiguous() and overlaps_itself(state.shape, state.stride()):
                raise ValueError(f"{name} has elements that share memory, as an expanded view does")
        self.kernels(backend).step(x, output)
        # Autograd then refuses a backward pass that saved the old values of a state.
        torch.autograd.graph.increment_version(states)
        return output
