"""The operators, and all that the rest of the package needs to call them.

    y, final_state = SCAN(ScanInputs(u=u, delta=delta, A=A, B=B, C=C), backend="auto")

Callers check their users' arguments first, so that errors use the users' own names and layouts.
"""

from vortex_rs._migrations.operators import define_backward_operators
from vortex_rs.torch._ops.conv import CONV, CONV_STEP, ConvInputs, ConvResults, ConvStepInputs
from vortex_rs.torch._ops.delta import DELTA, DELTA_STEP, DeltaInputs, DeltaStepInputs
from vortex_rs.torch._ops.delta.inputs import check as check_delta_sizes
from vortex_rs.torch._ops.framework.checks import (
    check_integers,
    check_tensors,
    state_dtype,
)
from vortex_rs.torch._ops.framework.modes import (
    can_bypass_dispatcher,
    has_function_mode,
    has_hooks,
    has_saved_tensor_hooks,
    is_eager,
    is_hooked,
    is_plain_gradient,
    is_transformed,
)
from vortex_rs.torch._ops.framework.no_gradient import without_gradient
from vortex_rs.torch._ops.framework.padding import real_resets, unmasked
from vortex_rs.torch._ops.framework.recycling import recycled, recycled_bytes
from vortex_rs.torch._ops.framework.values import is_symbolic, may_be_true, refuse_repeats, require
from vortex_rs.torch._ops.norm import NORM, NormInputs
from vortex_rs.torch._ops.scan import SCAN, SCAN_AS_MAMBA, SCAN_STEP, ScanInputs, ScanStepInputs
from vortex_rs.torch._ops.scan.inputs import in_mamba_layout
from vortex_rs.torch._ops.ssd import SSD, SSD_STEP, SsdInputs, SsdStepInputs
from vortex_rs.torch._ops.ssd.inputs import check as check_ssd_sizes

__all__ = [
    "CONV",
    "CONV_STEP",
    "DELTA",
    "DELTA_STEP",
    "NORM",
    "SCAN",
    "SCAN_AS_MAMBA",
    "SCAN_STEP",
    "SSD",
    "SSD_STEP",
    "ConvInputs",
    "ConvResults",
    "ConvStepInputs",
    "DeltaInputs",
    "DeltaStepInputs",
    "NormInputs",
    "ScanInputs",
    "ScanStepInputs",
    "SsdInputs",
    "SsdStepInputs",
    "can_bypass_dispatcher",
    "check_delta_sizes",
    "check_integers",
    "check_ssd_sizes",
    "check_tensors",
    "has_function_mode",
    "has_hooks",
    "has_saved_tensor_hooks",
    "in_mamba_layout",
    "is_eager",
    "is_hooked",
    "is_plain_gradient",
    "is_symbolic",
    "is_transformed",
    "may_be_true",
    "real_resets",
    "recycled",
    "recycled_bytes",
    "refuse_repeats",
    "require",
    "state_dtype",
    "unmasked",
    "without_gradient",
]

# The index, which `vortex-rs parity` and the contract tests go through.
OPERATORS = (SCAN, SCAN_STEP, CONV, CONV_STEP, SSD, SSD_STEP, DELTA, DELTA_STEP, NORM)

define_backward_operators()
