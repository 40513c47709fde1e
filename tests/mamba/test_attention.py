"""`MHA`, against attention written out in float64, and whole against in parts."""

import copy

import pytest
import torch
from torch.nn import functional

from tests.checks import assert_all_near, assert_near
from tests.mamba.test_layers import in_parts
from vortex_rs.mamba import InferenceParams, MambaConfig, MambaLMHeadModel
from vortex_rs.mamba.compat import MHA

FULL = {"num_heads_kv": 2, "head_dim": 6, "mlp_dim": 5, "d_conv": 3, "rotary_emb_dim": 4}
PLAIN = {"num_heads_kv": None, "head_dim": None, "mlp_dim": 0, "d_conv": 0, "rotary_emb_dim": 0}
OPTIONS = [{}, PLAIN, {"rotary_emb_interleaved": True, "rotary_emb_base": 9, "softmax_scale": 1.5}]


def make(**options):
    torch.manual_seed(0)
    return MHA(12, 4, **FULL | {"causal": True, "layer_idx": 0} | options)


def written_out(layer, x):
    m, length = copy.deepcopy(layer).double(), x.shape[1]
    projected = m.in_proj(x.double())
    qkv, mlp = projected.tensor_split([projected.shape[2] - m.mlp_dim], 2)
    if m.d_conv:
        qkv = m.conv1d(qkv.mT)[..., :length].mT
    heads = qkv.unflatten(2, (-1, m.head_dim)).transpose(1, 2)
    q, k, v = heads.split([m.num_heads, m.num_heads_kv, m.num_heads_kv], 1)
    turns, half = torch.eye(m.head_dim).double().repeat(length, 1, 1), m.rotary_emb_dim // 2
    for pair in range(half):
        i, j = (2 * pair, 2 * pair + 1) if m.rotary_emb_interleaved else (pair, pair + half)
        angle = torch.arange(length).double() / m.rotary_emb_base ** (pair / half)
        turns[:, i, i] = turns[:, j, j] = angle.cos()
        turns[:, j, i], turns[:, i, j] = angle.sin(), -angle.sin()
    q, k = (torch.einsum("lij,bhlj->bhli", turns, each) for each in (q, k))
    k, v = (each.repeat_interleave(m.num_heads // m.num_heads_kv, 1) for each in (k, v))
    scores = q @ k.mT * (m.softmax_scale or m.head_dim**-0.5)
    if m.causal:
        scores = scores + torch.full((length, length), -torch.inf).triu(1)
    up, gate = mlp.tensor_split(2, 2)
    y = (scores.softmax(-1) @ v).transpose(1, 2).flatten(2)
    return m.out_proj(torch.cat([y, up * functional.silu(gate)], 2))


def and_gradient(y, x):
    return y, *torch.autograd.grad(y.sin().sum(), x)


@pytest.mark.parametrize("options", [*OPTIONS, {"causal": False}], ids=str)
def test_results_and_gradients(options):
    layer, x = make(**options), torch.randn(2, 11, 12, requires_grad=True)
    assert_all_near(and_gradient(layer(x), x), and_gradient(written_out(layer, x), x))


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_any_split_gives_the_same(options):
    layer, x = make(**options), torch.randn(2, 11, 12, requires_grad=True)
    want = and_gradient(layer(x), x)
    assert_all_near(and_gradient(in_parts(layer, x, [2, 3, 8, 11])[0], x), want)
    with torch.no_grad():
        assert_near(in_parts(layer, x, [2, 3, 8, 11])[0], want[0])


@torch.no_grad()
def test_rows_of_different_lengths():
    layer, x, params = make(d_conv=0), torch.randn(2, 7, 12), InferenceParams(9, 2)
    layer(x[:, :6], inference_params=params)
    params.seqlen_offset, params.lengths_per_sample = 6, torch.tensor([6, 3])
    y = layer(x[:, 6:], inference_params=params)
    assert_near(y[0, 0], layer(x[:1])[0, -1])
    assert_near(y[1, 0], layer(x[1:, [0, 1, 2, 6]])[0, -1])


@torch.no_grad()
def test_prompts_fill_their_own_rows_of_the_cache():
    layer, x, params = make(), torch.randn(3, 6, 12), InferenceParams(9, 3)
    for params.batch_size_offset, rows in ((0, x[:1]), (1, x[1:])):
        layer(rows[:, :5], inference_params=params)
    params.batch_size_offset, params.seqlen_offset = 0, 5
    assert_near(layer(x[:, 5:], inference_params=params), layer(x)[:, 5:])


@torch.no_grad()
def test_a_full_cache_is_refused_and_a_new_sequence_may_have_any_size():
    layer, x, params = make(), torch.randn(3, 6, 12), InferenceParams(4, 1)
    with pytest.raises(ValueError, match=r"room for 1 sequences of 4 tokens.*max_seqlen"):
        in_parts(layer, x[:1], [3, 5], params)
    params.reset(6, 3)
    assert_near(in_parts(layer, x, [3, 6], params)[0], layer(x))


def test_a_hybrid_model_generates_what_it_predicts(tmp_path):
    torch.manual_seed(0)
    attn_cfg = FULL | {"num_heads": 4, "causal": True}
    config = MambaConfig(16, 24, 3, 40, {"layer": "Mamba2", "headdim": 8}, [1], attn_cfg)
    MambaLMHeadModel(config).save_pretrained(tmp_path)
    model, prompt = MambaLMHeadModel.from_pretrained(tmp_path), torch.tensor([[1, 2], [3, 4]])
    assert [type(each.mixer) is MHA for each in model.backbone.layers] == [False, True, False]
    found = model.generate(prompt, 9, 0, return_dict_in_generate=True, output_scores=True)
    assert_near(torch.stack(found.scores, 1), model(found.sequences).logits[:, 1:-1])
    assert model.generate(prompt, 1).shape == (2, 3)
