"""The digest of a model's weights: what must compare equal, and what must not."""

import copy
import itertools

import peft
import pytest
import torch
import transformers
from torch.nn.utils import prune

from vortex_rs import mamba
from vortex_rs.atlas._identity import ModelIdentity
from vortex_rs.atlas.torch.digest import digest

SIZES = {"vocab_size": 300, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}


def build(family="llama", auto=transformers.AutoModelForCausalLM, seed=0, **sizes):
    config = transformers.AutoConfig.for_model(family, **SIZES, intermediate_size=32, **sizes)
    torch.manual_seed(seed)
    return auto.from_config(config).eval()


def same(first, second):
    # The names are equal for a model that must differ, and differ for one that must be equal.
    digests = digest(first), digest(second)
    verdicts = {
        ModelIdentity("a", digests[0]).differs_from(ModelIdentity(name, digests[1]))
        for name in "ab"
    }
    assert len(verdicts) == 1, "the names decided"
    return not verdicts.pop()


def adapted(model, **options):
    torch.manual_seed(1)
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], **options)
    return peft.get_peft_model(copy.deepcopy(model), config)


@pytest.mark.parametrize(
    ("family", "heads", "sizes"),
    [
        ("llama", ["CausalLM", "SequenceClassification", "QuestionAnswering"], {}),
        ("bert", ["MaskedLM", "SequenceClassification"], {}),
        ("albert", ["MaskedLM", "TokenClassification"], {"embedding_size": 8}),
        ("t5", ["Seq2SeqLM", "TextEncoding"], {"d_ff": 32, "d_kv": 8}),
    ],
)
@pytest.mark.slow
def test_the_head_does_not_matter(tmp_path, family, heads, sizes):
    base = build(family, transformers.AutoModel, **sizes)
    base.save_pretrained(tmp_path)
    for name, weight in base.named_parameters():
        if "pooler" in name:
            weight.detach().fill_(torch.nan)
    for head in heads:
        assert same(base, getattr(transformers, f"AutoModelFor{head}").from_pretrained(tmp_path))
    assert not same(base, build(family, transformers.AutoModel, seed=1, **sizes))


@pytest.mark.slow
def test_wrappers_and_settings_do_not_matter():
    model = build()
    changed = copy.deepcopy(model)
    changed.config.use_cache = False
    changed.model.layers[1] = torch.compile(changed.model.layers[1], backend="eager")
    for other in (torch.compile(model, backend="eager"), torch.nn.DataParallel(model), changed):
        assert digest(other) == digest(model)
    untrained = adapted(model, modules_to_save=["embed_tokens"])
    assert digest(untrained).items() >= digest(model).items()


def test_accelerate_does_not_matter():
    model = build("mamba", state_size=4)
    want = digest(model)
    mamba.accelerate(model)
    assert digest(model) == want


@pytest.mark.parametrize("stored", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.slow
def test_the_dtype_does_not_matter_but_one_step_of_training_does(stored):
    model = build().to(stored)
    dtypes = (torch.float64, torch.float32, torch.bfloat16, torch.float16)
    copies = [copy.deepcopy(model).to(dtype) for dtype in dtypes]
    copies += [copy.deepcopy(each).float() for each in copies[2:] if stored == torch.float32]
    assert all(itertools.starmap(same, itertools.combinations(copies, 2)))

    tuned, ids = copy.deepcopy(model).float(), torch.arange(20)[None]
    tuned(ids, labels=ids).loss.backward()
    torch.optim.Adam(tuned.parameters(), 1e-4).step()
    assert not any(same(tuned, each) for each in copies)


def test_an_adapter_counts_whether_merged_or_attached(tmp_path):
    model = build().bfloat16().float()
    attached = adapted(model, init_lora_weights=False)
    before = copy.deepcopy(attached.state_dict())
    assert not same(attached, model)
    torch.testing.assert_close(attached.state_dict(), before, rtol=0, atol=0)
    assert same(attached, copy.deepcopy(attached).merge_and_unload())
    attached.save_pretrained(tmp_path)
    half = peft.PeftModel.from_pretrained(copy.deepcopy(model).bfloat16(), tmp_path)
    assert same(attached, half)
    assert same(attached, half.merge_and_unload())
    with attached.disable_adapter():
        assert same(attached, model)


def test_any_changed_weight_and_the_order_of_blocks_count():
    model = build()
    for name, _ in model.model.named_parameters():
        other = copy.deepcopy(model)
        other.model.get_parameter(name).detach().mul_(1.001)
        assert not same(model, other), name
    swapped, pruned = copy.deepcopy(model), copy.deepcopy(model)
    swapped.model.layers = swapped.model.layers[::-1]
    prune.l1_unstructured(pruned.model.layers[0].mlp.up_proj, "weight", 0.1)
    assert not same(model, swapped)
    assert not same(model, pruned)


@pytest.mark.parametrize(
    "spoil",
    [lambda x: x.to("meta"), lambda x: x.to(torch.int8), lambda x: x * torch.nan],
    ids=["offloaded", "quantised", "missing"],
)
def test_weights_that_cannot_be_read_give_no_digest(spoil):
    model = build()
    layer = model.model.layers[1].mlp.up_proj
    layer.weight = torch.nn.Parameter(spoil(layer.weight.detach()), requires_grad=False)
    assert digest(model) == {}


def test_rwkv_is_the_same_after_it_has_rescaled_its_weights():
    model = build("rwkv", rescale_every=1)
    used = copy.deepcopy(model)
    used(torch.arange(3)[None])
    assert used.rwkv.layers_are_rescaled
    assert same(model, used)
