"""The RMS norm, with Mamba-2's gate."""

from vortex_rs.torch._ops.norm import inputs, reference
from vortex_rs.torch._ops.norm.inputs import NormInputs, NormResults
from vortex_rs.torch._ops.operator import Operator

__all__ = ["NORM", "NormInputs"]

NORM = Operator[NormInputs, NormResults](
    "norm",
    NormInputs,
    NormResults,
    allocate=inputs.allocate,
    check=inputs.check,
    plain={"reference": reference.norm},
    kernels=("rust",),
)
