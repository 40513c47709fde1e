"""What is particular to the families of the delta rule and of the short convolution."""

import copy
import inspect

import kernels
import pytest
import torch
import transformers
from peft import LoraConfig, get_peft_model

from tests.checks import assert_near
from tests.transformers.families import (
    CONVOLUTION,
    COUNTS_PADDING,
    DELTA_RULE,
    HAS_INDEXER,
    SMALL,
    build,
    each_of,
    randomised,
)
from vortex_rs import accelerate
from vortex_rs._transformers import hooks
from vortex_rs.torch import delta_rule

IDS = torch.randint(1, 40, (2, 14), generator=torch.Generator().manual_seed(2))
POSITIONS = torch.tensor([[*range(5), *range(9)]])
each_family = pytest.mark.parametrize("family", each_of(DELTA_RULE | CONVOLUTION))


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


def pair(family, **changes):
    stock = build(family, **changes)
    return accelerate(copy.deepcopy(stock)), stock


def alone(stock, *rows):
    return torch.cat([stock(row[None], use_cache=False).logits[0] for row in rows])


@each_family
def test_no_function_of_transformers_runs_but_the_dynamic_convolution(family, monkeypatch):
    model, stock = pair(family)
    monkeypatch.delattr(torch.linalg, "solve_triangular")
    monkeypatch.delattr(torch.nn.functional, "conv1d")
    model.generate(IDS, max_new_tokens=2)
    with pytest.raises(AttributeError, match="conv1d"):
        stock(IDS)


@each_family
def test_padding_on_both_sides_and_between_packed_documents(family):
    model, stock = pair(family)
    seq_idx = torch.tensor([[-1, -1, 0, 0, 0, 0, 0, -1, 1, 1, 1, 1, 1, -1]])
    got = model(IDS[:1], seq_idx=seq_idx).logits[seq_idx >= 0]
    assert_near(got, alone(stock, IDS[0, 2:7], IDS[0, 8:13]))
    mask = torch.tensor([[1] * 9 + [0] * 5, [0] * 3 + [1] * 11])
    want = alone(stock, IDS[0, :9], IDS[1, 3:])
    assert_near(model(IDS, attention_mask=mask).logits[mask > 0], want)


def test_a_bias_adds_nothing_at_padding():
    model, stock = pair("lfm2", conv_bias=True)
    got = model(IDS[:1], attention_mask=torch.arange(14)[None] >= 3).logits[0, 3:]
    assert_near(got, alone(stock, IDS[0, 3:]))


@each_family
def test_padding_on_the_left_one_token_at_a_time(family):
    (model, stock), mask = pair(family), (torch.arange(14) >= torch.tensor([[0], [3]])).long()
    cache = transformers.DynamicCache(config=model.config)
    steps = [model(IDS[:, [t]], attention_mask=mask[:, : t + 1], cache=cache) for t in range(14)]
    got = torch.cat([each.logits for each in steps], 1)[mask > 0]
    assert_near(got, alone(stock, IDS[0], IDS[1, 3:]))


@each_family
def test_generation_with_a_static_cache(family):
    (model, stock), mask = pair(family), (torch.arange(14) >= torch.tensor([[0], [3]])).long()
    options = {"attention_mask": mask, "max_new_tokens": 4, "cache_implementation": "static"}
    assert torch.equal(model.generate(IDS, **options), stock.generate(IDS, **options))


@pytest.mark.parametrize("family", each_of(COUNTS_PADDING))
def test_padding_within_a_document_is_refused_where_it_would_count(family):
    model, mask = pair(family)[0], (torch.arange(14) != 6).long()[None]
    cache = model(IDS[:1, :7], attention_mask=mask[:, :7], use_cache=True).cache
    for call in (
        lambda: model(IDS[:1], attention_mask=mask),
        lambda: model(IDS[:1, 7:], attention_mask=mask, cache=cache),
        lambda: model.generate(IDS[:1, :7], attention_mask=mask[:, :7], max_new_tokens=2),
    ):
        with pytest.raises(ValueError, match="no real token may follow padding"):
            call()


