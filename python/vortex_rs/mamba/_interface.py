"""The private names of this package that `_transformers` and `_stand_ins` may import."""

from vortex_rs.mamba._documents import (
    SequenceMasks,
    index_changes,
    last_real,
    previous_real,
    sequence_masks,
)
from vortex_rs.mamba._mixer_ops import (
    SILU,
    limits_dt,
    project_delta,
    step_conv,
    step_scan,
    step_ssd,
)
from vortex_rs.mamba._originals import STAND_IN_MARK, is_original_imported
from vortex_rs.torch._ops import is_symbolic, may_be_true, require

__all__ = [
    "SILU",
    "STAND_IN_MARK",
    "SequenceMasks",
    "index_changes",
    "is_original_imported",
    "is_symbolic",
    "last_real",
    "limits_dt",
    "may_be_true",
    "previous_real",
    "project_delta",
    "require",
    "sequence_masks",
    "step_conv",
    "step_scan",
    "step_ssd",
]
