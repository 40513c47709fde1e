"""`MambaLMHeadModel`: its logits, its files and `generate`."""

import errno
import json
import math
import os
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import huggingface_hub
import pytest
import safetensors.torch
import torch
from torch import nn
from torch.nn import functional

from tests.checks import assert_near
from tests.transformers.families import build
from vortex_rs.mamba import Block, Mamba, MambaConfig, MambaLMHeadModel, RMSNorm
from vortex_rs.mamba._nn.block import BlockWithoutMlp, GatedMLP
from vortex_rs.mamba._nn.files import load_state_dict_hf
from vortex_rs.mamba._nn.generation import GenerationMixin

IDS = torch.tensor([[3, 1, 4, 1, 5, 9, 2], [6, 5, 3, 5, 8, 9, 7]])
MIXERS = {
    "mamba": {"d_state": 5, "dt_rank": 4},
    "mamba2": {"layer": "Mamba2", "d_state": 17, "headdim": 8},
}
PICKLE = Path(__file__).parents[1] / "fixtures" / "language-models.pt"


def make(family="mamba", **changes):
    torch.manual_seed(0)
    sizes = {"d_model": 16, "n_layer": 2, "vocab_size": 49, "pad_vocab_size_multiple": 10}
    return MambaLMHeadModel(MambaConfig(**sizes | {"ssm_cfg": MIXERS[family]} | changes))


def twins(family, **changes):
    theirs = build(family, **{"n_groups": 1} if family == "mamba2" else {})
    ours, weights = make(family, tie_embeddings=False, **changes), theirs.state_dict()
    weights["backbone.embedding.weight"] = weights.pop("backbone.embeddings.weight")
    ours.load_state_dict(weights, strict=True)
    return ours, theirs


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("family", MIXERS)
def test_logits_and_greedy_tokens_are_those_of_transformers(family, fused):
    ours, theirs = twins(family, fused_add_norm=fused)
    assert_near(ours(IDS).logits, theirs(IDS).logits)
    assert_near(ours(IDS, num_last_tokens=2)[0], theirs(IDS).logits[:, -2:])
    for options in ({}, {"repetition_penalty": 3.0}):
        want = theirs.generate(IDS, max_length=16, do_sample=False, **options)
        assert torch.equal(ours.generate(IDS, 16, **options), want)


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("norm", [nn.LayerNorm, RMSNorm])
def test_a_block(norm, fused):
    block = Block(8, Mamba, partial(GatedMLP, multiple_of=4), norm, fused)
    (x, residual), mlp = torch.randn(2, 2, 5, 8), block.mlp
    nn.init.normal_(block.norm2.weight)
    stream = x + residual + block.mixer(block.norm(x + residual))
    values, gate = mlp.fc1(block.norm2(stream)).split(24, -1)
    want = mlp.fc2(values * functional.silu(gate)), stream
    for pair in zip(block(x, residual), want, strict=True):
        assert_near(*pair)
    old = BlockWithoutMlp(8, Mamba, norm, fused, True).bfloat16()
    assert [each.dtype for each in old(x.bfloat16())] == [torch.bfloat16, torch.float32]


