"""`splice`, on small models with random weights."""

import copy
import functools

import numpy as np
import pytest
import torch
import transformers
from torch.testing import assert_close

import vortex_rs as vx
from vortex_rs import shards

DEVICES = ["cpu", *(["cuda"] if torch.cuda.is_available() else [])]
SIZES = {"vocab_size": 50, "hidden_size": 16, "num_hidden_layers": 3, "initializer_range": 0.3}
HEADS = {"num_attention_heads": 2}
FAMILIES = {
    "gpt2": HEADS,
    "llama": HEADS | {"intermediate_size": 32},
    "gpt_neox": HEADS | {"intermediate_size": 32},
    "mistral": HEADS | {"intermediate_size": 32, "num_key_value_heads": 1, "sliding_window": 4},
    "opt": HEADS | {"ffn_dim": 32, "init_std": 0.3},
    "bloom": HEADS,
    "mamba": {"state_size": 4},
    "recurrent_gemma": HEADS | {"intermediate_size": 32, "w_init_variance_scale": 1.0},
}
RECURRENT_CACHES_COUNT = hasattr(transformers.cache_utils.LinearAttentionLayer, "get_seq_length")
IDS = torch.randint(3, 50, (64, 16), generator=torch.Generator().manual_seed(0))
LEFT = torch.arange(7) >= torch.tensor([[0], [3], [6]])
PROMPTS = {"input_ids": IDS[:3, :7] * LEFT, "attention_mask": LEFT.long()}
MIXING = torch.randn(16, 16, generator=torch.Generator().manual_seed(1)) / 4


def families(names, quick):
    """Runs a test for each family, and marks all but the `quick` ones as slow."""
    cases = [pytest.param(name, marks=() if name in quick else pytest.mark.slow) for name in names]
    return pytest.mark.parametrize("family", cases)


every_family = families(FAMILIES, quick=("gpt2",))


def build(family, device="cpu"):
    special = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None}
    config = transformers.AutoConfig.for_model(family, **SIZES, **FAMILIES[family], **special)
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(config).eval().to(device)


@functools.cache
def atlas_of(family, layer):
    with torch.no_grad():
        x = build(family)(IDS, output_hidden_states=True).hidden_states[layer]
    return vx.fit_atlas(x, IDS, config=vx.AtlasConfig(4, sink_positions=1, token_effects=20))


def bend(rows):
    return torch.tanh(rows @ MIXING.to(rows))


def hooks(model):
    return [(*m._forward_hooks, *m._forward_pre_hooks) for m in model.modules()]


def cache_of(output):
    """The arguments that continue from an output's cache, whose name varies between releases."""
    [name] = (name for name, value in output.items() if isinstance(value, transformers.Cache))
    return {name: output[name], "use_cache": True}


def generated(model, prompts=PROMPTS, **options):
    prompts = {name: value.to(model.device) for name, value in prompts.items()}
    extra = {"output_logits": True, "return_dict_in_generate": True, "do_sample": False}
    found = model.generate(**prompts, max_new_tokens=10, **extra, **options)
    return found.sequences[:, -10:], torch.stack(found.logits, 1)


@every_family
@pytest.mark.parametrize("layer", range(4))
def test_the_layer_becomes_the_edit_of_what_transform_gives(family, layer):
    model, atlas, shown = build(family), atlas_of(family, layer), []
    with torch.no_grad():
        plain = model(IDS[:4], output_hidden_states=True)
        with atlas.splice(model, lambda rows: shown.append(rows) or bend(rows), layer):
            spliced = model(IDS[:4], output_hidden_states=True)
    h = plain.hidden_states[layer]
    clean = atlas.transform(h, IDS[:4])
    assert_close(shown[0], clean[:, 1:].flatten(0, 1))
    assert not torch.allclose(spliced.logits[:, 1:], plain.logits[:, 1:], atol=1e-2)
    assert_close(spliced.logits[:, 0], plain.logits[:, 0])
    # Bloom records its first hidden state before the first block is called.
    if (family, layer) != ("bloom", 0):
        want = atlas.inverse_transform(bend(clean), IDS[:4])
        assert_close(spliced.hidden_states[layer][:, 1:], want[:, 1:])


