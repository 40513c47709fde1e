"""`splice` on models of unusual build, and on calls whose positions are hard to read."""

import copy
import pickle

import peft
import pytest
import torch
import transformers
from torch.nn.attention.flex_attention import create_block_mask
from torch.testing import assert_close

import vortex_rs as vx
from tests.atlas.torch.test_splice import (
    IDS,
    LEFT,
    PROMPTS,
    RECURRENT_CACHES_COUNT,
    SIZES,
    bend,
    cache_of,
    families,
    generated,
)
from vortex_rs import mamba

NEAR = {"rtol": 1e-3, "atol": 1e-3}
TEXT = SIZES | {"num_attention_heads": 2, "intermediate_size": 32, "pad_token_id": 0}
DECODER = TEXT | {"num_key_value_heads": 2, "head_dim": 8, "bos_token_id": 1, "eos_token_id": None}
IMAGE = 2
TOWER = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "image_size": 8,
    "patch_size": 4,
}
VISION = {"vision_config": TOWER, "text_config": DECODER, "image_token_id": IMAGE}
CONFIGS = {
    "gpt2": TEXT,
    "llama": DECODER,
    "mamba": SIZES | {"state_size": 4},
    "rwkv": SIZES | {"rescale_every": 2},
    "bert": TEXT,
    "roberta": TEXT | {"pad_token_id": 1},
    "albert": TEXT | {"embedding_size": 8},
    "longformer": TEXT | {"attention_window": 12},
    "big_bird": TEXT | {"block_size": 2, "num_random_blocks": 1},
    "xlm": TEXT,
    "xlnet": TEXT | {"d_head": 8, "d_inner": 32},
    "clip_text_model": TEXT,
    "opt": TEXT | {"ffn_dim": 32, "word_embed_proj_dim": 8, "layerdrop": 1.0},
    "dory": DECODER | {"n_input_layers": 1, "n_output_layers": 1, "n_recurrent_loops": 3},
    "nemotron_h": DECODER
    | {"layers_block_type": ["mamba", "mlp", "attention"], "n_groups": 1, "chunk_size": 4}
    | {"mamba_num_heads": 4, "mamba_head_dim": 8, "ssm_state_size": 4},
    "deepseek_v32": DECODER
    | {"kv_lora_rank": 8, "q_lora_rank": 8, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8}
    | {"v_head_dim": 8, "index_head_dim": 8, "index_n_heads": 2, "index_topk": 32},
    "llava": VISION,
    "paligemma": VISION | {"projection_dim": 16},
    "blip-2": VISION
    | {"text_config": TEXT | {"model_type": "opt", "ffn_dim": 32, "word_embed_proj_dim": 16}}
    | {"qformer_config": TEXT, "num_query_tokens": 4, "image_token_index": IMAGE},
    "qwen2_vl": VISION
    | {"vision_config": {"depth": 1, "embed_dim": 16, "hidden_size": 16, "num_heads": 2}}
    | {"text_config": DECODER | {"rope_parameters": {"mrope_section": [2, 1, 1]}}},
}


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


def build(family, head="ForCausalLM"):
    if family not in transformers.CONFIG_MAPPING:
        pytest.skip(f"transformers {transformers.__version__} has no {family}")
    config = transformers.AutoConfig.for_model(family, **copy.deepcopy(CONFIGS[family]))
    torch.manual_seed(0)
    return getattr(transformers, f"AutoModel{head}").from_config(config).eval()


def fitted(model, layer):
    """An atlas, and the cleaned activations of `IDS`."""
    h = model(IDS, output_hidden_states=True).hidden_states[layer]
    atlas = vx.fit_atlas(h, IDS, config=vx.AtlasConfig(4, sink_positions=1, token_effects=20))
    return atlas, atlas.transform(h, IDS)


def shown_by(atlas, model, layer, *args, **kwargs):
    """The rows that `edit` gets in one call of the model, in which it must run once."""
    shown = []
    with atlas.splice(model, lambda rows: shown.append(rows) or rows, layer):
        model(*args, **kwargs)
    [rows] = shown
    return rows


@families(
    ["clip_text_model", "dory", "albert", "longformer", "rwkv", "xlm", "opt"],
    quick=("dory", "longformer"),
)
def test_every_layer_is_the_one_in_hidden_states(family):
    model = build(family, "")
    plain = model(IDS[:4], output_hidden_states=True)
    for layer in range(len(plain.hidden_states)):
        atlas, clean = fitted(model, layer)
        assert_close(shown_by(atlas, model, layer, IDS[:4]), clean[:4, 1:].flatten(0, 1), **NEAR)
        with atlas.splice(model, torch.zeros_like, layer):
            spliced = model(IDS[:4], output_hidden_states=True)
        assert not torch.allclose(spliced.last_hidden_state, plain.last_hidden_state)
        # These models record the state before the next block takes it, and so before the edit.
        if (family, layer) not in (("albert", 0), ("longformer", 0), ("rwkv", 1)):
            want = plain.hidden_states[layer] - clean[:4]
            assert_close(spliced.hidden_states[layer][:, 1:], want[:, 1:], **NEAR)


