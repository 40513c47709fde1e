"""The backward operators that exported programs may hold.

They return a list, which `jacobian(vectorize=True)` cannot batch, so autograd does not use them.
"""

from typing import Any

import torch
from torch import Tensor

from vortex_rs.torch._ops.framework.operator import Operator


def define_backward(operator: Operator[Any, Any]) -> None:
    def backward(*arguments: Any) -> list[Tensor]:
        x = operator.parse(arguments)[3]
        pairs = zip(operator.inputs.floats, operator.grad_op(*arguments), strict=True)
        return [gradient for field, gradient in pairs if getattr(x, field.name) is not None]

    name, checkpoints = f"vortex_rs::{operator.name}_backward", bool(operator.checkpoint_axes)
    leading = f"str backend, {'Tensor checkpoints, ' * checkpoints}Tensor of_y, Tensor? of_state"
    schema = f"({leading}, {operator.inputs.schema()}) -> Tensor[]"
    torch.library.define(name, schema, tags=[torch.Tag.pt2_compliant_tag])
    torch.library.impl(name, "CompositeImplicitAutograd", backward)
