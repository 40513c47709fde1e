import copy
import json
import shutil

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers

from tests.shards.files import command, contents, load, refusal
from tests.shards.marks import slow_except
from vortex_rs import shards
from vortex_rs._harvest import network, run, texts
from vortex_rs.atlas.torch.digest import digest

TEXT = "Naïve text,\nover two lines. " * 12


def test_shards_hold_the_models_states_and_its_rotary_base(tmp_path, tiny_model, monkeypatch):
    monkeypatch.setattr(run, "_SHARD_BYTES", 5000)
    monkeypatch.setattr(texts, "BLOCK", 50)
    text, out, atlas = tmp_path / "a.txt", tmp_path / "out", tmp_path / "atlas"
    text.write_text(TEXT, "utf-8")
    flags = ["--layer=1", "--context=20", "--batch-size=3", "--out", out]
    assert len(command("harvest", tiny_model, text, *flags)["written"]) > 1
    parts = [load(path) for path in sorted(out.iterdir())]
    x, ids, mask = (
        np.concatenate([part[name] for part in parts])
        for name in ("activations", "token_ids", "attention_mask")
    )
    whole = transformers.AutoTokenizer.from_pretrained(tiny_model)(TEXT)["input_ids"]
    assert (ids[:, 1:][mask[:, 1:]].tolist(), ids[:, 0].any()) == (whole[1:], False)
    model = transformers.AutoModel.from_pretrained(tiny_model)
    want = model(torch.from_numpy(ids), output_hidden_states=True).hidden_states[1].detach()
    np.testing.assert_allclose(x[mask], want[mask], atol=1e-6)

    assert shards.fit(out).config.rope_base == 500
    assert command("fit", out, "--out", atlas, "--ridge=1")["config"]["rope_base"] == 500
    assert command("fit", out, "--out", atlas, "--rope-base=7")["config"]["rope_base"] == 7


@pytest.mark.parametrize(
    ("content", "flags", "cause"),
    [
        (b"", [], "no text in"),
        (b"text", ["--layer=4"], "hidden states 0 to 3"),
        (b"text", ["--context=257"], "only 256 positions"),
        (b"text", ["--context=1"], "special tokens"),
        (b"text", ["--device=abacus"], "device is 'abacus'"),
        (b"text", ["--pack"], "no end token"),
        (b"text", ["--max-tokens=0"], "max_tokens is 0"),
        (b"text", ["--column=body"], "has no columns"),
    ],
)
def test_bad_input(tmp_path, tiny_model, content, flags, cause):
    (tmp_path / "a.txt").write_bytes(content)
    given = ["--layer=1", "--context=8", "--out", tmp_path / "out", *flags]
    assert cause in refusal("harvest", tiny_model, tmp_path, *given)
    assert not (tmp_path / "out").exists()


def test_a_base_for_each_type_of_layer():
    config = transformers.Gemma3TextConfig(num_hidden_layers=6)
    assert [network.rope_base(config, layer) for layer in (0, 5, 6)] == [1e4, 1e4, 1e6]
    assert network.rope_base(transformers.GPT2Config(), 1) is None


@pytest.fixture
def text(tmp_path):
    (tmp_path / "a.txt").write_text(TEXT, "utf-8")
    return tmp_path / "a.txt"


def test_several_layers_are_as_if_harvested_apart(tmp_path, tiny_model, text):
    flags = ["--context=20", "--out", tmp_path / "both", "--layer=3", "--layer=1", "--layer=3"]
    assert len(command("harvest", tiny_model, text, *flags)["written"]) == 2
    for layer in (1, 3):
        shards.harvest(tiny_model, text, tmp_path / f"{layer}", layer=[layer], context=20)
        assert contents(tmp_path / f"{layer}") == contents(tmp_path / "both" / f"layer-{layer}")
    assert "layer-1" in refusal("fit", tmp_path / "both", "--out", tmp_path / "atlas")


SIZES = {"vocab_size": 257, "hidden_size": 16, "num_hidden_layers": 3}
HEADS = SIZES | {"num_attention_heads": 2, "intermediate_size": 32}
CONFIGS = {
    "gpt2": lambda: transformers.GPT2Config(**SIZES, n_head=2, bos_token_id=0, eos_token_id=0),
    "mamba": lambda: transformers.MambaConfig(**SIZES),
    "roberta": lambda: transformers.RobertaConfig(**HEADS, max_position_embeddings=22),
    "t5": lambda: transformers.T5Config(vocab_size=257, d_model=16, num_layers=3, num_heads=2),
    "albert": lambda: transformers.AlbertConfig(**HEADS, embedding_size=8),
}