def test_an_edit_of_the_last_layer_reaches_the_pooler():
    model = build("bert", "")
    h = model(IDS).last_hidden_state
    atlas = vx.fit_atlas(h, IDS, config=vx.AtlasConfig(4, sink_positions=0))
    with atlas.splice(model, bend, 3):
        pooled = model(IDS).pooler_output
    assert_close(pooled, model.pooler(atlas.inverse_transform(bend(atlas.transform(h, IDS)), IDS)))


def test_a_layer_that_no_hook_reaches_or_that_is_skipped_is_refused():
    model = build("xlnet", "")
    with pytest.raises(ValueError, match=r"XLNetModel takes or returns hidden_states\[1\]"):
        fitted(model, 1)[0].splice(model, bend, 1)
    model = build("opt")
    with fitted(model, 1)[0].splice(model.train(), bend, 1):
        assert model.training
        with pytest.raises(RuntimeError, match="skipped the atlas's layer"):
            model(IDS)


def test_finding_the_layer_leaves_no_trace():
    atlas, model, seen = fitted(build("llama"), 1)[0], build("llama"), []
    with model.model.layers[0].register_forward_hook(lambda *args: seen.append(args)):
        atlas.splice(model, bend, 1)
        assert not seen
        model(IDS[:1])
        assert len(seen) == 1
    assert torch.equal(pickle.loads(pickle.dumps(model))(IDS).logits, model(IDS).logits)
    del model.model.layers[2]
    with pytest.raises(ValueError, match="hidden states 0 to 2"):
        atlas.splice(model, bend, 3)

    model = build("big_bird", "")
    want = model(IDS).last_hidden_state
    atlas.splice(model, bend, 1)
    assert model.attention_type == "block_sparse"
    assert torch.equal(model(IDS).last_hidden_state, want)


def with_image(family):
    ids = IDS[:2, :8].clone()
    ids[:, 2:6] = IMAGE
    generator = torch.Generator().manual_seed(2)
    if family != "qwen2_vl":
        return {"input_ids": ids, "pixel_values": torch.randn(2, 3, 8, 8, generator=generator)}
    return {
        "input_ids": ids,
        "pixel_values": torch.randn(32, 3 * 2 * 14 * 14, generator=generator),
        "image_grid_thw": torch.tensor([[1, 4, 4]] * 2),
        "mm_token_type_ids": (ids == IMAGE).long(),
    }


@pytest.mark.parametrize(
    ("family", "has_image"),
    [("llava", False), *((name, True) for name in ("llava", "paligemma", "qwen2_vl", "blip-2"))],
)
@pytest.mark.slow
def test_a_model_with_a_vision_tower_is_spliced_as_by_hand(family, has_image):
    model = build(family, "ForImageTextToText")
    text = model.get_decoder() if family != "blip-2" else model.language_model.model.decoder
    atlas, _ = fitted(text, 1)
    inputs = with_image(family) if has_image else {"input_ids": IDS[:2, :8]}
    nuisance = atlas.to_torch()(inputs["input_ids"], torch.arange(8))

    def by_hand(module, args, h):
        return torch.cat([h[:, :1], (bend(h - nuisance) + nuisance)[:, 1:]], 1)

    with text.layers[0].register_forward_hook(by_hand):
        want = model(**inputs).logits
    assert not torch.allclose(want, model(**inputs).logits, **NEAR)
    with atlas.splice(model, bend, 1):
        assert_close(model(**inputs).logits, want, **NEAR)
        options = {"output_logits": True, "return_dict_in_generate": True}
        found = model.generate(**inputs, max_new_tokens=2, min_new_tokens=2, **options)
        assert_close(found.logits[0], want[:, -1], **NEAR)
        if family != "paligemma":
            # PaliGemma's prompt is bidirectional, so a longer prompt is another computation.
            longer = inputs | {"input_ids": found.sequences[:, :9]}
            if "mm_token_type_ids" in longer:
                longer["mm_token_type_ids"] = (longer["input_ids"] == IMAGE).long()
            assert_close(found.logits[1], model(**longer).logits[:, -1], **NEAR)


@families(["nemotron_h", "deepseek_v32", "dory"], quick=("deepseek_v32",))
def test_any_cache_equals_none(family):
    model = build(family)
    plain = generated(model)
    with fitted(model, 1)[0].splice(model, bend, 1):
        want = generated(model, use_cache=False)
        assert not torch.allclose(want[1], plain[1], **NEAR)
        assert_close(generated(model), want, **NEAR)
        if family != "dory":
            assert_close(generated(model, cache_implementation="static"), want, **NEAR)


