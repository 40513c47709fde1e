"""Sites that are given by a module's name."""

import peft
import pytest
import torch
import transformers

from tests.atlas.torch import test_splice_models as unusual
from tests.atlas.torch.test_splice import IDS, build, hooks
from vortex_rs.atlas.torch.interface import Stack, checked_layer


def seen_at(model, layer, ids=IDS[:2]):
    seen = []
    with Stack.of(model).hook(layer, lambda h: seen.append(h) or h)():
        model(ids)
    [h] = seen
    return h


@torch.no_grad()
def test_a_name_means_the_output_and_with_a_suffix_the_input():
    model, want = build("llama"), {}
    block = model.model.layers[1]
    with (
        block.mlp.down_proj.register_forward_hook(lambda _, x, y: want.update(x=x[0], y=y)),
        block.input_layernorm.register_forward_hook(lambda _, x, y: want.update(normed=y)),
    ):
        model(IDS[:2])
    assert torch.equal(seen_at(model, "model.layers.1.mlp"), want["y"])
    assert torch.equal(seen_at(model, "model.layers.1.mlp.down_proj:input"), want["x"])
    assert Stack.of(model).layer("model.layers.1.mlp.down_proj:input").width == 32
    # Llama passes its attention everything by keyword.
    assert torch.equal(seen_at(model, "model.layers.1.self_attn:input"), want["normed"])


@torch.no_grad()
def test_an_input_that_is_passed_by_another_keyword():
    model = build("llama")
    want, block = seen_at(model, "layers.1.mlp:input"), model.model.layers[1]

    class ByKeyword(torch.nn.Sequential):
        def forward(self, h):
            return self[0](x=h)

    block.mlp = ByKeyword(block.mlp)
    assert torch.equal(seen_at(model, "layers.1.mlp.0:input"), want)


@pytest.mark.slow
def test_every_form_of_a_name_fits_every_form_of_the_model():
    model = build("gpt_neox")
    mlp = model.gpt_neox.layers[2].mlp
    adapted = peft.get_peft_model(model, peft.LoraConfig(target_modules=["dense"]))
    for form in (model, model.gpt_neox, adapted, torch.compile(model), torch.compile(adapted)):
        stack = Stack.of(form)
        for prefix in ("", "gpt_neox.", "_orig_mod.gpt_neox.", "base_model.model.gpt_neox."):
            site = stack.layer(prefix + "layers.2.mlp").site
            assert stack.owner.get_submodule(site.module) is mlp


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        ("transformer.h.1.mpl", r"no such module. The nearest names are 'transformer.h.1.mlp', "),
        ("h.1.atn:input", r"nearest names are 'transformer.h.1.attn:input', "),
        ("transformer.h.1.mlp:inputs", r"nearest names are 'transformer.h.1.mlp:input', "),
        ("transformer.h.-1", "no such module"),
        ("transformer.h", "a ModuleList that the model never calls"),
        ("transformer.wpe", r"output has shape \(1, 5, 16\) for 2 sequences of 5 tokens"),
        ("transformer.wte:input", r"input has shape \(2, 5\)"),
        ("lm_head", "not a part of the text model, GPT2Model"),
        ("transformer", "not a part of the text model"),
    ],
)
def test_a_bad_name_is_refused(layer, message):
    model = build("gpt2")
    with pytest.raises(ValueError, match=message):
        Stack.of(model).layer(layer)
    assert not any(hooks(model))


@pytest.mark.parametrize("layer", ["", ":input", "3", -1, 1.5, True])
def test_a_layer_is_an_index_or_a_name(layer):
    with pytest.raises((TypeError, ValueError), match="layer is"):
        checked_layer(layer)


@pytest.mark.parametrize(
    ("family", "layer", "message"),
    [
        ("albert", "encoder.albert_layer_groups.0", "runs 3 times"),
        ("bert", "encoder", "output is not a tensor"),
        ("opt", "decoder.layers.1.fc1:input", r"shape \(10, 16\)"),
        ("xlnet", "layer.1.ff", r"shape \(5, 2, 16\)"),
        ("longformer", "encoder.layer.1.attention.self.query", r"shape \(12, 2, 16\)"),
    ],
)
def test_a_module_without_one_row_for_each_token_is_refused(family, layer, message):
    with pytest.raises(ValueError, match=message):
        Stack.of(unusual.build(family, "")).layer(layer)


def test_a_width_that_equals_the_length_hides_no_transposition():
    class Transposed(torch.nn.Identity):
        def forward(self, x):
            return x.mT

    config = transformers.GPT2Config(vocab_size=50, n_embd=5, n_layer=1, n_head=1)
    model = transformers.GPT2Model(config)
    model.h[0].mlp = torch.nn.Sequential(Transposed(), Transposed())
    with pytest.raises(ValueError, match=r"shape \(3, 5, 7\)"):
        Stack.of(model).layer("h.0.mlp.0")


def test_a_model_that_pads_its_input():
    found = Stack.of(unusual.build("longformer", "")).layer("encoder.layer.1.intermediate")
    assert (found.width, found.is_padded) == (32, True)


def test_a_module_that_runs_twice_only_on_some_input_is_refused_then():
    class Chunked(torch.nn.Sequential):
        def forward(self, h):
            return torch.cat([self[0](part.contiguous()) for part in h.split(8, 1)], 1)

    model = build("gpt2")
    model.transformer.h[1].mlp = Chunked(model.transformer.h[1].mlp)
    with pytest.raises(ValueError, match=r"h\.1\.mlp\.0 ran twice"):
        seen_at(model, "h.1.mlp.0")
