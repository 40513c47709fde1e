"""`splice` with an atlas that records where it came from, and which rows it left out."""

import copy
import dataclasses

import peft
import pytest
import torch
import transformers
from torch.testing import assert_close

import vortex_rs as vx
from tests.atlas.torch.test_splice import IDS, atlas_of, bend, build
from vortex_rs import shards
from vortex_rs.atlas._provenance import Provenance


@pytest.fixture(scope="module")
def harvested(tmp_path_factory, tiny_model):
    folder = tmp_path_factory.mktemp("splice")
    (folder / "text.txt").write_text("".join(map(chr, range(40, 120))) * 9)
    return shards.harvest(tiny_model, folder / "text.txt", folder / "x", layer=2, context=32)


def load(folder, **options):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **options)


def assert_refused_unless_unchecked(atlas, model, layer, message):
    with pytest.raises(ValueError, match=message + ".*check_origin=False"):
        atlas.splice(model, bend, layer)
    with atlas.splice(model, bend, layer, check_origin=False):
        spliced = model(IDS[:2]).logits
    assert not torch.equal(spliced, model(IDS[:2]).logits)


def test_the_weights_decide_and_names_do_not(harvested, tiny_model, tmp_path):
    atlas, model = shards.fit(harvested), load(tiny_model)
    model.save_pretrained(tmp_path / "renamed")
    renamed = load(tmp_path / "renamed", dtype=torch.bfloat16)
    with atlas.splice(renamed, bend):
        spliced = renamed(IDS[:2]).logits
    assert not torch.equal(spliced, renamed(IDS[:2]).logits)

    assert_refused_unless_unchecked(atlas, model, 1, "layer is 1, but .* fitted on layer 2")
    other = f"fitted on {tiny_model.name}, but model is a "
    assert_refused_unless_unchecked(atlas, build("gpt2"), None, other + "GPT2LMHeadModel")
    model.model.layers[0].mlp.up_proj.weight.detach().add_(1e-5)
    assert_refused_unless_unchecked(atlas, model, None, other + ".*weights differ")


@pytest.mark.slow
def test_a_harvested_adapter_is_needed_in_any_dtype(harvested, tiny_model, tmp_path):
    config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
    torch.manual_seed(0)
    peft.get_peft_model(load(tiny_model), config).save_pretrained(tmp_path / "lora")
    text = harvested[0].parents[1] / "text.txt"
    atlas = shards.fit(shards.harvest(tmp_path / "lora", text, tmp_path / "x", layer=2, context=32))
    assert_refused_unless_unchecked(atlas, load(tiny_model), None, "weights differ")
    for dtype in (torch.bfloat16, torch.float16, torch.float32):
        model = peft.PeftModel.from_pretrained(load(tiny_model, dtype=dtype), tmp_path / "lora")
        atlas.splice(model, bend)
    atlas.splice(copy.deepcopy(model).merge_and_unload(), bend)
    model.get_decoder().layers[0].mlp.up_proj.scale_layer(2)
    assert_refused_unless_unchecked(atlas, model, None, "weights differ")


def test_without_a_digest_the_names_decide(tiny_model):
    atlas = dataclasses.replace(atlas_of("gpt2", 1), _provenance=Provenance(model="openai/gpt2"))
    message = f"fitted on openai/gpt2, but model is a LlamaForCausalLM from {tiny_model.name}"
    assert_refused_unless_unchecked(atlas, load(tiny_model), 1, message)


def test_an_atlas_of_cleaned_activations_is_refused(harvested, tiny_model, tmp_path):
    shards.apply(shards.fit(harvested), harvested, tmp_path / "clean")
    atlas = shards.fit(tmp_path / "clean")
    assert_refused_unless_unchecked(
        atlas, load(tiny_model), None, "cleaned activations, but .* raw"
    )


@pytest.mark.parametrize(
    ("hook", "right"),
    [
        ("blocks.0.hook_resid_pre", 0),
        ("blocks.1.hook_resid_post", 2),
        # The last of hidden_states has been through the final norm.
        ("blocks.2.hook_resid_post", None),
        ("blocks.1.hook_mlp_out", None),
    ],
)
def test_a_saelens_hook_names_one_layer(hook, right):
    atlas, model = (
        dataclasses.replace(atlas_of("gpt2", 1), _provenance=Provenance(hook=hook)),
        build("gpt2"),
    )
    for layer in range(4):
        if layer == right:
            atlas.splice(model, bend, layer)
        else:
            assert_refused_unless_unchecked(atlas, model, layer, f"fitted on {hook}")


@torch.no_grad()
def test_excluded_tokens_are_not_shown_and_stay_as_they_are(harvested, tiny_model):
    config = vx.AtlasConfig(token_frequency_degree=0, sink_positions=0)
    atlas = shards.fit(harvested, config=config, exclude_tokens=[10, 20], max_norm=None)
    model, shown = load(tiny_model), []
    kept = (IDS != 10) & (IDS != 20)
    h = model(IDS, output_hidden_states=True).hidden_states[2]
    with atlas.splice(model, lambda rows: shown.append(rows) or rows + 1):
        edited = model(IDS, output_hidden_states=True).hidden_states[2]
        with pytest.raises(ValueError, match="call the model with input_ids"):
            model(inputs_embeds=h)
    assert not kept.all()
    assert_close(shown[0], atlas.transform(h)[kept])
    assert torch.equal((edited != h).any(-1), kept)


@pytest.mark.parametrize(
    ("recorded", "same", "other"),
    [
        ({"layer": 2}, ["transformer.h.1", "h.2:input", "h.2.ln_1:input"], ["h.2", "h.1.mlp"]),
        ({"layer": "h.1"}, [2, "transformer.h.1"], [1, "h.1:input"]),
        ({"layer": "transformer.h.1.mlp"}, ["h.1.mlp"], [2, "h.0.mlp", "h.1.mlp:input"]),
        ({"layer": "layers.1.mlp"}, [], ["h.1.mlp"]),
        ({"hook": "blocks.2.hook_resid_post"}, ["h.2", "ln_f:input"], [3, "h.2.mlp"]),
        ({"hook": "transformer.h.1"}, [2], [1, "h.1.attn"]),
    ],
    ids=str,
)
def test_sites_are_compared_and_their_names_are_not(recorded, same, other):
    atlas = dataclasses.replace(atlas_of("gpt2", 1), _provenance=Provenance(**recorded))
    model = build("gpt2")
    for layer in same:
        atlas.splice(model, bend, layer)
    for layer in other:
        assert_refused_unless_unchecked(atlas, model, layer, "but this atlas was fitted on")