def test_initial_values():
    assert make(d_intermediate=None).backbone.layers[0].mlp.fc2.in_features == 128
    model = make(d_model=128, n_layer=4, d_intermediate=8, ssm_cfg={"bias": True})
    block = model.backbone.layers[0]
    assert model.lm_head.weight is model.backbone.embedding.weight
    assert model.lm_head.weight.std().item() == pytest.approx(0.02, rel=0.05)
    for linear in (block.mixer.out_proj, block.mlp.fc2):
        bound = 1 / math.sqrt(4 * linear.in_features)
        assert linear.weight.max().item() == pytest.approx(bound, rel=0.01)
    assert not block.mixer.in_proj.bias.any() and (block.mixer.dt_proj.bias < -2).all()


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"ssm_cfg": {"layer": "S4"}}, ValueError, "S4"),
        ({"pad_vocab_size_multiple": 0}, ValueError, "pad_vocab_size_multiple"),
    ],
)
def test_what_is_lacking_is_refused(changes, error, message):
    with pytest.raises(error, match=message):
        make(**changes)


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("family", MIXERS)
def test_saving_and_loading(family, tied, tmp_path):
    limit = {"dt_limit": [0.01, math.inf]} if family == "mamba2" else {}
    model = make(family, tie_embeddings=tied, ssm_cfg=MIXERS[family] | limit)
    folder = tmp_path / "a" / "b"
    model.save_pretrained(folder)
    assert sorted(os.listdir(folder)) == ["config.json", "pytorch_model.bin"]
    loaded = MambaLMHeadModel.from_pretrained(str(folder))
    assert loaded.config == model.config and torch.equal(loaded(IDS).logits, model(IDS).logits)
    assert (loaded.lm_head.weight is loaded.backbone.embedding.weight) == tied

    half = MambaLMHeadModel.from_pretrained(folder, "cpu", torch.bfloat16)
    assert half(IDS).logits.dtype == torch.bfloat16
    weights = load_state_dict_hf(folder, dtype=torch.bfloat16)
    wide = {key.split(".")[-1] for key, each in weights.items() if each.dtype == torch.float32}
    assert wide == {"A_log", "D"}

    (folder / "pytorch_model.bin").unlink()
    safetensors.torch.save_model(model, folder / "model.safetensors")
    config = folder / "config.json"
    config.write_text(config.read_text(), "utf-8-sig", newline="\r\n")
    assert torch.equal(MambaLMHeadModel.from_pretrained(folder)(IDS).logits, model(IDS).logits)


def test_a_name_on_the_hub(tmp_path, monkeypatch):
    make().save_pretrained(tmp_path)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(FileNotFoundError, match="no/such-model is not a folder"):
        MambaLMHeadModel.from_pretrained("no/such-model")
    safetensors.torch.save_model(make(), tmp_path / "model.safetensors")
    absent = huggingface_hub.errors.LocalEntryNotFoundError("not cached")
    download = Mock(side_effect=[tmp_path / "config.json", absent, tmp_path / "model.safetensors"])
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    assert torch.equal(MambaLMHeadModel.from_pretrained("a/b")(IDS).logits, make()(IDS).logits)
    download.assert_called_with("a/b", "model.safetensors")


class Code:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def edit_config(**changes):
    config = Path("config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | changes))


@pytest.mark.parametrize(
    ("damage", "error", "message"),
    [
        (lambda: torch.save({"a": Code()}, "pytorch_model.bin"), ValueError, "more than weights"),
        (lambda: os.truncate("pytorch_model.bin", 9000), ValueError, "damaged"),
        (lambda: os.truncate("pytorch_model.bin", 0), ValueError, "damaged"),
        (lambda: Path("pytorch_model.bin").write_text("version https"), ValueError, "damaged"),
        (lambda: torch.save({"step": 3}, "pytorch_model.bin"), ValueError, "not a state dict"),
        (lambda: os.remove("pytorch_model.bin"), FileNotFoundError, "no pytorch_model.bin"),
        (lambda: os.truncate("config.json", 9), ValueError, "config.json is not JSON"),
        (lambda: edit_config(model_type="mamba"), ValueError, "accelerate"),
        (lambda: edit_config(bidirectional=True), ValueError, "bidirectional"),
        (lambda: edit_config(tie_embeddings=True), ValueError, "tie_embeddings"),
        (lambda: edit_config(n_layer=3), RuntimeError, "Missing key"),
    ],
)
def test_bad_files(damage, error, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    make(tie_embeddings=False).save_pretrained(".")
    damage()
    with pytest.raises(error, match=message):
        MambaLMHeadModel.from_pretrained(".")
    assert not Path("ran").exists()


def test_a_failed_save_keeps_the_old_files(tmp_path, monkeypatch):
    make().save_pretrained(tmp_path)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    monkeypatch.setattr(torch, "save", Mock(side_effect=OSError(errno.ENOSPC, "full")))
    with pytest.raises(OSError, match="full"):
        make(n_layer=1).save_pretrained(tmp_path)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_stored_pickles_of_whole_models_open():
    for model, logits in torch.load(PICKLE, weights_only=False):
        assert_near(model(IDS).logits, logits)


class Fixed(GenerationMixin):
    """Whatever came before, the next token has these chances."""

    def __call__(self, input_ids, **_):
        logits = torch.tensor([0.15, 0.5, 0.05, 0.3]).log()
        return SimpleNamespace(logits=logits.expand(len(input_ids), 1, 4))


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({}, [3, 10, 1, 6]),
        ({"top_k": 1, "temperature": 9}, [0, 1, 0, 0]),
        ({"temperature": 0}, [0, 1, 0, 0]),
        ({"top_k": 3}, [3, 10, 0, 6]),
        ({"top_k": 99, "temperature": 0.5}, [9, 100, 1, 36]),
        ({"top_p": 0.82}, [3, 10, 0, 6]),
        ({"top_p": 0.82, "top_k": 3}, [0, 10, 0, 6]),
        ({"top_p": 0.7, "temperature": 0.5}, [0, 100, 0, 36]),
        ({"top_p": 1e-9}, [0, 1, 0, 0]),
        ({"min_p": 0.2}, [3, 10, 0, 6]),
        ({"vocab_size": 2}, [3, 10, 0, 0]),
    ],
)
def test_the_chances_of_each_token(options, weights):
    torch.manual_seed(0)
    tokens = Fixed().generate(torch.zeros(20_000, 1, dtype=int), 2, **{"top_k": 0} | options)[:, 1]
    got, want = tokens.bincount(minlength=4) / 20_000, torch.tensor(weights) / sum(weights)
    assert torch.equal(got == 0, want == 0) and (got - want).abs().max() < 0.012


