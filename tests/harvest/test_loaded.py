"""`harvest` of a model that the caller has loaded."""

import copy
import itertools
import pickle
import shutil

import numpy as np
import peft
import pytest
import safetensors
import torch
import transformers

from tests.harvest.test_harvest import CONFIGS, SENSITIVE, SIZES
from tests.harvest.test_records import save_lines
from tests.shards.files import contents, load
from tests.shards.marks import slow, slow_except
from tests.test_docs import ROOT, blocks
from tests.torch.test_sharding import shard  # noqa: F401
from vortex_rs import accelerate, shards
from vortex_rs._harvest import run

OPTIONS = {"layer": 2, "context": 16, "batch_size": 2}
TEXTS = [f"Record number {i}." for i in range(5)]


def load_model(folder, **options):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **options)


@pytest.fixture
def model(tiny_model):
    return load_model(tiny_model)


@pytest.fixture
def harvest(tmp_path, tiny_model):
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny_model)

    def call(model, out="out", texts=TEXTS, **options):
        options = OPTIONS | {"tokenizer": tokenizer} | options
        return shards.harvest(model, texts, tmp_path / out, **options)

    return call


def metadata(path):
    with safetensors.safe_open(path, "numpy") as file:
        return file.metadata()


def assert_hidden_states(path, model, layer=2):
    found = load(path)
    arrays = (found[name] for name in ("activations", "token_ids", "attention_mask"))
    for x, ids, real in zip(*arrays, strict=True):
        own = torch.from_numpy(ids[real]).long()[None]
        want = model(input_ids=own, output_hidden_states=True).hidden_states[layer]
        np.testing.assert_allclose(x[real], want[0].detach(), atol=1e-5)


@pytest.mark.parametrize("dtype", ["float32", slow("bfloat16")])
def test_an_unchanged_model_gives_the_bytes_that_its_name_does(harvest, tiny_model, dtype):
    [named] = harvest(tiny_model, "named", dtype=dtype, tokenizer=None)
    [loaded] = harvest(load_model(tiny_model, dtype=dtype), "loaded")
    assert loaded.read_bytes() == named.read_bytes()
    assert load(loaded)["activations"].dtype.name == dtype


def test_a_tokenizer_is_used_with_a_folder_that_has_none(tmp_path, harvest, model):
    model.save_pretrained(tmp_path / "bare")
    assert_hidden_states(harvest(tmp_path / "bare")[0], model)


def state(model):
    return {
        name: (type(m), m.training, list(m._forward_hooks), list(m._forward_pre_hooks))
        for name, m in model.named_modules()
    }, torch.get_rng_state().tolist()


KINDS = CONFIGS | {
    "bigbird": SENSITIVE["bigbird"],
    "rwkv": lambda: transformers.RwkvConfig(**SIZES, rescale_every=1),
}


@pytest.mark.parametrize("kind", slow_except(KINDS, "gpt2"))
def test_a_model_in_training_runs_without_dropout_and_is_left_as_it_was(harvest, kind):
    torch.manual_seed(0)
    model = transformers.AutoModel.from_config(KINDS[kind]()).train()
    model.get_input_embeddings().eval().requires_grad_(False)
    before, twin = state(model), copy.deepcopy(model)
    with torch.autocast("cpu"):
        [path] = harvest(model, texts=["Exactly 15 long", "and this is 15."])
    assert state(model) == before
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=0, atol=0)
    assert all(weight.untyped_storage().resizable() for weight in model.parameters())
    pickle.dumps(model)
    assert_hidden_states(path, (twin.get_encoder() if kind == "t5" else twin).eval())


def test_an_error_leaves_the_model_as_it_was(harvest, model):
    calls = itertools.count()

    def fail_in_a_batch(module, args):
        if len(args[0]) == 2 and next(calls):
            raise KeyboardInterrupt

    model.train().model.layers[1].mlp.register_forward_pre_hook(fail_in_a_batch)
    before = state(model)
    with pytest.raises(KeyboardInterrupt):
        harvest(model)
    assert state(model) == before


def test_the_callers_hooks_take_effect(harvest, model):
    model.model.layers[1].register_forward_hook(lambda module, args, output: output + 1)
    [path] = harvest(model)
    assert load(path)["activations"][0].mean() > 0.9
    assert_hidden_states(path, model)


def with_lora(model):
    torch.manual_seed(0)
    config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False, lora_dropout=0.5)
    return peft.get_peft_model(model, config)


def compiled(model):
    for block in model.model.layers:
        block.compile(backend="eager")
    model(torch.ones(2, 16).long())
    return torch.compile(model, backend="eager")


@pytest.mark.slow
@pytest.mark.parametrize("wrap", [with_lora, compiled, torch.nn.DataParallel])
def test_wrappers(harvest, model, wrap):
    wrapped = wrap(model).train()
    before = state(wrapped)
    [path] = harvest(wrapped)
    assert state(wrapped) == before
    assert metadata(path)["model"].endswith("(in memory)") == (wrap is with_lora)
    with torch.compiler.set_stance("force_eager"):
        assert_hidden_states(path, model.eval())


@pytest.mark.slow
def test_an_accelerated_model(harvest):
    stock = transformers.MambaForCausalLM(CONFIGS["mamba"]()).eval()
    model = accelerate(copy.deepcopy(stock))
    before = state(model)
    assert_hidden_states(harvest(model)[0], stock)
    assert state(model) == before


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["llama", "mamba"])
def test_offloaded_weights(tmp_path, harvest, model, kind):
    if kind == "mamba":
        model = transformers.MambaForCausalLM(CONFIGS[kind]()).eval()
    model.save_pretrained(tmp_path / "m")
    places = {model.base_model_prefix: "disk", "lm_head": "disk"}
    offloaded = load_model(tmp_path / "m", device_map=places, offload_folder=tmp_path / "disk")
    [path] = harvest(offloaded, layer=1 if kind == "llama" else "backbone.layers.1.mixer.in_proj")
    assert all(weight.is_meta for weight in offloaded.parameters())
    assert metadata(path)["model"] == "m"
    if kind == "llama":
        assert_hidden_states(path, model, 1)


