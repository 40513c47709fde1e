"""`Mamba2Simple`, against the function that the original calls."""

import pytest
import torch

from tests.checks import assert_all_near, assert_near
from vortex_rs.mamba import Mamba2, mamba_split_conv1d_scan_combined
from vortex_rs.mamba.compat import Mamba2Simple

SIZES = {"d_state": 5, "headdim": 4, "ngroups": 2}


def test_it_starts_as_mamba2_does():
    torch.manual_seed(0)
    simple = Mamba2Simple(12, **SIZES)
    torch.manual_seed(0)
    full, x = Mamba2(12, **SIZES), torch.randn(2, 9, 12)
    torch.testing.assert_close(simple.state_dict(), full.state_dict(), rtol=0, atol=0)
    assert_near(simple(x), full(x))


@pytest.mark.parametrize("use_mem_eff_path", [True, False])
def test_learnable_states_and_documents(use_mem_eff_path):
    m = Mamba2Simple(12, **SIZES, learnable_init_states=True, use_mem_eff_path=use_mem_eff_path)
    m.init_states.data.normal_()
    x, seq_idx = torch.randn(2, 9, 12), torch.tensor([[0] * 4 + [1] * 5] * 2)
    weights = m.conv1d.weight[:, 0], m.conv1d.bias, m.dt_bias, -m.A_log.exp(), m.D
    first = m.init_states.expand(2, -1, -1, -1)
    gated = mamba_split_conv1d_scan_combined(
        m.in_proj(x), *weights, 4, first, seq_idx, headdim=4, ngroups=2
    )
    groups = gated.view(2, 9, 2 if use_mem_eff_path else 1, -1)
    want = m.out_proj((groups / (groups.square().mean(3, True) + 1e-5).sqrt()).flatten(2))
    pairs = ((y, *torch.autograd.grad(y.sin().sum(), m.init_states)) for y in (m(x, seq_idx), want))
    assert_all_near(*pairs)
