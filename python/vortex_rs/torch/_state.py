"""What a `VortexSSM` carries from one call to the next."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils import _pytree


class SSMState(NamedTuple):
    """The state of a `VortexSSM` after some steps.

    Attributes:
        scan: (batch, d_inner, d_state), in float32, or float64 for a float64 layer.
        conv: (batch, d_inner, d_conv − 1): the convolution's last inputs, oldest first.
    """

    scan: Tensor
    conv: Tensor

    @property
    def shape(self) -> torch.Size:
        """The shape of `scan`: (batch, d_inner, d_state)."""
        return self.scan.shape

    def detach(self) -> "SSMState":
        """The same values, cut from the autograd graph."""
        return SSMState(self.scan.detach(), self.conv.detach())

    def clone(self) -> "SSMState":
        """A copy of both tensors."""
        return SSMState(self.scan.clone(), self.conv.clone())

    def to(self, *args: Any, **kwargs: Any) -> "SSMState":
        """`Tensor.to` on both tensors."""
        return SSMState(self.scan.to(*args, **kwargs), self.conv.to(*args, **kwargs))


# Pickles name the public module, so that they outlive any move of this file.
SSMState.__module__ = "vortex_rs.torch"
torch.serialization.add_safe_globals([SSMState])
# `torch.export.save` needs a name for the class, and torch has no public way to register one.
if _register := getattr(_pytree, "_register_namedtuple", None):
    _register(SSMState, serialized_type_name="vortex_rs.torch.SSMState")
