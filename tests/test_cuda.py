"""Whole layers, models and commands give on a GPU what they give on the CPU."""

import copy

import numpy as np
import pytest
import torch
import transformers

from tests.checks import assert_near
from tests.mamba.test_attention import make as attention
from tests.mamba.test_language_model import IDS as PROMPTS
from tests.mamba.test_language_model import MIXERS, twins
from tests.mamba.test_layers import LAYERS, in_parts, make, with_gradients
from tests.mamba.test_mamba3 import make as mamba3
from tests.shards.files import command, load
from tests.transformers.families import FAMILIES, build
from tests.transformers.test_packing import IDS, PADDINGS, collate
from vortex_rs.mamba import accelerate

DEVICE = "cuda"
pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def assert_same_on_both(run, module, *tensors, limit=1e-4):
    """`run` takes the module and the tensors, and gives a sequence of tensors."""
    want = run(module, *tensors)
    got = run(copy.deepcopy(module).to(DEVICE), *(each.to(DEVICE) for each in tensors))
    for on_gpu, on_cpu in zip(got, want, strict=True):
        assert on_gpu.device.type == DEVICE
        assert_near(on_gpu, on_cpu, limit)


@pytest.mark.parametrize("name", LAYERS)
def test_a_stand_in_layer_trains(name):
    assert_same_on_both(with_gradients, make(name), torch.randn(2, 11, 12))


@pytest.mark.parametrize("build", [mamba3, attention])
def test_mamba3_and_attention_train_and_continue(build):
    assert_same_on_both(with_gradients, build(), torch.randn(2, 11, 12))
    assert_same_on_both(lambda *a: in_parts(*a, [5, 6, 11])[:1], build(), torch.randn(2, 11, 12))


@pytest.mark.parametrize("name", ["first", "second"])
@torch.no_grad()
def test_a_stand_in_layer_continues_from_its_states(name):
    def run(layer, x):
        y, states = in_parts(layer, x, [5, 6, 11])
        return y, *states

    assert_same_on_both(run, make(name), torch.randn(2, 11, 12))


@torch.no_grad()
def test_a_stand_in_layer_takes_packed_documents():
    def run(layer, x, bounds):
        return [layer(x, cu_seqlens=bounds)]

    assert_same_on_both(run, make("second"), torch.randn(1, 11, 12), torch.tensor([0, 2, 2, 11]))


@pytest.mark.parametrize("name", ["first", "second"])
def test_a_stand_in_layer_trains_under_autocast(name):
    layer, x = make(name).to(DEVICE), torch.randn(2, 11, 12, device=DEVICE)
    want = with_gradients(layer, x)
    with torch.autocast(DEVICE, torch.bfloat16):
        y = layer(x.requires_grad_())
    assert y.dtype == torch.bfloat16
    assert_near(y, want[0], 0.05)
    layer.zero_grad()
    y.backward(want[0].cos().bfloat16())
    assert_near(x.grad, want[1], 0.05)
    assert all(each.grad.isfinite().all() for each in layer.parameters())


@pytest.mark.parametrize("family", MIXERS)
def test_the_stand_in_language_model_generates(family):
    def run(model, ids):
        found = model.generate(ids, 16, return_dict_in_generate=True, output_scores=True, cg=True)
        return found.sequences, *found.scores

    assert_same_on_both(run, twins(family, fused_add_norm=True)[0], PROMPTS)


@pytest.mark.parametrize("family", FAMILIES)
@torch.no_grad()
def test_an_accelerated_model_keeps_packed_documents_apart(family):
    def run(model):
        return [model(**{name: x.to(model.device) for name, x in collate().items()}).logits]

    assert_same_on_both(run, accelerate(build(family)))


@pytest.mark.parametrize("family", ["mamba", "mamba2", "jamba", "falcon_h1"])
@torch.no_grad()
def test_an_accelerated_model_skips_padding_between_cached_calls(family):
    def run(model, ids, mask):
        cache = transformers.DynamicCache(config=model.config)
        logits = [
            model(ids[:, start:end], attention_mask=mask[:, :end], cache=cache).logits
            for start, end in ((0, 8), (8, 9), (9, 14))
        ]
        return [torch.cat(logits, 1)[mask.bool()]]

    assert_same_on_both(run, accelerate(build(family)), IDS, PADDINGS)


def test_a_harvest(tmp_path, tiny_model):
    text, found = tmp_path / "a.txt", []
    text.write_text("Naïve text,\nover two lines. " * 12, "utf-8")
    for device in (DEVICE, "cpu"):
        out, flags = tmp_path / device, ["--layer=1", "--context=20", f"--device={device}"]
        command("harvest", tiny_model, text, *flags, "--out", out)
        found.append(load(out / "shard-00000.safetensors")["activations"])
    np.testing.assert_allclose(*found, atol=1e-5)
