"""`accelerate` on transformers' own classes."""

import copy
import pickle
import re

import pytest
import torch
import transformers
from peft import LoraConfig, get_peft_model

import vortex_rs._transformers.cache
from tests.checks import assert_near
from tests.transformers.families import (
    CONVOLUTION,
    DELTA_RULE,
    EACH_FAMILY,
    FAMILIES,
    FIRST_GENERATION,
    SECOND_GENERATION,
    STATE_SPACE,
    build,
    each_of,
)
from vortex_rs._transformers import delta, families, mamba1, mamba2
from vortex_rs.mamba import accelerate
from vortex_rs.torch import delta_rule

IDS = torch.randint(1, 50, (2, 13), generator=torch.Generator().manual_seed(0))
LEFT_PADDED = (torch.arange(13) >= torch.tensor([[0], [5]])).long()


@pytest.fixture(params=EACH_FAMILY)
def stock(request):
    return build(request.param)


def only(*names):
    return pytest.mark.parametrize(
        "stock", each_of(names) if len(names) > 9 else names, indirect=True
    )


@pytest.fixture
def auto(auto, request):
    """Triton's interpreter is slow, and the families share their calls of its kernels."""
    if auto.interpreted and request.node.callspec.params["stock"] not in (
        "mamba",
        "zamba",
        "mamba2",
    ):
        pytest.skip("covered by another family")
    return auto


def faster(stock):
    return accelerate(copy.deepcopy(stock))


def gradients(model):
    return [each.grad for each in model.parameters() if each.grad is not None]


def logits_and_gradients(model, ids=IDS, **options):
    """Outputs at padding mean nothing, so they are neither compared nor trained on."""
    mask = options.get("attention_mask")
    real = ids >= 0 if mask is None else mask > 0
    labels = ids.where(real & real.roll(1, 1), -100)
    out = model.train()(ids, labels=labels, use_cache=False, **options)
    model.zero_grad()
    out.loss.backward()
    return [out.logits[real], *gradients(model)]


def assert_all_near(got, want):
    for pair in zip(got, want, strict=True):
        assert_near(*pair, 1e-4)


@pytest.mark.parametrize("mask", [None, LEFT_PADDED])
def test_logits_and_gradients(auto, stock, mask):
    models = (model.to(auto.device) for model in (faster(stock), stock))
    given = auto.put({"ids": IDS, "attention_mask": mask})
    if mask is not None and stock.config.model_type.startswith("inkling2"):
        # Its positions are absolute, and transformers' default ones count the padding.
        given["position_ids"] = auto.put((mask.cumsum(1) - 1).clamp(min=0))
    assert_all_near(*(logits_and_gradients(model, **given) for model in models))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("falcon_h1", {"mamba_rms_norm": False}),
        ("falcon_h1", {"mamba_norm_before_gate": False, "mamba_conv_bias": False}),
        ("mamba2", {"time_step_limit": (0.6, 0.9), "hidden_act": "gelu", "use_bias": True}),
        ("zamba2", {"time_step_min": 0.7, "time_step_max": 1.0, "mamba_ngroups": 2}),
    ],
)
def test_other_configurations(family, changes):
    stock = build(family, **changes)
    models = faster(stock), stock
    assert_all_near(*map(logits_and_gradients, models))
    options = {"max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
    # transformers' own cached tokens ignore the limit on dt, so its whole pass is the standard.
    got = models[0].eval().generate(IDS, **options).logits
    assert_all_near(got, stock.eval().generate(IDS, use_cache=False, **options).logits)


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(stock, reentrant):
    model = faster(stock)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_all_near(logits_and_gradients(model), logits_and_gradients(stock))


def packed(sizes):
    """As transformers' `DataCollatorWithFlattening` gives them."""
    return {
        "seq_idx": torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes))[None].int(),
        "position_ids": torch.cat([torch.arange(size) for size in sizes])[None],
    }