def test_fine_tuned_weights_do_not_pass_for_the_checkpoints(harvest, tiny_model, model):
    model.model.layers[0].mlp.up_proj.weight.detach().mul_(1.01)
    atlas = shards.fit(harvest(model))
    assert atlas.model == f"{tiny_model.name} (in memory)"
    atlas.splice(model, torch.relu)
    with pytest.raises(ValueError, match="weights differ"):
        atlas.splice(load_model(tiny_model), torch.relu)
    with pytest.raises(ValueError, match="atlas was fitted on"):
        shards.score(atlas, harvest(tiny_model, "original"))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_weights_that_have_no_digest_are_told_apart(harvest, tiny_model, model):
    def quantised():
        return torch.ao.quantization.quantize_dynamic(model, {torch.nn.Linear})

    [path] = harvest(quantised())
    assert "digest" not in metadata(path) and harvest(quantised()) == [path]
    with pytest.raises(ValueError, match="in memory"):
        shards.fit(path).splice(model, torch.relu)
    model.model.layers[2].mlp.up_proj.weight.detach().neg_()
    with pytest.raises(ValueError, match="its weights is"):
        harvest(quantised())


def edit_one_value(model):
    """No sample of the weights has it, and no text has its token."""
    model.get_input_embeddings().weight.detach()[256, 3] += 1


def steer(model):
    model.get_decoder().layers[0].register_forward_hook(lambda module, args, output: output + 0.01)


def disable_adapter(model):
    model.base_model.disable_adapter_layers()


@pytest.mark.slow
@pytest.mark.parametrize("wrap", [with_lora, copy.copy])
def test_only_the_same_model_resumes(tmp_path, harvest, tiny_model, monkeypatch, wrap):
    def interrupted():
        yield from TEXTS[:3]
        raise KeyboardInterrupt

    monkeypatch.setattr(run, "_SHARD_TOKENS", 32)
    with pytest.raises(KeyboardInterrupt):
        harvest(wrap(load_model(tiny_model)), texts=interrupted())
    before = contents(tmp_path / "out")
    causes = {edit_one_value: "its weights is", steer: "other activations"}
    for change, cause in (
        causes | ({disable_adapter: "digest"} if wrap is with_lora else {})
    ).items():
        change(model := wrap(load_model(tiny_model)))
        with pytest.raises(ValueError, match=cause):
            harvest(model)
        assert contents(tmp_path / "out") == before
    for out in ("out", "whole"):
        assert len(harvest(wrap(load_model(tiny_model)), out)) == 3
    assert contents(tmp_path / "out") == contents(tmp_path / "whole")


def test_training_during_a_harvest_is_refused(tmp_path, harvest, model):
    def texts():
        yield from TEXTS
        model.model.layers[0].mlp.up_proj.weight.detach().mul_(2)

    with pytest.raises(ValueError, match="weights changed during the harvest"):
        harvest(model, texts=texts())
    assert not (tmp_path / "out").exists()


def test_a_checkpoint_that_is_gone_leaves_no_path_in_the_shards(tmp_path, harvest, tiny_model):
    model = copy.deepcopy(load_model(shutil.copytree(tiny_model, tmp_path / "someone" / "m")))
    shutil.rmtree(tmp_path / "someone")
    assert metadata(harvest(model)[0])["model"] == "m (in memory)"


@pytest.mark.slow
def test_the_manuals_example(tmp_path, tiny_model, monkeypatch):
    """With a small local model in place of the download."""
    monkeypatch.setattr(pytest.importorskip("datasets").config, "HF_DATASETS_CACHE", tmp_path)
    monkeypatch.chdir(tmp_path)
    save_lines(tmp_path / "corpus.jsonl", [{"text": text * 9} for text in TEXTS])
    [code], names = blocks(ROOT / "docs" / "harvest.md", "py"), {}
    code = code.replace("EleutherAI/pythia-70m", tiny_model.as_posix())
    exec(code.replace("gpt_neox", "model"), names)
    assert (names["atlas"].model, names["atlas"].layer) == (tiny_model.name, "model.layers.2.mlp")


@pytest.mark.slow
def test_a_sharded_model_is_refused(harvest, model, shard):  # noqa: F811
    with pytest.raises(ValueError, match="spread over processes"):
        harvest(shard(model))


def with_prompts(model):
    return peft.get_peft_model(
        model, peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    )


@pytest.mark.parametrize(
    ("change", "options", "cause"),
    [
        (None, {"tokenizer": None}, "tokenizer is missing"),
        (None, {"tokenizer": "gpt2"}, "tokenizer is a str"),
        (None, {"dtype": "float16"}, "dtype is 'float16', but the model is in torch.float32"),
        (None, {"device": "meta"}, "device is 'meta'"),
        (None, {"context": 257}, "only 256 positions"),
        (torch.nn.Module.double, {}, "model is in torch.float64"),
        (lambda model: model.to("meta"), {}, "on the meta device"),
        (lambda model: model.lm_head, {}, "model is a Linear"),
        (lambda model: torch.nn.ModuleList([model, copy.deepcopy(model)]), {}, "several"),
        (with_prompts, {}, "changes the model's input"),
    ],
)
def test_bad_input(tmp_path, harvest, model, change, options, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        harvest(change(model) if change else model, **options)
    assert not (tmp_path / "out").exists()
