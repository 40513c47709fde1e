"""Two operators that share no field name, axis name or form of results with the real ones.

The contract suite runs over them too, which shows that the framework assumes nothing about Mamba.
"""

from tests.torch.ops.toy import inputs, reference
from vortex_rs.torch._ops.framework.operator import Operator
from vortex_rs.torch._ops.framework.step import StepOperator

POOL = Operator(
    "toy_pool",
    inputs.PoolInputs,
    inputs.PoolResults,
    allocate=inputs.allocate,
    check=inputs.check,
    plain={"reference": reference.pool},
    kernels=("rust",),
    vmap_folds=("rows",),
)
TRACK = StepOperator(
    "toy_track",
    inputs.TrackInputs,
    inputs.TrackResults,
    allocate=inputs.allocate_step,
    check=inputs.check,
    plain={"reference": reference.track},
    kernels=("rust",),
)