def other_model(folder, tiny_model, config):
    shutil.copytree(tiny_model, folder)
    torch.manual_seed(0)
    model = transformers.AutoModel.from_config(config).eval()
    model.save_pretrained(folder)
    return model.get_encoder() if config.is_encoder_decoder else model


@pytest.mark.parametrize("kind", slow_except(CONFIGS, "gpt2", "t5"))
def test_every_layer_is_the_hidden_state(tmp_path, tiny_model, text, kind):
    model = other_model(tmp_path / "m", tiny_model, CONFIGS[kind]())
    for layers in ([0], [1, 2], [3]):
        out = tmp_path / f"out{layers[0]}"
        paths = shards.harvest(tmp_path / "m", text, out, layer=layers, context=20)
        for layer, found in zip(layers, map(load, paths), strict=True):
            ids, mask = (torch.from_numpy(found[k]).long() for k in ("token_ids", "attention_mask"))
            states = model(ids, attention_mask=mask, output_hidden_states=True).hidden_states
            want = (states[layer] * mask[..., None]).detach()
            np.testing.assert_allclose(found["activations"], want, atol=1e-5)


# In each, rows depend on padding whatever the mask says: by a Fourier transform, a convolution,
# the choice of rotary frequencies, or the choice between sparse and full attention.
LONG_ROPE = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [9.0] * 4}
SENSITIVE = {
    "fnet": lambda: transformers.FNetConfig(**SIZES, intermediate_size=32),
    "convbert": lambda: transformers.ConvBertConfig(**HEADS, embedding_size=16),
    "phi3": lambda: transformers.Phi3Config(
        **HEADS, pad_token_id=0, original_max_position_embeddings=18, rope_parameters=LONG_ROPE
    ),
    "bigbird": lambda: transformers.BigBirdConfig(**HEADS, block_size=2, num_random_blocks=1),
}


@pytest.mark.parametrize("kind", slow_except(SENSITIVE, "fnet", "phi3"))
def test_short_windows_have_the_rows_of_an_unpadded_run(tmp_path, tiny_model, kind):
    config = SENSITIVE[kind]()
    config.initializer_range = 0.5
    model = other_model(tmp_path / "m", tiny_model, config)
    (tmp_path / "a.csv").write_text("text\nabcd\n" + "Longer than one window\nfour\n" * 2)
    [path] = shards.harvest(tmp_path / "m", tmp_path / "a.csv", tmp_path / "x", layer=2, context=20)
    x, ids, mask = (load(path)[name] for name in ("activations", "token_ids", "attention_mask"))
    assert mask.sum(1).tolist() == [5, 20, 4, 5, 20, 4, 5] and not x[~mask].any()
    for found, row, real in zip(x, torch.from_numpy(ids).long(), mask, strict=True):
        want = copy.deepcopy(model)(row[real][None], output_hidden_states=True).hidden_states[2]
        np.testing.assert_allclose(found[real], want[0].detach(), atol=1e-4)


SEQUENCE_TO_SEQUENCE = {"vocab_size": 257, "d_model": 16, "pad_token_id": 0} | {
    f"{part}_{name}": size
    for part in ("encoder", "decoder")
    for name, size in (("layers", 2), ("attention_heads", 2), ("ffn_dim", 32))
}


def test_marians_positions_are_computed(tmp_path, tiny_model, text):
    torch.manual_seed(0)
    config = transformers.MarianConfig(**SEQUENCE_TO_SEQUENCE, decoder_start_token_id=0)
    model = transformers.MarianMTModel(config).eval()
    model.save_pretrained(shutil.copytree(tiny_model, tmp_path / "m"))
    [found] = map(load, shards.harvest(tmp_path / "m", text, tmp_path / "x", layer=2, context=20))
    want = model.get_encoder()(torch.from_numpy(found["token_ids"][:1])).last_hidden_state
    np.testing.assert_allclose(found["activations"][:1], want.detach(), atol=1e-5)


def test_a_model_of_speech_is_refused(tmp_path, tiny_model, text):
    other_model(tmp_path / "m", tiny_model, transformers.WhisperConfig(**SEQUENCE_TO_SEQUENCE))
    with pytest.raises(ValueError, match="takes input_features, and not token ids"):
        activations(tmp_path / "m", text, tmp_path / "out", layer=1)
    assert not (tmp_path / "out").exists()


