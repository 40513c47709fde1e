"""Layers and accelerated models under `fully_shard`, in a group of one process."""

import copy

import pytest
import torch
import transformers
from torch import distributed

from tests.checks import assert_near
from vortex_rs._transformers import mamba1
from vortex_rs.mamba import MambaConfig, MambaLMHeadModel, accelerate
from vortex_rs.torch import VortexSSM

pytestmark = pytest.mark.skipif(not distributed.is_available(), reason="needs torch.distributed")


@pytest.fixture
def shard():
    from torch.distributed.fsdp import fully_shard
    from torch.testing._internal.distributed.fake_pg import FakeStore

    distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=1)
    mesh = distributed.init_device_mesh("cpu", (1,))
    yield lambda module: fully_shard(module, mesh=mesh)
    distributed.destroy_process_group()


@pytest.mark.filterwarnings("ignore:DTensor random")
def test_a_stable_layer_made_on_the_meta_device(shard):
    layer = shard(VortexSSM(4, 5, stable=True, device="meta")).to_empty(device="cpu")
    layer.reset_parameters()
    assert torch.equal(layer.log_neg_A.to_local(), VortexSSM(4, 5, stable=True).log_neg_A)
    layer(torch.randn(2, 3, 4)).sum().backward()
    assert layer.log_neg_A.grad.to_local().any()


def test_accelerate_after_sharding(shard, monkeypatch):
    torch.manual_seed(0)
    config = transformers.MambaConfig(vocab_size=20, hidden_size=8, num_hidden_layers=2)
    stock, ids = transformers.MambaForCausalLM(config), torch.randint(20, (2, 5))
    model, calls, scan = copy.deepcopy(stock), [], mamba1.SCAN
    for module in (model.backbone.layers[0].mixer, model):
        shard(module)
    accelerate(accelerate(model))
    monkeypatch.setattr(mamba1, "SCAN", lambda x: (calls.append(x), scan(x))[1])
    for each in (model, stock):
        each(ids, labels=ids, use_cache=False).loss.backward()
    assert len(calls) == 2
    for got, want in zip(model.parameters(), stock.parameters(), strict=True):
        assert_near(got.grad.to_local(), want.grad, 1e-3)


@pytest.mark.parametrize("ssm_cfg", [{}, {"layer": "Mamba2", "headdim": 4}])
def test_mamba_ssms_language_model(shard, ssm_cfg):
    torch.manual_seed(0)
    plain = MambaLMHeadModel(MambaConfig(8, n_layer=2, vocab_size=20, ssm_cfg=ssm_cfg))
    model, ids = copy.deepcopy(plain), torch.randint(20, (2, 5))
    for module in (*model.backbone.layers, model):
        shard(module)
    assert type(model.allocate_inference_cache(2, 9)[0][0]) is torch.Tensor
    for each in (model, plain):
        each(ids).logits.sin().sum().backward()
    for got, want in zip(model.parameters(), plain.parameters(), strict=True):
        assert_near(got.grad.to_local(), want.grad)
    assert torch.equal(model.generate(ids, 9), plain.generate(ids, 9))
