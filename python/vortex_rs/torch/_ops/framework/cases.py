"""How an operator declares its checks, and the helpers that build inputs for them.

Each operator's folder has a module `cases` with `SPECS`, a dictionary of `ParitySpec`s. If a key is
the name of a function in `vortex_rs.torch`, the cases are arguments for that function.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from vortex_rs.torch._ops.framework.base import Base
from vortex_rs.torch._ops.framework.step import StepOperator

Arguments = dict[str, Any]

# Sequences, steps and channels. The last two fill neither a whole chunk nor a whole vector.
SHAPE = (2, 131, 19)


@dataclass(frozen=True, kw_only=True)
class ParitySpec:
    """All that `vortex-rs parity` and the contract tests need to know about one operator.

    Attributes:
        cases: Yields named arguments on which a wrong kernel gives a visibly wrong result.
        example: Returns arguments for a very small call, with every optional tensor. It takes other
            sizes as keywords: those in `large`, and the size of any axis that is named here.
        large: Sizes for `example` at which the CPU kernels use several threads.
        batch_axis: The axis of independent sequences or rows.
        channel_axis: A tensor with both this axis and `batch_axis` has its error measured for each
            channel, so that a large channel cannot hide the error of a small one. Other tensors,
            such as the gradients of parameters, are measured as a whole.
        time_axis: The axis of steps, whose size a compiled program must leave open.
        slot_indices: For a step operator, the input that picks each sequence's slot in the pool of
            states. `example` then also takes the number of `slots`.
        public_function: Set by `torch/_parity.py`, because an operator cannot import its caller.
    """

    operator: Base[Any, Any]
    cases: Callable[[], Iterator[tuple[str, Arguments]]]
    example: Callable[..., Arguments]
    large: Mapping[str, int]
    batch_axis: str
    channel_axis: str | None = None
    time_axis: str | None = None
    slot_indices: str | None = None
    public_function: Callable[..., Any] | None = None

    @property
    def has_gradients(self) -> bool:
        return not isinstance(self.operator, StepOperator)

    def run(self, *required: Tensor, backend: str, **rest: Any) -> Any:
        """Returns all the declared results. A step operator is given copies of its states."""
        if self.public_function is not None:
            return self.public_function(*required, backend=backend, **rest)
        operator: Any = self.operator
        x = operator.inputs.type(*required, **rest)
        if self.has_gradients:
            return operator(x, backend)
        states = {name: getattr(x, name).clone() for name in operator.states}
        with torch.no_grad():
            return operator(x._replace(**states), backend), *states.values()


def reset_and_mask() -> tuple[Tensor, Tensor]:
    """A reset and a mask for `SHAPE`, with changes at the ends of chunks and within them."""
    reset = torch.zeros(SHAPE[:2], dtype=torch.bool, device="cpu")
    mask = ~reset
    reset[0, [37, 64, 100]], reset[1, [0, 70, 71, 127]] = True, True
    mask[0, :5], mask[0, 60:67], mask[1, 90], mask[1, 120:] = False, False, False, False
    return reset, mask


def example_masks(batch: int, length: int) -> Arguments:
    """A `reset` and a `mask` of any size. Only the second sequence has padding in its first steps,
    and resets are rare enough that states last across chunks.
    """
    steps = torch.arange(length, device="cpu") + 7 * torch.arange(batch, device="cpu")[:, None]
    return {"reset": steps % 97 == 1, "mask": steps % 11 != 8}


def example_indices(batch: int, slots: int) -> Tensor:
    """A different slot for each sequence, if there are enough. The second sequence is padding."""
    rows = torch.arange(batch, device="cpu")
    return torch.where(rows == 1, -1, (slots - 1 - rows) % slots)


def with_padding(operator: Base[Any, Any], arguments: Arguments, **masks: Tensor) -> Arguments:
    """Adds a mask under its input's name. Where it is false, every float input whose axes start
    with the mask's axes is set to NaN.
    """
    ((name, mask),) = masks.items()
    axes = next(field.axes for field in operator.inputs.tensors if field.name == name)
    padded = {
        field.name: arguments[field.name].clone()
        for field in operator.inputs.floats
        if field.name in arguments and field.axes[: len(axes)] == axes
    }
    for tensor in padded.values():
        tensor[~mask] = torch.nan
    return arguments | padded | masks


def reversed_axes(arguments: Arguments) -> Arguments:
    """The same values, with the first axis of each tensor adjacent in memory."""

    def flip(tensor: Tensor) -> Tensor:
        return tensor.permute(*range(tensor.ndim)[::-1])

    return {
        name: flip(flip(value).contiguous()) if isinstance(value, Tensor) else value
        for name, value in arguments.items()
    }
