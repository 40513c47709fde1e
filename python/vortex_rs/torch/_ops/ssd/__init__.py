"""Mamba-2's scan. Its decoding step is the scan's, with A expanded."""

from vortex_rs.torch._ops.operator import Operator
from vortex_rs.torch._ops.ssd import chunked, inputs, reference
from vortex_rs.torch._ops.ssd.inputs import SsdInputs, SsdResults

__all__ = ["SSD", "SsdInputs"]

SSD = Operator[SsdInputs, SsdResults](
    "ssd",
    SsdInputs,
    SsdResults,
    allocate=inputs.allocate,
    check=inputs.check,
    plain={"reference": reference.scan, "chunked": chunked.scan},
    kernels=("rust",),
    checkpoint_axes="batch checkpoints heads n head_dim",
)