@pytest.mark.parametrize("checkpointing", [False, True])
def test_packed_documents_give_what_each_gives_alone(stock, checkpointing):
    model, ids, sizes = faster(stock).train(), IDS[:1], [5, 1, 7]
    if checkpointing:
        model.gradient_checkpointing_enable()
    got = model(ids, use_cache=False, **packed(sizes)).logits
    want = torch.cat([stock(part, use_cache=False).logits for part in ids.split(sizes, 1)], 1)
    # A call in between must not change what the backward pass recomputes.
    model(ids, use_cache=False)
    (got.sin().sum() + want.sin().sum()).backward()
    assert_near(got, want, 1e-4)
    assert_all_near(gradients(model), gradients(stock))


@only("mamba", "mamba2")
@torch.no_grad()
def test_a_cache_continues_the_last_packed_document(stock):
    model, cache = faster(stock), transformers.DynamicCache(config=stock.config)
    mask = torch.ones(1, 12, dtype=torch.long)
    model(IDS[:1, :12], attention_mask=mask, cache=cache, use_cache=True, **packed([11, 1]))
    got = model(IDS[:1, 12:], cache=cache, use_cache=True).logits
    assert_near(got, stock(IDS[:1, 11:]).logits[:, 1:], 1e-4)


@pytest.mark.parametrize("accelerate_first", [False, True])
def test_lora(stock, accelerate_first):
    def adapted(model):
        torch.manual_seed(1)
        # peft itself refuses `out_proj` in some families.
        is_allowed = stock.config.model_type in ("bamba", "granitemoehybrid", "zamba2", "jamba")
        targets = ["in_proj", "out_proj"][: 1 + is_allowed]
        if model.config.model_type not in {kind for kind, _ in STATE_SPACE.values()}:
            targets = r".*layers\.\d\.(linear_attn|self_attn|conv)\.\w*proj\w*(\.linear)?"
            found = [name for name, each in model.named_modules() if type(each) is torch.nn.Linear]
            targets = [name for name in found if re.fullmatch(targets, name)]
        # At the default alpha, rounding the weights once can move a gradient by half the limit.
        config = LoraConfig(r=2, lora_alpha=1, target_modules=targets, init_lora_weights=False)
        return get_peft_model(model, config)

    original = copy.deepcopy(stock)
    model = adapted(accelerate(original)) if accelerate_first else accelerate(adapted(original))
    want = logits_and_gradients(adapted(copy.deepcopy(stock)))
    assert_all_near(logits_and_gradients(model), want)
    assert not torch.allclose(want[0], stock(IDS).logits.flatten(0, 1), atol=0.01)
    alone = model(IDS[:1, 5:], use_cache=False).logits
    assert_near(model(IDS[:1], use_cache=False, **packed([5, 8])).logits[:, 5:], alone, 1e-4)


@only(*STATE_SPACE, *DELTA_RULE)
def test_the_scan_matters_and_only_this_model_is_switched(stock, monkeypatch):
    model, want, scan, ssd = faster(stock), stock(IDS).logits, mamba1.SCAN, mamba2.ssd_scan
    monkeypatch.setattr(mamba1, "SCAN", lambda x: scan(x._replace(A=x.A * 2)))
    monkeypatch.setattr(mamba2, "ssd_scan", lambda x, dt, A, *r, **k: ssd(x, dt, A * 2, *r, **k))
    monkeypatch.setattr(
        delta, "delta_rule", lambda *x, **k: delta_rule(*x[:3], x[3] * 3, x[4], **k)
    )
    assert (model(IDS).logits - want).abs().max() > 0.01 * want.abs().max()
    assert torch.equal(stock(IDS).logits, want)


@pytest.mark.parametrize("options", [{}, {"num_beams": 2}])
def test_generation(auto, stock, options):
    given = auto.put({"input_ids": IDS, "attention_mask": LEFT_PADDED})
    got, want = (
        model.to(auto.device).generate(**given, max_new_tokens=8, do_sample=False, **options)
        for model in (faster(stock), stock)
    )
    assert torch.equal(got, want)
    assert len(got[:, 13:].unique()) > 2