@every_family
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_identity_changes_nothing(family, device, dtype):
    model = build(family, device).to(dtype)

    def results():
        logits = model(**{name: x.to(device) for name, x in PROMPTS.items()}).logits
        gradients = torch.autograd.grad(logits.sin().sum(), list(model.parameters()))
        return logits, *gradients, *generated(model)

    want = results()
    for layer in (0, 2, 3):
        with atlas_of(family, layer).splice(model, lambda rows: rows, layer):
            # A GPU's own kernels may add in any order.
            assert_close(results(), want, **({"rtol": 0, "atol": 0} if device == "cpu" else {}))


@every_family
@pytest.mark.parametrize("device", DEVICES)
def test_cached_generation_equals_uncached_and_each_prompt_alone(family, device):
    model, near = build(family, device), {"rtol": 1e-3, "atol": 1e-3}
    plain = generated(model)
    with atlas_of(family, 1).splice(model, bend, 1):
        want = generated(model, use_cache=False)
        assert not torch.equal(want[0], plain[0])
        assert_close(generated(model), want, **near)
        if family == "recurrent_gemma":
            # Even unspliced, its padding leaks and its beams differ without the cache.
            return
        if family != "mamba":
            assert_close(generated(model, cache_implementation="static"), want, **near)
        for i, real in enumerate(LEFT):
            alone = generated(model, {"input_ids": PROMPTS["input_ids"][i, real][None]})
            assert_close(alone, tuple(each[i : i + 1] for each in want), **near)
        beams = [generated(model, num_beams=2, use_cache=use)[0] for use in (True, False)]
        assert torch.equal(*beams)


