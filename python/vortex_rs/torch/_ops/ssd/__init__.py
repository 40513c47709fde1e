"""Mamba-2's scan, over sequences and for one step."""

from vortex_rs.torch._ops.framework.operator import Operator
from vortex_rs.torch._ops.framework.step import StepOperator
from vortex_rs.torch._ops.ssd import chunked, inputs, reference
from vortex_rs.torch._ops.ssd.inputs import SsdInputs, SsdResults, SsdStepInputs, SsdStepResults

__all__ = ["SSD", "SSD_STEP", "SsdInputs", "SsdStepInputs"]

SSD = Operator[SsdInputs, SsdResults](
    "ssd",
    SsdInputs,
    SsdResults,
    allocate=inputs.allocate,
    check=inputs.check,
    plain={"reference": reference.scan, "chunked": chunked.scan},
    kernels=("rust",),
    checkpoint_axes="batch checkpoints heads n head_dim",
    vmap_folds=("batch", "heads groups"),
)
SSD_STEP = StepOperator[SsdStepInputs, SsdStepResults](
    "ssd_step",
    SsdStepInputs,
    SsdStepResults,
    allocate=inputs.allocate_step,
    check=inputs.check,
    plain={"reference": reference.step},
    kernels=("rust", "triton"),
)
