"""An accelerated model's linear layers use our products, and stay torch's own modules."""

import pytest
import torch
from torch import nn

from tests.checks import assert_near
from tests.transformers.families import build
from tests.transformers.test_accelerate import IDS
from vortex_rs import _native, accelerate


def linear_layers(model):
    return [each for each in model.modules() if isinstance(each, nn.Linear)]


@pytest.mark.parametrize("family", ["mamba", "mamba2", "bamba", "qwen3_5", "lfm2"])
def test_every_linear_layer_is_ours_unless_it_has_a_hook(family, monkeypatch):
    model, seen, hooked, multiply = accelerate(build(family)), set(), [], _native.multiply

    def record(left, right, *others):
        seen.add(right.data_ptr())
        multiply(left, right, *others)

    monkeypatch.setattr(_native, "multiply", record)
    layers, logits = linear_layers(model), model(IDS).logits
    assert seen == {layer.weight.data_ptr() for layer in layers}
    assert {type(layer) for layer in layers} == {nn.Linear}

    seen.clear()
    for layer in layers:
        layer.register_forward_hook(lambda layer, *_: hooked.append(layer))
    assert_near(model(IDS).logits, logits)
    assert (seen, set(hooked)) == (set(), set(layers))


@torch.no_grad()
def test_hooks_get_the_models_own_modules():
    model, seen = accelerate(build("qwen3_5")), []
    with nn.modules.module.register_module_forward_hook(lambda module, *_: seen.append(module)):
        model(IDS)
    with_weights = {each for each in seen if list(each.parameters())}
    assert set(linear_layers(model)) <= with_weights <= set(model.modules())
