"""`accelerate` on transformers' own classes."""

import copy
import pickle

import pytest
import torch
import transformers

from tests.scan.checks import assert_near
from vortex_rs.mamba import _mixers, accelerate

SMALL = {"vocab_size": 50, "hidden_size": 16, "num_hidden_layers": 2, "pad_token_id": 0}
SMALL |= {"bos_token_id": None, "eos_token_id": None}
# At the default rank of 1, FalconMamba's norm of delta would be a step function.
MAMBA = {"state_size": 5, "time_step_rank": 4, "tie_word_embeddings": False}
CONFIGS = {
    "mamba": transformers.MambaConfig(**SMALL, **MAMBA),
    "falcon": transformers.FalconMambaConfig(**SMALL, **MAMBA),
    "jamba": transformers.JambaConfig(
        **SMALL,
        intermediate_size=16,
        num_attention_heads=2,
        num_key_value_heads=1,
        num_experts=1,
        attn_layer_period=2,
        attn_layer_offset=1,
        mamba_d_state=5,
        mamba_dt_rank=3,
    ),
}
IDS = torch.randint(1, 50, (2, 13), generator=torch.Generator().manual_seed(0))
LEFT_PADDED = (torch.arange(13) >= torch.tensor([[0], [5]])).long()


@pytest.fixture(params=CONFIGS)
def stock(request):
    """With weights large enough that the scan matters."""
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(copy.deepcopy(CONFIGS[request.param]))
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if name.endswith("A_log"):
                parameter.uniform_(-4, 1)
            elif "norm" not in name:
                parameter.normal_(0, parameter.shape[-1] ** -0.5)
    return model.eval()


def faster(stock):
    return accelerate(copy.deepcopy(stock))


@pytest.mark.parametrize("mask", [None, LEFT_PADDED])
def test_logits_and_gradients(auto, stock, mask):
    found, ids = [], auto.put(IDS)
    for model in (faster(stock), stock):
        out = model.to(auto.device).train()(
            ids, attention_mask=auto.put(mask), labels=ids, use_cache=False
        )
        found.append([out.logits, *torch.autograd.grad(out.loss, list(model.parameters()))])
    for pair in zip(*found, strict=True):
        assert_near(*pair, 1e-4)


def test_the_scan_matters_and_only_this_model_is_switched(stock, monkeypatch):
    model, want, scan = faster(stock), stock(IDS).logits, _mixers.SCAN
    monkeypatch.setattr(_mixers, "SCAN", lambda x: scan(x._replace(A=x.A * 2)))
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


def test_generation_that_takes_tokens_back(stock):
    ids = IDS[:1, :4].repeat(1, 3)
    got = faster(stock).generate(ids, max_new_tokens=24, prompt_lookup_num_tokens=3)
    assert torch.equal(got, stock.generate(ids, max_new_tokens=24))


def test_a_prefill_in_chunks_is_the_whole_pass(stock):
    model, cache, logits = faster(stock), transformers.DynamicCache(config=stock.config), []
    for part in IDS.split([2, 6, 1, 4], 1):
        logits.append(model(part, cache=cache, use_cache=True).logits)
    assert_near(torch.cat(logits, 1), stock(IDS).logits, 1e-4)


def test_bfloat16_is_about_as_near_to_float32(auto, stock):
    if auto.interpreted:
        pytest.skip("Triton's interpreter truncates to bfloat16, where a GPU rounds")
    stock, ids = stock.to(auto.device, torch.bfloat16), auto.put(IDS)
    got, theirs = faster(stock)(ids).logits, stock(ids).logits
    want = stock.float()(ids).logits
    assert got.dtype == theirs.dtype
    assert (got - want).norm() < 1.5 * (theirs - want).norm()


def test_saving_copying_and_accelerating_again(stock, tmp_path):
    model = faster(stock)
    assert accelerate(model) is model
    model.save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert torch.equal(loaded(IDS).logits, stock(IDS).logits)
    assert torch.equal(pickle.loads(pickle.dumps(faster(stock)))(IDS).logits, model(IDS).logits)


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
    return [module for module in model.modules() if hasattr(module, "dt_proj")]


def test_an_adapter_on_dt_proj_counts(stock):
    model = faster(stock)
    for ours, merged in zip(mixers(model), mixers(stock), strict=True):
        ours.dt_proj = Adapted(ours.dt_proj)
        merged.dt_proj.weight.data += ours.dt_proj.change.data
    got, want = (each(IDS, labels=IDS, use_cache=False) for each in (model, stock))
    assert_near(got.logits, want.logits, 1e-4)
    (got.loss + want.loss).backward()
    assert_near(mixers(model)[0].dt_proj.change.grad, mixers(stock)[0].dt_proj.weight.grad, 1e-3)


def test_an_adapter_on_the_convolution_is_not_dropped_in_silence(stock):
    model = faster(stock)
    mixers(model)[0].conv1d = Adapted(mixers(model)[0].conv1d)
    with pytest.warns(UserWarning, match="conv1d is a Adapted.*merge"):
        model(IDS)


def test_a_cached_token_takes_the_step_operators_and_keeps_its_bits(stock, monkeypatch):
    model = faster(stock)
    with torch.no_grad():
        out = model(IDS[:, :-1], use_cache=True)
        key = next(name for name in ("cache", "cache_params", "past_key_values") if name in out)
        caches = [copy.deepcopy(out[key]) for _ in range(2)]
    want = model(IDS[:, -1:], use_cache=True, **{key: caches[0]}).logits
    monkeypatch.delattr(_mixers, "SCAN")
    monkeypatch.delattr(_mixers, "CONV")
    with torch.no_grad():
        assert torch.equal(model(IDS[:, -1:], use_cache=True, **{key: caches[1]}).logits, want)
    old, new = (vars(cache.layers[0]) for cache in caches)
    for name in ("conv_states", "recurrent_states"):
        assert torch.equal(old[name][0], new[name][0])
    assert old["cumulative_length_linear"] == new["cumulative_length_linear"] == 13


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