@pytest.mark.parametrize("family", ["gpt2", "llama", "mamba"])
@torch.no_grad()
def test_a_loop_by_hand_from_a_cache_made_before(family):
    model, atlas, shown = build(family), atlas_of(family, 1), []
    clean = atlas.transform(model(IDS, output_hidden_states=True).hidden_states[1], IDS)
    cached = cache_of(model(IDS[:2, :5], use_cache=True))
    with atlas.splice(model, lambda rows: shown.append(rows) or rows, 1):
        if family == "mamba" and not RECURRENT_CACHES_COUNT:
            with pytest.raises(ValueError, match="cannot tell how many tokens"):
                model(IDS[:2, 5:6], **cached)
            return
        for step in range(5, 9):
            model(IDS[:2, step : step + 1], **cached)
    assert_close(torch.stack(shown, 1), clean[:2, 5:9], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_padding_and_sinks_are_not_shown(attention, cache):
    model, shown = build("llama"), []
    model.set_attn_implementation(attention)
    with atlas_of("llama", 1).splice(model, lambda rows: shown.append(len(rows)) or rows, 1):
        generated(model, cache_implementation=cache)
    assert shown == [6 + 3 + 0] + [3] * 9


@torch.no_grad()
def test_packed_documents_follow_their_position_ids():
    model = build("llama")
    with atlas_of("llama", 2).splice(model, bend, 2):
        apart = model(IDS[:2, :5]).logits
        positions = torch.arange(5).repeat(2)[None]
        packed = model(IDS[:2, :5].reshape(1, 10), position_ids=positions, use_cache=False).logits
    assert_close(packed.view_as(apart), apart, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("reentrant", [False, True])
def test_an_edit_trains_with_or_without_checkpointing(reentrant):
    model, edit, found = build("llama").train(), torch.nn.Linear(16, 16), []
    for _ in range(2):
        with atlas_of("llama", 1).splice(model, edit, 1):
            losses = [model(ids, labels=ids).loss for ids in (IDS[:2], IDS[2:5, :9])]
        sum(losses).backward()
        found.append([edit.weight.grad, model.model.embed_tokens.weight.grad])
        edit.zero_grad()
        model.zero_grad()
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert all(gradient.any() for gradient in found[0])
    assert_close(*found)


@torch.no_grad()
@pytest.mark.slow
def test_edits_in_place_nested_blocks_and_compiled_models():
    model = build("gpt2")
    compiled, first, second = (
        torch.compile(model, backend="eager"),
        *map(atlas_of, ["gpt2"] * 2, (1, 2)),
    )
    plain = compiled(IDS[:2]).logits
    with first.splice(model, torch.zeros_like, 1):
        want = model(IDS[:2]).logits
    with first.splice(compiled, torch.Tensor.zero_, 1), second.splice(model, lambda x: x, 2):
        assert torch.equal(compiled(IDS[:2]).logits, want)
    assert not torch.allclose(want, plain)
    assert torch.equal(compiled(IDS[:2]).logits, plain)


@torch.no_grad()
@pytest.mark.slow
def test_the_recorded_layer_and_threshold(tmp_path, tiny_model):
    (tmp_path / "text.txt").write_text("".join(map(chr, range(40, 120))) * 9)
    [path] = shards.harvest(tiny_model, tmp_path / "text.txt", tmp_path / "x", layer=2, context=32)
    shards.fit(path, config=vx.AtlasConfig(sink_positions=0), max_norm=1).save(tmp_path / "atlas")
    atlas, shown = vx.Atlas.load(tmp_path / "atlas"), []
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny_model)
    h = model(IDS, output_hidden_states=True).hidden_states[2]
    with atlas.splice(model, lambda rows: shown.append(rows) or rows * 0):
        changed = (model(IDS, output_hidden_states=True).hidden_states[2] != h).any(-1)
    assert torch.equal(changed, h.norm(dim=-1) <= atlas.outlier_threshold)
    assert 0 < len(shown[0]) == changed.sum() < IDS.numel()


@every_family
def test_leaving_removes_every_hook(family):
    model = build(family)
    before = hooks(model)
    want = copy.deepcopy(model)(IDS[:2]).logits
    for edit, error, message in [
        (lambda rows: 1 / 0, ZeroDivisionError, "zero"),
        (lambda rows: (rows, 0), TypeError, "edit returned a tuple"),
        (lambda rows: rows[0], ValueError, r"edit returned shape \(16,\)"),
    ]:
        atlas = atlas_of(family, 3)
        state = torch.get_rng_state()
        with pytest.raises(error, match=message), atlas.splice(model, edit, 3):
            model(IDS[:2])
        assert hooks(model) == before
        assert torch.equal(torch.get_rng_state(), state)
    assert torch.equal(model(IDS[:2]).logits, want)


def test_bad_input_is_refused_before_any_hook():
    model, atlas, x = build("gpt2"), atlas_of("gpt2", 1), np.ones((*IDS.shape, 16))
    for call, error, message in [
        (lambda: atlas.splice(model, bend), ValueError, "layer is missing"),
        (lambda: atlas.splice(model, bend, 4), ValueError, "layer is 4.* 0 to 3"),
        (lambda: atlas.splice(model, bend, -1), ValueError, "layer is -1"),
        (lambda: atlas.splice(model, None, 1), TypeError, "edit is a NoneType"),
        (lambda: atlas.splice(model, bend, 1, "wrap"), ValueError, "beyond is 'wrap'"),
        (lambda: atlas.splice(torch.nn.Linear(2, 2), bend, 1), TypeError, "model is a Linear"),
        (lambda: vx.fit_atlas(x[..., :5]).splice(model, bend, 1), ValueError, "width of 16.* 5"),
        (lambda: vx.fit_atlas(x, covariates=IDS).splice(model, bend, 1), ValueError, "to_torch"),
        (lambda: vx.fit_atlas(x, log_frequency=IDS).splice(model, bend, 1), ValueError, "to_torch"),
    ]:
        with pytest.raises(error, match=message):
            call()
    assert not any(hooks(model))
    with atlas.splice(model, bend, 1):
        with pytest.raises(ValueError, match="call the model with input_ids"):
            model(inputs_embeds=torch.ones(1, 4, 16))
        with pytest.raises(RuntimeError, match="outside a call of its model"):
            model.transformer.forward(IDS[:1])
