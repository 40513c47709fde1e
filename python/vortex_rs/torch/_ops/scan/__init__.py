"""The selective scan, over sequences and for one step."""

import functools

from vortex_rs.torch._ops.framework.operator import Operator
from vortex_rs.torch._ops.framework.step import StepOperator
from vortex_rs.torch._ops.scan import inputs, reference
from vortex_rs.torch._ops.scan.inputs import (
    ScanInputs,
    ScanResults,
    ScanStepInputs,
    ScanStepResults,
)

__all__ = ["SCAN", "SCAN_AS_MAMBA", "SCAN_STEP", "ScanInputs", "ScanStepInputs"]

_KERNELS = ("rust", "triton")
_scan = functools.partial(
    Operator[ScanInputs, ScanResults],
    inputs=ScanInputs,
    results=ScanResults,
    check=inputs.check,
    kernels=_KERNELS,
    checkpoint_axes="batch checkpoints n dim",
    vmap_folds=("batch", "dim B_groups C_groups"),
)

SCAN = _scan("scan", allocate=inputs.allocate, plain={"reference": reference.scan})
# The same scan, but the kernels write y directly in mamba_ssm's layout, which saves a copy.
SCAN_AS_MAMBA = _scan(
    "scan_as_mamba", allocate=inputs.allocate_as_mamba, plain={"reference": reference.scan_as_mamba}
)
SCAN_STEP = StepOperator[ScanStepInputs, ScanStepResults](
    "scan_step",
    ScanStepInputs,
    ScanStepResults,
    allocate=inputs.allocate_step,
    check=inputs.check,
    plain={"reference": reference.step},
    kernels=_KERNELS,
)