@pytest.mark.parametrize("family", each_of(HAS_INDEXER))
def test_what_indexed_attention_cannot_keep_apart_is_refused(family):
    model = pair(family)[0]
    with pytest.raises(ValueError, match="only in a batch of one row"):
        model(IDS, position_ids=POSITIONS)
    with pytest.raises(ValueError, match="with an empty cache"):
        model(IDS[:1], position_ids=POSITIONS, cache=model(IDS[:1], use_cache=True).cache)
    with pytest.raises(ValueError, match="cannot continue a cache of packed"):
        model(IDS[:1, :1], cache=model(IDS[:1], position_ids=POSITIONS, use_cache=True).cache)


def test_inkling_refuses_to_scale_a_document_by_what_comes_before_it():
    model, stock = pair("inkling", log_scaling_n_floor=8)
    assert_near(model(IDS).logits, stock(IDS).logits)
    got = model(IDS[:1, :8], position_ids=POSITIONS[:, :8]).logits[0]
    assert_near(got, alone(stock, IDS[0, :5], IDS[0, 5:8]))
    for marks in ({"position_ids": POSITIONS}, {"attention_mask": torch.arange(14)[None] > 0}):
        with pytest.raises(ValueError, match="past log_scaling_n_floor"):
            model(IDS[:1], **marks)


@each_family
def test_an_adapter_on_each_convolution_counts(family):
    stock = build(family)
    names = [name for name, each in stock.named_modules() if isinstance(each, torch.nn.Conv1d)]
    model, change = accelerate(copy.deepcopy(stock)), torch.tensor(1.5, requires_grad=True)
    for name in names:
        model.get_submodule(name).register_forward_hook(lambda _, args, y: change * y)
        for parameter in stock.get_submodule(name).parameters():
            parameter *= 1.5
    with torch.enable_grad():
        got = model(IDS[:1], position_ids=POSITIONS).logits[0]
        assert torch.autograd.grad(got.sum(), change)[0] != 0
    assert_near(got, alone(stock, IDS[0, :5], IDS[0, 5:]))
    assert torch.equal(*(each.generate(IDS, max_new_tokens=4) for each in (model, stock)))


def test_lora_on_the_convolution_equals_the_merged_weights():
    config = LoraConfig(r=44, target_modules=["conv1d"], init_lora_weights=False)
    model = get_peft_model(pair("qwen3_5")[0], config)
    conv1d, stock = model.base_model.model.model.layers[0].linear_attn.conv1d, build("qwen3_5")
    stock.model.layers[0].linear_attn.conv1d.forward = conv1d.forward
    # transformers reads the bare weight, so it is given the adapted output by its hook.
    hook = stock.model.layers[0].linear_attn._kernel_funcs["causal_conv1d_forward"]
    adapted = lambda _, __, x, *args, **kwargs: torch.nn.functional.silu(conv1d(x)[..., :14])  # noqa: E731
    hook.forward = adapted.__get__(hook)
    assert_near(model(IDS).logits, stock(IDS, use_cache=False).logits)
    assert not torch.allclose(model(IDS).logits, build("qwen3_5")(IDS).logits, atol=0.01)