def test_shards_hold_the_digest(tmp_path, tiny_model, text):
    [path] = shards.harvest(tiny_model, text, tmp_path / "out", layer=1, context=20)
    want = digest(transformers.AutoModelForCausalLM.from_pretrained(tiny_model))
    with safetensors.safe_open(path, "numpy") as file:
        assert want and json.loads(file.metadata()["digest"]) == want


def test_blocks_after_the_deepest_layer_are_not_run(tmp_path, tiny_model, text):
    runs = []

    def count(module, *_):
        if type(module).__name__ == "LlamaAttention":
            runs.append(module.layer_idx)

    def forget_the_start(items, *_):
        runs.clear()
        return items

    with torch.nn.modules.module.register_module_forward_hook(count):
        options = {"context": 20, "batch_size": 10, "progress": forget_the_start}
        shards.harvest(tiny_model, text, tmp_path / "out", layer=[1, 2], **options)
    assert runs == [0, 1, 0, 1]


@pytest.mark.parametrize("context", [21, 22, 300])
def test_robertas_positions_start_at_two(tmp_path, tiny_model, text, context):
    other_model(tmp_path / "m", tiny_model, CONFIGS["roberta"]())
    with pytest.raises(ValueError, match="has only 20 positions"):
        shards.harvest(tmp_path / "m", text, tmp_path / "out", layer=1, context=context)


def renamed(folder, tiny_model, rename):
    path = shutil.copytree(tiny_model, folder) / "model.safetensors"
    weights = {rename(name): x.clone() for name, x in safetensors.torch.load_file(path).items()}
    weights.pop(None, None)
    safetensors.torch.save_file(weights, path, {"format": "pt"})
    return folder


def activations(model, text, out, layer=2):
    [path] = shards.harvest(model, text, out, layer=layer, context=20)
    return load(path)["activations"]


@pytest.mark.parametrize(
    "rename",
    [
        lambda name: "_orig_mod." + name,
        lambda name: "module." + name,
        lambda name: "_orig_mod.module." + name,
        lambda name: name.replace(".mlp.", "._orig_mod.mlp."),
        lambda name: None if "lm_head" in name or "layers.2" in name else name,
    ],
)
def test_a_checkpoint_that_has_what_the_layer_needs(tmp_path, tiny_model, text, rename):
    found = activations(renamed(tmp_path / "m", tiny_model, rename), text, tmp_path / "found")
    assert np.array_equal(found, activations(tiny_model, text, tmp_path / "want"))


@pytest.mark.parametrize(
    ("rename", "named"),
    [
        (lambda name: "net." + name, "embed_tokens.weight"),
        (lambda name: None if "layers.1.mlp.up" in name else name, "layers.1.mlp.up_proj.weight"),
    ],
)
def test_missing_weights_are_named(tmp_path, tiny_model, text, rename, named):
    with pytest.raises(ValueError, match=f"lacks weights that layer 2 needs.*{named}"):
        activations(renamed(tmp_path / "m", tiny_model, rename), text, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_missing_buffer_that_only_chooses_experts_is_named(tmp_path, tiny_model, text):
    experts = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
    config = transformers.Glm4MoeConfig(**HEADS, **experts, num_key_value_heads=2)
    other_model(tmp_path / "whole", tiny_model, config)
    lost = "layers.1.mlp.gate.e_score_correction_bias"
    model = renamed(tmp_path / "m", tmp_path / "whole", lambda name: None if name == lost else name)
    with pytest.raises(ValueError, match=f"lacks weights that layer 2 needs.*{lost}"):
        activations(model, text, tmp_path / "out")
    want = activations(tmp_path / "whole", text, tmp_path / "want", layer=1)
    assert np.array_equal(activations(model, text, tmp_path / "out", layer=1), want)


def test_a_token_with_no_embedding(tmp_path, tiny_model, text):
    model = shutil.copytree(tiny_model, tmp_path / "m")
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    tokenizer.add_special_tokens({"pad_token": "[PAD]"})
    tokenizer.save_pretrained(model)
    want = activations(tiny_model, text, tmp_path / "want")
    assert np.array_equal(activations(model, text, tmp_path / "found"), want)
    text.write_text("one [PAD] too many")
    with pytest.raises(ValueError, match=r"'\[PAD\]', with id 257, .* only 257 tokens"):
        activations(model, text, tmp_path / "refused")
    assert not (tmp_path / "refused").exists()