@pytest.mark.parametrize("helper", ["prompt", pytest.param("model", marks=pytest.mark.slow)])
def test_assisted_generation(stock, helper):
    ids, options = IDS[:1, :4].repeat(1, 3), {"prompt_lookup_num_tokens": 3}
    if helper == "model":
        # It is right often enough that some of its tokens are kept and some taken back.
        options = {"assistant_model": faster(stock)}
        options["assistant_model"].get_output_embeddings().weight.data[::3] *= 0.5
        options["assistant_model"].generation_config.assistant_confidence_threshold = 0
    # An assistant would take a generated 0 for padding.
    common = {"max_new_tokens": 24, "suppress_tokens": [0]}
    assert torch.equal(
        faster(stock).generate(ids, **common, **options), stock.generate(ids, **common)
    )


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad])
def test_a_prefill_in_chunks_is_the_whole_pass(stock, mode):
    model, cache, logits = faster(stock), transformers.DynamicCache(config=stock.config), []
    for steps in torch.arange(13).split([2, 6, 1, 4]):
        with mode():
            out = model(IDS[:, steps], position_ids=steps[None], cache=cache, use_cache=True)
        logits.append(out.logits)
    assert_near(torch.cat(logits, 1), stock(IDS).logits, 1e-4)


def test_bfloat16_is_about_as_near_to_float32(auto, stock, tmp_path):
    if auto.interpreted:
        pytest.skip("Triton's interpreter truncates to bfloat16, where a GPU rounds")
    # Loading keeps some weights in float32, and Inkling2 runs in no other way.
    stock.save_pretrained(tmp_path)
    stock = type(stock).from_pretrained(tmp_path, dtype=torch.bfloat16).to(auto.device)
    ids = auto.put(IDS)
    got, theirs = faster(stock)(ids).logits, stock(ids).logits
    want = stock.float()(ids).logits
    assert got.dtype == theirs.dtype
    assert (got - want).norm() < 1.5 * (theirs - want).norm()


def test_saving_copying_and_accelerating_again(stock, tmp_path):
    model = faster(stock)
    assert accelerate(model) is model
    # Both are loaded: on torch 2.11, loading alone can change the last bits of the logits.
    logits = []
    for name, each in (("ours", model), ("stock", stock)):
        each.save_pretrained(tmp_path / name)
        logits.append(type(stock).from_pretrained(tmp_path / name)(IDS).logits)
    assert torch.equal(*logits)
    assert_near(logits[0], stock(IDS).logits)
    want = model(IDS[:1], use_cache=False, **packed([5, 8])).logits
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(faster(stock)))):
        assert torch.equal(twin(IDS[:1], use_cache=False, **packed([5, 8])).logits, want)


@pytest.mark.filterwarnings("error")
def test_a_loaded_model_stays_accelerated_through_train_and_eval(stock, tmp_path):
    stock.save_pretrained(tmp_path)
    model = accelerate(type(stock).from_pretrained(tmp_path))
    # transformers' own functions refuse or ignore `seq_idx`.
    for each in (model, copy.deepcopy(model)):
        for is_training in (True, False):
            got = each.train(is_training)(IDS[:1], use_cache=False, **packed([5, 8])).logits
            assert_near(got[:, 5:], stock(IDS[:1, 5:]).logits, 1e-4)


def test_every_family_in_the_table_is_tested():
    tested = {model_type.removesuffix("_text") for model_type, _ in FAMILIES.values()}
    # The codec is no language model, and has a test of its own.
    assert tested | {"liquid_codec"} == set(families.BY_MODEL_TYPE)


def test_a_model_with_nothing_to_speed_up():
    with pytest.raises(ValueError, match="GPT2Model with no layer"):
        accelerate(transformers.GPT2Model(transformers.GPT2Config(n_layer=1, n_embd=12)))


class Adapted(torch.nn.Module):
    """As peft wraps a layer: `weight` and `bias` are those of the base."""

    def __init__(self, base):
        super().__init__()
        self.base, self.weight, self.bias = base, base.weight, base.bias
        self.change = torch.nn.Parameter(torch.randn_like(base.weight))

    def forward(self, x):
        return self.base(x) + x @ self.change.T


