"""The causal depthwise convolution, over sequences and for a few steps."""

from vortex_rs.torch._ops.conv import inputs, reference
from vortex_rs.torch._ops.conv.inputs import (
    ConvInputs,
    ConvResults,
    ConvStepInputs,
    ConvStepResults,
)
from vortex_rs.torch._ops.framework.operator import Operator
from vortex_rs.torch._ops.framework.step import StepOperator

__all__ = ["CONV", "CONV_STEP", "ConvInputs", "ConvResults", "ConvStepInputs"]

_KERNELS = ("rust", "triton")

CONV = Operator[ConvInputs, ConvResults](
    "conv",
    ConvInputs,
    ConvResults,
    allocate=inputs.allocate,
    check=inputs.check,
    plain={"reference": reference.conv},
    kernels=_KERNELS,
    vmap_folds=("batch", "dim"),
)
CONV_STEP = StepOperator[ConvStepInputs, ConvStepResults](
    "conv_step",
    ConvStepInputs,
    ConvStepResults,
    allocate=inputs.allocate_step,
    check=inputs.check_step,
    plain={"reference": reference.step},
    kernels=_KERNELS,
)
