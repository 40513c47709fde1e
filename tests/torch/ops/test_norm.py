"""What the contract suite does not cover of the gated RMS norm."""

import pytest
import torch

from tests.backends import rust_variants
from tests.checks import results_and_gradients
from vortex_rs.torch import _ops
from vortex_rs.torch._ops.norm.cases import draw


@rust_variants
@pytest.mark.parametrize("norm_before_gate", [False, True])
def test_a_bad_row_spoils_no_other(variant, norm_before_gate):
    arguments = draw((4, 1, 19)) | {"norm_before_gate": norm_before_gate}
    arguments["x"][1, 0, 3] = torch.nan
    y, _, grad_x, _, grad_z = results_and_gradients(
        lambda **x: _ops.NORM(_ops.NormInputs(**x)), arguments
    )
    for tensor in (y, grad_x, grad_z):
        assert tensor.isnan().any(2).flatten().tolist() == [False, True, False, False]