def mixers(model):
    return [module for module in model.modules() if hasattr(module, "conv1d")]


@only("mamba", "falcon", "jamba")
def test_an_adapter_on_dt_proj_counts(stock):
    model = faster(stock)
    for ours, merged in zip(mixers(model), mixers(stock), strict=True):
        ours.dt_proj = Adapted(ours.dt_proj)
        merged.dt_proj.weight.data += ours.dt_proj.change.data
    got, want = (each(IDS, labels=IDS, use_cache=False) for each in (model, stock))
    assert_near(got.logits, want.logits, 1e-4)
    (got.loss + want.loss).backward()
    assert_near(mixers(model)[0].dt_proj.change.grad, mixers(stock)[0].dt_proj.weight.grad, 1e-3)


@only("mamba")
def test_a_first_generation_mixer_applies_its_own_activation(stock):
    model = accelerate(build("mamba", hidden_act="gelu"))
    for mixer in mixers(model):
        mixer.act = torch.nn.SiLU()
    assert_near(model(IDS).logits, stock(IDS).logits, 1e-4)


def test_a_cached_token_takes_the_step_operators(stock, monkeypatch, request):
    model = faster(stock)
    with torch.no_grad():
        out = model(IDS[:, :-1], use_cache=True)
        key = next(name for name in ("cache", "cache_params", "past_key_values") if name in out)
        caches = [copy.deepcopy(out[key]) for _ in range(2)]
    want = model(IDS[:, -1:], use_cache=True, **{key: caches[0]}).logits
    for module, name in (
        (mamba1, "SCAN"),
        (mamba2, "ssd_scan"),
        (delta, "delta_rule"),
        (vortex_rs._transformers.cache, "convolve"),
    ):
        monkeypatch.delattr(module, name)
    # A whole layer in one call makes its own products, and has its own tests.
    monkeypatch.setattr(mamba1, "_fused_step", lambda *_: None)
    with torch.no_grad():
        got = model(IDS[:, -1:], use_cache=True, **{key: caches[1]}).logits
    # The first generation's step has the very bits of its scan.
    is_exact = request.node.callspec.params["stock"] in FIRST_GENERATION
    old, new = (vars(cache.layers[0]) for cache in caches)
    states = [(new[name][0], old[name][0]) for name in ("conv_states", "recurrent_states")]
    for pair in [(got, want), *(each for each in states if each[1] is not None)]:
        assert torch.equal(*pair) or not is_exact
        assert_near(*pair)
    assert old["cumulative_length_linear"] == new["cumulative_length_linear"] == 13


@only("mamba", "falcon", "jamba", "zamba", "mamba2", "qwen3_5")
def test_per_sample_gradients(stock):
    model = faster(stock)
    weights = {name: parameter.detach() for name, parameter in model.named_parameters()}

    def loss(weights, ids):
        out = torch.func.functional_call(model, weights, ids[None], {"use_cache": False})
        return out.logits.square().mean()

    got = torch.vmap(torch.func.grad(loss), (None, 0))(weights, IDS)
    stock(IDS[1:], use_cache=False).logits.square().mean().backward()
    for name, parameter in stock.named_parameters():
        assert_near(got[name][1], parameter.grad, 1e-3)


@only("mamba", "jamba", "mamba2", "qwen3_5", "kimi", "lfm3", "inkling2")
@pytest.mark.slow
def test_it_compiles_whole(stock):
    torch.compiler.reset()
    compiled = torch.compile(faster(stock), fullgraph=True, backend="aot_eager")
    got = compiled(IDS[:1], use_cache=False, **packed([5, 8])).logits
    assert_near(got[:, 5:], stock(IDS[:1, 5:]).logits, 1e-4)


@only(*SECOND_GENERATION, *DELTA_RULE, *CONVOLUTION)
def test_every_norm_is_switched(stock):
    weighted = [type(each) for each in faster(stock).modules() if hasattr(each, "weight")]
    norms = [kind for kind in weighted if "RMSNorm" in kind.__name__]
    assert {kind.__module__ for kind in norms} == {"vortex_rs._transformers.subclasses"}