def test_scores_a_teacher_and_a_streamer(capsys):
    model, streamer = twins("mamba2")[0], Mock()
    options = {"return_dict_in_generate": True, "output_scores": True, "cg": True}
    got = model.generate(
        IDS[:, :3], 9, teacher_outputs=IDS, streamer=streamer, enable_timing=True, **options
    )
    assert got["sequences"] is got[0] and torch.equal(got.sequences, model.generate(IDS, 9))
    assert_near(torch.stack(got.scores, 1), model(got.sequences).logits[:, 2:-1])
    assert torch.equal(torch.cat([call.args[0] for call in streamer.put.mock_calls], 1), got[0])
    streamer.end.assert_called_once()
    assert capsys.readouterr().out.endswith("ms\n")


def test_when_generation_stops():
    assert Fixed().generate(IDS, torch.tensor(3)).shape == (2, 8)
    # Both sequences have a 5 by then, but only the 9 at the same step.
    for eos, length in ((5, 20), (9, 6), ([1, 5], 2)):
        got = Fixed().generate(IDS[:, :1], 20, teacher_outputs=IDS, eos_token_id=eos)
        assert got.shape == (2, length)


@pytest.mark.parametrize(
    "changes",
    [
        {"input_ids": IDS[0]},
        {"input_ids": IDS[:, :0]},
        {"input_ids": IDS.float()},
        {"max_length": None},
        {"top_p": 1.5},
        {"temperature": -1},
        {"teacher_outputs": IDS[:1]},
        {"attention_mask": IDS},
    ],
)
def test_a_bad_argument_of_generate_is_named(changes):
    with pytest.raises((ValueError, TypeError), match=next(iter(changes))):
        Fixed().generate(**{"input_ids": IDS, "max_length": 9} | changes)


def test_documents_that_only_position_ids_mark_are_refused():
    torch.manual_seed(0)
    config = MambaConfig(8, n_layer=1, vocab_size=20, ssm_cfg={"layer": "Mamba2", "headdim": 4})
    model, ids = MambaLMHeadModel(config), torch.randint(20, (1, 6))
    steps = torch.arange(6)[None]
    assert torch.equal(model(ids, steps).logits, model(ids).logits)
    with pytest.raises(ValueError, match=r"position_ids restart.*seq_idx"):
        model(ids, steps % 3)
    assert_near(model(ids, steps % 3, seq_idx=steps // 3).logits[:, 3:], model(ids[:, 3:]).logits)


@pytest.mark.parametrize(
    ("options", "ignored"), [({"top_k": 4}, {"min_p": 0.99}), ({"min_p": 0.01}, {"top_p": 0.01})]
)
def test_top_k_overrides_min_p_which_overrides_top_p(options, ignored):
    model, found = make(), []
    for more in ({}, ignored):
        torch.manual_seed(0)
        found.append(model.generate(IDS, 30, **{"top_k": 0} | options | more, temperature=9))
    assert torch.equal(*found) and not torch.equal(found[0], model.generate(IDS, 30))


def test_the_result_of_generate_has_keys():
    found = make().generate(IDS, 12, return_dict_in_generate=True)
    assert list(found.keys()) == ["sequences"] and dict(found)["sequences"] is found.sequences
