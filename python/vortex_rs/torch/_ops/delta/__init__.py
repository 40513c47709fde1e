"""The gated delta rule, over sequences and for one step."""

from vortex_rs.torch._ops.delta import chunked, inputs, reference
from vortex_rs.torch._ops.delta.inputs import (
    DeltaInputs,
    DeltaResults,
    DeltaStepInputs,
    DeltaStepResults,
)
from vortex_rs.torch._ops.framework.operator import Operator
from vortex_rs.torch._ops.framework.step import StepOperator

__all__ = ["DELTA", "DELTA_STEP", "DeltaInputs", "DeltaStepInputs"]

DELTA = Operator[DeltaInputs, DeltaResults](
    "delta_rule",
    DeltaInputs,
    DeltaResults,
    allocate=inputs.allocate,
    check=inputs.check,
    plain={"reference": reference.scan, "chunked": chunked.scan},
    kernels=("rust",),
    checkpoint_axes="batch checkpoints heads key_dim value_dim",
    vmap_folds=("batch",),
)
DELTA_STEP = StepOperator[DeltaStepInputs, DeltaStepResults](
    "delta_step",
    DeltaStepInputs,
    DeltaStepResults,
    allocate=inputs.allocate_step,
    check=inputs.check,
    plain={"reference": reference.step},
    kernels=("rust",),
)
