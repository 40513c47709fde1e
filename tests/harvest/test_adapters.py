"""`harvest` of a model with an adapter."""

import json
import shutil
import sys

import numpy as np
import peft
import pytest
import safetensors.torch
import torch
import transformers

from tests.shards.files import load, refusal
from tests.shards.marks import slow
from vortex_rs import shards
from vortex_rs.atlas.torch.digest import digest


@pytest.fixture
def text(tmp_path):
    (tmp_path / "a.txt").write_text("Exactly 19 letters.")
    return tmp_path / "a.txt"


def adapted(folder, base, kind=transformers.AutoModelForCausalLM, n_tokens=None, **settings):
    """Saves an adapter with random weights, and gives the adapted model."""
    torch.manual_seed(0)
    model = kind.from_pretrained(base)
    if n_tokens:
        model.resize_token_embeddings(n_tokens, mean_resizing=False)
    settings = {"target_modules": ["q_proj", "v_proj"], "lora_dropout": 0.5} | settings
    model = peft.get_peft_model(model, peft.LoraConfig(r=2, **settings)).eval()
    for weight in model.parameters():
        if weight.requires_grad:
            torch.nn.init.normal_(weight, std=0.3)
    model.save_pretrained(folder, save_embedding_layers=bool(n_tokens))
    return model


ADAPTERS = {
    "causal": {"task_type": "CAUSAL_LM"},
    "no head": {"kind": transformers.AutoModel},
    "classifier": {"kind": transformers.AutoModelForSequenceClassification, "task_type": "SEQ_CLS"},
    "full names": {"target_modules": r"model\.layers\.0\.mlp\.up_proj|lm_head"},
    "dora": {"use_dora": True},
    "resized": {"n_tokens": 260},
    "added tokens": {"n_tokens": 260, "modules_to_save": ["embed_tokens", "lm_head"]},
}


@pytest.mark.parametrize(
    ("kind", "beside"),
    [
        ("resized", None),
        *(slow(kind, None) for kind in ADAPTERS if kind != "resized"),
        slow("causal", "config.json"),
        ("causal", "*"),
    ],
)
def test_the_adapted_model_is_run_and_hashed(tmp_path, tiny_model, text, kind, beside):
    folder = tmp_path / "adapter"
    model = adapted(folder, tiny_model, **ADAPTERS[kind])
    for path in tiny_model.glob(beside) if beside else ():
        shutil.copy(path, folder)
    if beside == "*":
        edit_settings(folder, base_model_name_or_path=str(tmp_path / "gone"))
    [path] = shards.harvest(folder, text, tmp_path / "out", layer=2, context=20)
    ids = torch.from_numpy(load(path)["token_ids"]).long()
    want = model(ids, output_hidden_states=True).hidden_states[2].detach()
    np.testing.assert_allclose(load(path)["activations"], want, atol=1e-6)
    base = transformers.AutoModel.from_pretrained(tiny_model)
    assert not torch.allclose(
        base(ids, output_hidden_states=True).hidden_states[2], want, atol=1e-3
    )
    with safetensors.safe_open(path, "numpy") as file:
        assert json.loads(file.metadata()["digest"]) == digest(model) != digest(base)
        assert file.metadata()["model"] == "adapter"


def edit_settings(folder, **changes):
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def drop(path, part):
    weights = safetensors.torch.load_file(path)
    safetensors.torch.save_file({k: x.clone() for k, x in weights.items() if part not in k}, path)


def refused(folder, text):
    out = folder.parent / "out"
    line = refusal("harvest", folder, text, "--layer=2", "--context=8", "--out", out)
    assert not out.exists()
    return line


@pytest.mark.parametrize("has_base", [False, True])
def test_an_adapter_needs_peft(tmp_path, tiny_model, text, monkeypatch, has_base):
    if has_base:
        shutil.copytree(tiny_model, tmp_path / "m")
    adapted(tmp_path / "m", tiny_model)
    monkeypatch.setitem(sys.modules, "peft", None)
    assert "has an adapter, which needs peft. Run pip install peft" in refused(tmp_path / "m", text)


FAULTS = {
    "none for layers.1.mlp.up_proj": lambda m: drop(m / "model.safetensors", "1.mlp.up"),
    "layers.1.self_attn.q_proj.lora_B": lambda m: drop(
        m / "adapter_model.safetensors", "1.self_attn.q_proj.lora_B"
    ),
    "has no place for": lambda m: edit_settings(m, target_modules=["q_proj"]),
    "changes the model's input": lambda m: peft.PromptTuningConfig(
        task_type="CAUSAL_LM", num_virtual_tokens=2
    ).save_pretrained(m),
    "base model cannot be loaded": lambda m: (
        (m / "model.safetensors").unlink(),
        edit_settings(m, base_model_name_or_path=str(m / "gone")),
    ),
}


@pytest.mark.parametrize("cause", FAULTS)
def test_faults_are_named(tmp_path, tiny_model, text, cause):
    adapted(folder := shutil.copytree(tiny_model, tmp_path / "m"), tiny_model)
    FAULTS[cause](folder)
    assert cause in refused(folder, text)
