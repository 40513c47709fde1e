"""`harvest` of a module's output or input."""

import numpy as np
import pytest
import torch
import transformers

from tests.harvest.test_adapters import adapted
from tests.harvest.test_harvest import CONFIGS, HEADS, other_model
from tests.shards.files import command, contents, load, refusal
from vortex_rs import Atlas, shards

MLP = "model.layers.1.mlp"
HIDDEN = f"{MLP}.down_proj:input"


@pytest.fixture
def text(tmp_path):
    (tmp_path / "a.txt").write_text("".join(map(chr, range(40, 120))) * 2)
    return tmp_path / "a.txt"


def assert_as_a_plain_hook(path, model, layer):
    found, seen = load(path), []
    name, _, is_input = layer.partition(":")
    ids, mask = torch.from_numpy(found["token_ids"]).long(), found["attention_mask"]
    module = model.get_submodule(name)
    with module.register_forward_hook(lambda _, args, y: seen.append(args[0] if is_input else y)):
        model(ids)
    want = seen[0][0] if isinstance(seen[0], tuple) else seen[0]
    np.testing.assert_allclose(
        found["activations"][mask], want.detach()[mask], rtol=1e-4, atol=1e-7
    )


def test_sites_are_harvested_together_and_an_atlas_records_its_own(tmp_path, tiny_model, text):
    out, attention = tmp_path / "out", "model.layers.0.self_attn"
    flags = [f"--layer={each}" for each in (HIDDEN, MLP, 3, attention)]
    written = command("harvest", tiny_model, text, *flags, "--context=32", "--out", out)["written"]
    folders = ["3", attention, MLP, f"{MLP}.down_proj-input"]
    assert written == [str(out / f"layer-{each}" / "shard-00000.safetensors") for each in folders]
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny_model)
    for path, layer in zip(written, ("model.norm", attention, MLP, HIDDEN), strict=True):
        assert_as_a_plain_hook(out / path, model, layer)

    assert f"layer-{MLP}," in refusal("fit", out, "--out", tmp_path / "atlas")
    assert command("fit", written[3], "--out", tmp_path / "atlas")["layer"] == HIDDEN
    atlas, shown = Atlas.load(tmp_path / "atlas"), []
    with atlas.splice(model, lambda x: shown.append(x) or x):
        model(torch.from_numpy(load(out / written[3])["token_ids"][:1]).long())
    assert (atlas.layer, shown[0].shape[-1]) == (HIDDEN, 32)
    with pytest.raises(ValueError, match=f"layer {MLP}, but .* layer {attention}"):
        shards.score(shards.fit(written[2]), written[1])


def test_other_sites_are_not_mixed_in(tmp_path, tiny_model, text):
    def harvest(out, layer):
        return shards.harvest(tiny_model, text, tmp_path / out, layer=layer, context=32)

    assert harvest("two", [MLP, HIDDEN]) == harvest("two", [HIDDEN, MLP, MLP])
    harvest("one", MLP)
    assert contents(tmp_path / "one") == contents(tmp_path / "two" / f"layer-{MLP}")
    for out, layer in (("two", [MLP, 1]), ("two", MLP), ("one", HIDDEN), ("one", 2)):
        with pytest.raises(ValueError, match="would be mixed"):
            harvest(out, layer)


def test_nothing_after_the_site_is_run(tmp_path, tiny_model, text):
    model, runs = transformers.AutoModel.from_pretrained(tiny_model), []
    model.layers[1].mlp.down_proj.register_forward_hook(lambda *_: runs.append(1))
    options = {"layer": HIDDEN, "context": 32, "progress": lambda items, *_: runs.clear() or items}
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny_model)
    [path] = shards.harvest(model, text, tmp_path / "out", tokenizer=tokenizer, **options)
    assert not runs
    assert_as_a_plain_hook(path, model, HIDDEN.removeprefix("model."))


def test_a_name_beside_an_index_that_no_hook_gives(tmp_path, tiny_model, text):
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny_model)
    model.model.layers[0].register_forward_hook(lambda module, args, output: output + 1)
    options = {"context": 32, "tokenizer": transformers.AutoTokenizer.from_pretrained(tiny_model)}
    paths = shards.harvest(model, text, tmp_path / "out", layer=[1, MLP], **options)
    for path, layer in zip(paths, ("model.layers.1:input", MLP), strict=True):
        assert_as_a_plain_hook(path, model, layer)


@pytest.mark.slow
def test_a_site_in_an_adapter(tmp_path, tiny_model, text):
    model = adapted(tmp_path / "lora", tiny_model)
    [path] = shards.harvest(tmp_path / "lora", text, tmp_path / "out", layer=MLP, context=32)
    assert_as_a_plain_hook(path, model.eval(), f"base_model.model.{MLP}")
    shards.fit(path).splice(model, torch.relu)


@pytest.mark.slow
def test_a_site_has_the_rotary_base_of_its_block(tmp_path, tiny_model, text):
    types = ["sliding_attention", "full_attention", "sliding_attention"]
    config = transformers.Gemma3TextConfig(**HEADS, num_key_value_heads=2, layer_types=types)
    other_model(tmp_path / "m", tiny_model, config)
    layers = [f"model.layers.{n}.mlp" for n in range(3)]
    paths = shards.harvest(tmp_path / "m", text, tmp_path / "out", layer=layers, context=32)
    assert [shards.fit(path).config.rope_base for path in paths] == [1e4, 1e6, 1e4]


@pytest.mark.parametrize(
    ("kind", "layer", "cause"),
    [
        (None, "model.layer.1.mlp", f"nearest names are '{MLP}'"),
        (None, "lm_head", "no such module"),
        (None, "model.embed_tokens:input", "has shape (2, 5)"),
        (None, ":input", "expected an integer or a module's name"),
        (None, "-1", "expected at least 0"),
        ("albert", "encoder.albert_layer_groups.0", "runs 3 times"),
    ],
)
def test_bad_sites(tmp_path, tiny_model, text, kind, layer, cause):
    if kind:
        other_model(tmp_path / "m", tiny_model, CONFIGS[kind]())
    flags = [f"--layer={layer}", "--layer=1", "--context=8", "--out", tmp_path / "out"]
    found = refusal("harvest", tmp_path / "m" if kind else tiny_model, text, *flags)
    assert cause in found.replace("'layers.", "'model.layers.")
    assert not (tmp_path / "out").exists()


def test_two_names_cannot_share_a_folder(tmp_path, tiny_model, text):
    with pytest.raises(ValueError, match="would share the folder layer-a-input"):
        shards.harvest(tiny_model, text, tmp_path, layer=["a:input", "a-input"], context=8)