@pytest.mark.slow
def test_a_model_with_a_vision_tower():
    vision = {"depth": 1, "hidden_size": 8, "num_heads": 1, "intermediate_size": 8}
    vision |= {"out_hidden_size": 16, "patch_size": 2, "num_position_embeddings": 4}
    config = transformers.Qwen3_5Config(
        text_config=SMALL | DELTA_RULE["qwen3_5"][1], vision_config=vision, image_token_id=49
    )
    torch.manual_seed(0)
    stock = randomised(transformers.Qwen3_5ForConditionalGeneration(config))
    model, ids = accelerate(copy.deepcopy(stock)), IDS[:1].clone()
    ids[:, 2:8] = 49
    image = {"pixel_values": torch.randn(24, 24), "image_grid_thw": torch.tensor([[1, 4, 6]])}

    def inputs(ids):
        return {"input_ids": ids, "mm_token_type_ids": (ids == 49).int()} | image

    want = stock(**inputs(ids)).logits
    assert_near(model(**inputs(ids)).logits, want)
    options = {"max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
    padded = torch.nn.functional.pad(ids, (0, 3))
    got = model.generate(**inputs(padded), attention_mask=(padded > 0).long(), **options)
    assert_near(torch.cat(got.logits), torch.cat(stock.generate(**inputs(ids), **options).logits))

    # A second document after the one with the image, with three and with four axes of positions.
    axes, _ = stock.model.get_rope_index(ids, (ids == 49).int(), image["image_grid_thw"])
    axes = torch.cat([axes, torch.arange(5).expand(3, 1, 5)], 2)
    text, packed = torch.tensor([[[*range(14), *range(5)]]]), torch.cat([ids, IDS[1:, :5]], 1)
    want = torch.cat([want, stock(IDS[1:, :5]).logits], 1)
    for positions in (axes, torch.cat([text, axes])):
        assert_near(model(**inputs(packed), position_ids=positions).logits, want)


@pytest.mark.slow
def test_the_codec_encodes_trains_and_streams():
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "head_dim": 8}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "quantization_dim": 8}
    sizes |= {"layer_types": ["conv", "sliding_attention"], "sliding_window": 4, "n_fft": 32}
    sizes |= {"rope_parameters": {"sliding_attention": {"rope_type": "default", "rope_theta": 1e2}}}
    config = transformers.LiquidCodecConfig(
        encoder_config=sizes | {"subsampling_conv_channels": 4},
        decoder_config=sizes | {"hop_length": 8},
    )
    torch.manual_seed(0)
    stock = randomised(transformers.LiquidCodecModel(config))
    model, features, found = accelerate(copy.deepcopy(stock)), torch.randn(2, 51, 48), []
    for each in (model, stock):
        with torch.enable_grad():
            latents = each.encoder(features).latents
            audio = each.decoder(latents).audio_values
            weight = each.encoder.layers[0].conv.conv.weight
            found.append([audio, *torch.autograd.grad(audio.square().sum(), weight)])
        cache = transformers.DynamicCache(config=config.decoder_config)
        found[-1] += [each.decoder(part, cache=cache).audio_values for part in latents.split(3, 2)]
    for got, want in zip(*found, strict=True):
        assert_near(got, want, 1e-4)


def like_fla(calls):
    """As flash-linear-attention's kernels: no mask, and documents only from `cu_seqlens`."""

    def rule(q, k, v, g, beta, initial_state, output_final_state, cu_seqlens=None, **kwargs):
        calls.append(cu_seqlens)
        reset = None
        if cu_seqlens is not None:
            assert len(q) == 1 and initial_state is None and not output_final_state
            reset = torch.isin(torch.arange(q.shape[1]), cu_seqlens)[None]
        return delta_rule(
            q, k, v, g, beta, normalize_qk=True, initial_state=initial_state, reset=reset
        )

    return rule


@pytest.mark.parametrize("source", ["package", "kernelize"])
@pytest.mark.parametrize(
    ("family", "name"), [("qwen3_5", "chunk_gated_delta_rule"), ("kimi", "chunk_kda")]
)
def test_off_the_cpu_the_models_own_kernels_stay_in_use(family, name, source, monkeypatch):
    stock, calls = build(family), []
    want, mask = alone(stock, IDS[0, :5], IDS[0, 5:]), (torch.arange(14) % 5 != 3)[None]
    unpadded = alone(stock, IDS[0][mask[0]])
    [hook] = (each._kernel_funcs[name] for each in stock.modules() if hasattr(each, "conv1d"))

    class Theirs(torch.nn.Module):
        def forward(self, *args, **kwargs):
            return like_fla(calls)(*args, **kwargs)

        forward.__signature__ = inspect.signature(type(hook).forward)

    if source == "package":
        closure = type(hook).forward.__closure__[
            type(hook).forward.__code__.co_freevars.index("func")
        ]
        monkeypatch.setattr(closure, "cell_contents", like_fla(calls))
        monkeypatch.setattr(hooks, "_has_kernels", lambda hook, *_: hook.package == "fla")
    model = accelerate(stock)
    if source == "kernelize":
        repository = type("Repository", (), {"load": lambda self: Theirs})()
        with kernels.use_kernel_mapping({name: {"cpu": repository}}, inherit_mapping=False):
            kernels.kernelize(model, mode=kernels.Mode.INFERENCE, device="cpu")

    assert_near(model(IDS[:1], attention_mask=mask).logits[mask], unpadded)
    assert_near(model(IDS[:1], position_ids=POSITIONS, use_cache=False).logits[0], want)
    # With a cache, theirs would return a state for each document, so ours runs.
    assert_near(model(IDS[:1], position_ids=POSITIONS, use_cache=True).logits[0], want)
    assert [None if each is None else each.tolist() for each in calls] == [None, [0, 5, 14]]