def test_rwkv_generates_with_its_state():
    model, prompt = build("rwkv"), {"input_ids": IDS[:1, :7]}
    atlas, _ = fitted(model, 0)
    state = model(**prompt).state
    with atlas.splice(model, bend, 0):
        assert_close(generated(model, prompt), generated(model, prompt, use_cache=False), **NEAR)
        with pytest.raises(ValueError, match="cannot tell how many tokens"):
            model(IDS[:1, 7:8], state=state)


@pytest.mark.skipif(not RECURRENT_CACHES_COUNT, reason="a later block refuses a cache of no length")
def test_a_copied_cache_keeps_its_padding_in_a_later_block():
    model = build("mamba")
    atlas, _ = fitted(model, 1)
    with atlas.splice(model, lambda rows: rows, 1):
        cached = copy.deepcopy(cache_of(model(**PROMPTS, use_cache=True)))
    step = shown_by(atlas, model, 1, IDS[:3, 7:8], **cached)
    for row, ids, real in zip(step, IDS[:3], LEFT, strict=True):
        alone = ids[None, 7 - real.sum() : 8]
        assert_close(row, shown_by(atlas, model, 1, alone)[-1], **NEAR)


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("kind", ["bool", "additive", pytest.param("flex", marks=pytest.mark.slow)])
def test_padding_is_read_from_a_mask_of_pairs(kind):
    model = build("llama")
    atlas, _ = fitted(model, 0)
    want = shown_by(atlas, model, 0, **PROMPTS)
    pairs = torch.ones(7, 7, dtype=torch.bool).tril() & LEFT[:, None, None]
    mask = pairs if kind == "bool" else torch.where(pairs, 0.0, -1e4)
    if kind == "flex":
        mask = create_block_mask(lambda b, h, q, k: pairs[b, 0, q, k], 3, None, 7, 7, "cpu")
        model.set_attn_implementation("flex_attention")
    assert torch.equal(shown_by(atlas, model, 0, PROMPTS["input_ids"], attention_mask=mask), want)


@pytest.mark.parametrize("family", ["gpt2", "roberta", pytest.param("mamba", id="accelerated")])
def test_packed_documents_need_position_ids(family):
    model = build(family)
    if family == "mamba":
        mamba.accelerate(model)
    atlas, clean = fitted(model, 0)
    flatten = transformers.DataCollatorWithFlattening(
        return_seq_idx=True,
        return_flash_attn_kwargs=True,
        position_ids_start=2 if family == "roberta" else 0,
    )
    batch = flatten([{"input_ids": ids} for ids in IDS[:2]]) | {"labels": None}
    want = clean[:2, 1:].flatten(0, 1)
    assert_close(shown_by(atlas, model, 0, **batch, use_cache=False), want, **NEAR)

    same = batch["seq_idx"][..., None] == batch["seq_idx"]
    for name, value in [*batch.items(), ("attention_mask", same.tril()[None])]:
        if name in ("seq_idx", "cu_seq_lens_q") or (name, family) == ("attention_mask", "gpt2"):
            with pytest.raises(ValueError, match=f"{name} packs .* position_ids"):
                shown_by(atlas, model, 0, batch["input_ids"], **{name: value}, use_cache=False)


def test_packed_documents_with_positions_on_several_axes():
    model = build("qwen2_vl", "ForImageTextToText")
    atlas, clean = fitted(model, 0)
    positions = torch.arange(16).repeat(2).expand(4, 1, 32)
    shown = shown_by(atlas, model, 0, IDS[:2].reshape(1, 32), position_ids=positions)
    assert_close(shown, clean[:2, 1:].flatten(0, 1), **NEAR)


def test_positions_past_the_fit_or_below_zero_are_refused():
    model, long = build("llama"), IDS[:2].reshape(1, 32)
    atlas, _ = fitted(model, 0)
    with atlas.splice(model, bend, 0):
        with pytest.raises(ValueError, match=r"positions has 16; .* 0 to 15.*clamp"):
            model.generate(IDS[:1], max_new_tokens=2)
        with pytest.raises(ValueError, match="position_ids has -1"):
            model(IDS[:1], position_ids=torch.arange(16)[None] - 1)
    shown = []
    with atlas.splice(model, lambda rows: shown.append(rows) or rows, 0, beyond="clamp"):
        model(long)
    clamped = torch.arange(32).clamp(max=15)
    want = atlas.transform(model.model.embed_tokens(long), long, positions=clamped)
    assert_close(shown[0], want[0, 1:], **NEAR)


def test_ids_are_found_through_peft_and_behind_unchanged_embeddings():
    model = build("llama")
    atlas, clean = fitted(model, 1)
    model, shown = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM")), []
    with atlas.splice(model, lambda rows: shown.append(rows) or rows, 1):
        model(IDS[:2])
        embeddings = model.get_input_embeddings()(IDS[:2])
        model(inputs_embeds=embeddings)
        with pytest.raises(ValueError, match="call the model with input_ids"):
            model(inputs_embeds=embeddings.flip(0))
    assert_close(shown, [clean[:2, 1:].flatten(0, 1)] * 2, **NEAR)
