"""The RMS norm, with Mamba-2's gate."""

from vortex_rs.torch._ops.framework.operator import Operator
from vortex_rs.torch._ops.norm import inputs, reference
from vortex_rs.torch._ops.norm.inputs import NormInputs, NormResults

__all__ = ["NORM", "NormInputs"]

NORM = Operator[NormInputs, NormResults](
    "norm",
    NormInputs,
    NormResults,
    allocate=inputs.allocate,
    check=inputs.check,
    plain={"reference": reference.norm},
    kernels=("rust",),
    vmap_folds=("batch", "groups"),
)
