"""The first release's backward operators, which its exported training programs hold.

Each returns a list with a gradient for every float input that was given. Autograd now uses the
`_grad` operators instead, because `jacobian(vectorize=True)` cannot batch a list.
"""

from typing import Any

import torch
from torch import Tensor

_GRADIENTS = "Tensor of_y, Tensor? of_state"
_SCAN = (
    "Tensor u, Tensor delta, Tensor A, Tensor B, Tensor C, Tensor? D, Tensor? z, "
    "Tensor? delta_bias, Tensor? initial_state, Tensor? reset, Tensor? mask, "
    "bool delta_softplus, bool scale_input"
)
_CONV = (
    "Tensor x, Tensor weight, Tensor? bias, Tensor? initial_state, Tensor? reset, Tensor? mask, "
    "bool silu"
)


def define_backward_operators() -> None:
    """Call this once, after today's operators are registered."""
    _define("scan", f"str backend, Tensor checkpoints, {_GRADIENTS}", _SCAN)
    _define("conv", f"str backend, {_GRADIENTS}", _CONV)


def _define(operator: str, leading: str, inputs: str) -> None:
    grad_op = getattr(torch.ops.vortex_rs, f"{operator}_grad").default
    first_input = len(leading.split(","))

    def backward(*arguments: Any) -> list[Tensor]:
        # The float inputs come first, in the order of their gradients.
        pairs = zip(grad_op(*arguments), arguments[first_input:], strict=False)
        return [gradient for gradient, tensor in pairs if tensor is not None]

    name, schema = f"vortex_rs::{operator}_backward", f"({leading}, {inputs}) -> Tensor[]"
    torch.library.define(name, schema, tags=[torch.Tag.pt2_compliant_tag])
    torch.library.impl(name, "CompositeImplicitAutograd", backward)
