"""Packed documents and padding in accelerated models: each document gets what it gets alone."""

import copy
import functools
import itertools
import pickle

import pytest
import torch
import transformers
from transformers.masking_utils import flash_attention_mask

from tests.checks import assert_near
from tests.transformers.families import (
    COUNTS_PADDING,
    EACH_FAMILY,
    FAMILIES,
    HAS_INDEXER,
    build,
    each_of,
)
from vortex_rs.mamba import accelerate

IDS = torch.randint(1, 50, (2, 14), generator=torch.Generator().manual_seed(1))
SIZES = [5, 1, 8]
DOCUMENTS = IDS[:1].split(SIZES, 1)
# These families have rotary positions only when asked.
ROTARY = {"granite": {"position_embedding_type": "rope"}, "zamba2": {"use_mem_rope": True}}
HYBRIDS = [name for name in FAMILIES if name not in ("mamba", "falcon", "mamba2")]

each_family = pytest.mark.parametrize("family", EACH_FAMILY)
each_kind = pytest.mark.parametrize(
    "family", ["mamba", "mamba2", "jamba", "falcon_h1", "qwen3_5", "lfm2"]
)


def all_but(names):
    """`test_delta.py` tests that the others refuse such calls."""
    return pytest.mark.parametrize("family", each_of(x for x in FAMILIES if x not in names))


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


@functools.cache
def models(family, attention=None):
    """The accelerated model, and a function for the stock model's logits on one plain sequence."""
    stock = build(family, **ROTARY.get(family, {}))
    model = accelerate(copy.deepcopy(stock))
    if attention:
        model.set_attn_implementation(attention)
    return model, lambda *rows: torch.cat([stock(row, use_cache=False).logits for row in rows], 1)


def collate(**options):
    features = [{"input_ids": each[0]} for each in DOCUMENTS]
    return transformers.DataCollatorWithFlattening(**options)(features)


def assert_same(got, want):
    assert_near(got.flatten(0, -2), want.flatten(0, -2))


@each_family
def test_every_batch_of_the_flattening_collator(family):
    model, alone = models(family)
    want = alone(*DOCUMENTS)
    assert not torch.allclose(alone(IDS[:1]), want, atol=0.1)
    names = ("return_position_ids", "return_seq_idx", "return_flash_attn_kwargs")
    marked = [each for each in itertools.product([False, True], repeat=3) if any(each)]
    options = [dict(zip(names, each, strict=True)) for each in marked]
    extras = [{}, {"use_cache": False}, {"attention_mask": torch.ones_like(IDS[:1])}]
    # Inkling2's positions are absolute.
    options += [] if family.startswith("inkling2") else [{"position_ids_start": 2}]
    for option, extra in itertools.product(options, extras):
        assert_same(model(**collate(**option), **extra).logits, want)
    assert_same(model.forward(**collate()).logits, want)
    hidden = model.base_model.forward(IDS[:1], cu_seqlens=torch.tensor([0, 5, 6, 14]))[0]
    assert_same(hidden, model.base_model(**collate(), return_dict=False)[0])


@each_family
def test_the_loss_and_gradients_of_a_packed_batch(family):
    model = copy.deepcopy(models(family)[0]).train()
    model.activation_checkpointing_enable()
    with torch.enable_grad():
        losses = [model(ids, labels=ids).loss * (ids.shape[1] - 1) for ids in DOCUMENTS[::2]]
        got, want = (
            torch.autograd.grad(loss, model.get_input_embeddings().weight)[0]
            for loss in (model(**collate()).loss, sum(losses) / 11)
        )
    assert_same(got, want)


@all_but(HAS_INDEXER)
@pytest.mark.parametrize("marker", ["position_ids", "seq_idx"])
def test_a_packed_row_in_chunks_and_then_more_tokens(family, marker):
    (model, alone), batch = models(family), collate(return_seq_idx=True)
    cache, logits = transformers.DynamicCache(config=model.config), []
    for steps in torch.arange(11).split([3, 2, 1, 3, 2]):
        marks = {marker: batch[marker][:, steps]}
        logits.append(model(IDS[:1, steps], cache=cache, use_cache=True, **marks).logits)
    cache = pickle.loads(pickle.dumps(cache))
    logits += [model(ids, cache=cache).logits for ids in IDS[:1, 11:].split([1, 2], 1)]
    assert_same(torch.cat(logits, 1), alone(*DOCUMENTS))


@pytest.mark.parametrize("family", ["jamba", "falcon_h1", "qwen3_5", "lfm3"])
@pytest.mark.parametrize("options", [{}, {"num_beams": 2}, {"cache_implementation": "static"}])
def test_generation_continues_the_last_document(family, options):
    model, options = models(family)[0], options | {"max_new_tokens": 6}
    got = model.generate(IDS[:1], position_ids=collate()["position_ids"], **options)
    assert torch.equal(got[:, 6:], model.generate(DOCUMENTS[-1], **options))


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize("family", ["zamba", "bamba"])
def test_rows_that_are_packed_and_padded_differently(family, attention):
    model, alone = models(family, attention)
    seq_idx = torch.tensor([[-1, 0, 0, -1, 0, 1, 1, 1, -1, 2, 2, 2, 2, -1], [0] * 9 + [1] * 5])
    real = seq_idx >= 0
    want = alone(*(IDS[row, seq_idx[row] == i][None] for row in (0, 1) for i in range(3 - row)))
    same = (seq_idx[:, :, None] == seq_idx[:, None]).tril() & real[:, None]
    pairs = torch.where(same, 0, torch.finfo().min)[:, None]
    positions = same.sum(2).clamp(min=1) - 1
    for marks in (
        {"seq_idx": seq_idx},
        {"position_ids": positions, "attention_mask": real.long()},
        {"attention_mask": pairs},
        {"attention_mask": {"full_attention": pairs, "linear_attention": None}},
    ):
        assert_same(model(IDS, **marks).logits[real], want)
    # The second chunk begins with a new document, which only its mask shows.
    first = model(IDS[:1, :9], attention_mask=pairs[:1, :, :9, :9], use_cache=True)
    second = model(IDS[:1, 9:], attention_mask=pairs[:1, :, 9:], cache=first.cache)
    assert_same(second.logits[:, :4], alone(IDS[:1, 9:13]))


PADDINGS = torch.tensor(
    [[1, 1, 1, 1, 1, 0, 0, 0, 1, 0, 1, 1, 0, 1], [0, 0, 0, 0, 1, 0, 0, 1, 1, 1, 0, 1, 1, 1]]
)


@all_but(COUNTS_PADDING)
@pytest.mark.parametrize("sizes", [[14], [8, 1, 1, 1, 3], [2] * 7])
def test_padding_anywhere_is_skipped(family, sizes):
    (model, alone), real = models(family), PADDINGS.bool()
    cache, logits = transformers.DynamicCache(config=model.config), []
    for steps in torch.arange(14).split(sizes):
        mask = PADDINGS[:, : steps[-1] + 1]
        logits.append(model(IDS[:, steps], attention_mask=mask, cache=cache).logits)
    want = alone(*(ids[keep][None] for ids, keep in zip(IDS, real, strict=True)))
    assert_same(torch.cat(logits, 1)[real], want)


@all_but(COUNTS_PADDING)
def test_generation_from_prompts_that_are_padded_on_the_right(family):
    model, mask = models(family)[0], PADDINGS[:, :8]
    options = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    got = torch.stack(model.generate(IDS[:, :8], attention_mask=mask, **options).logits, 1)
    for row, keep in enumerate(mask.bool()):
        want = model.generate(IDS[row, :8][keep][None], **options).logits
        assert_same(got[row], torch.cat(want))
    with pytest.raises(ValueError, match=r"prefill_chunk_size.*pad on the left"):
        model.generate(IDS[:, :8], attention_mask=mask, prefill_chunk_size=2, **options)


@each_kind
def test_a_cache_that_records_its_past_skips_padding_too(family):
    (model, alone), mask = models(family), torch.tensor([[1, 1, 1, 0, 0, 1, 1, 1]])
    cache = transformers.DynamicCache(config=model.config)
    cache.activate_past_recording(recurrent_states_to_keep=3)
    model(IDS[:1, :7], attention_mask=mask[:, :7], cache=cache)
    cache.crop(-1)
    got = model(IDS[:1, 6:8], attention_mask=mask, cache=cache).logits
    assert_same(got, alone(IDS[:1, [0, 1, 2, 5, 6, 7]])[:, -2:])


@each_kind
def test_a_mixer_that_is_called_alone_skips_padding(family):
    mixer = next(each for each in models(family)[0].modules() if hasattr(each, "out_proj"))
    x, real = torch.randn(1, 14, 16, generator=torch.Generator().manual_seed(0)), PADDINGS[:1] > 0
    assert_same(mixer(x, attention_mask=real)[real], mixer(x[real][None]))


@pytest.mark.parametrize("family", each_of(HYBRIDS))
def test_cached_tokens_need_no_position_ids(family):
    model, alone = models(family)
    got = model(IDS[:, 9:], cache=model(IDS[:, :9], use_cache=True).cache).logits
    assert_same(got, alone(IDS)[:, 9:])


def test_flash_attention_is_given_the_documents_bounds(monkeypatch):
    def flash(module, q, k, v, mask, scaling, cu_seq_lens_q, max_length_q, **kwargs):
        sizes = cu_seq_lens_q.diff().tolist()
        assert mask is None and max_length_q == max(sizes)
        attend = functools.partial(torch.nn.functional.scaled_dot_product_attention, scale=scaling)
        parts = zip(*(each.split(sizes, 2) for each in (q, k, v)), strict=True)
        return torch.cat([attend(*part, is_causal=True) for part in parts], 2).transpose(1, 2), None

    name, (model, alone) = "flash_in_torch", models("granite")
    monkeypatch.setitem(transformers.AttentionInterface._global_mapping, name, flash)
    masks = transformers.AttentionMaskInterface._global_mapping
    monkeypatch.setitem(masks, name, flash_attention_mask)
    monkeypatch.setattr(model.config, "_attn_implementation", name)
    out = model(**collate(), attention_mask=torch.ones_like(IDS[:1]), use_cache=True)
    assert_same(out.logits, alone(*DOCUMENTS))
    with pytest.raises(ValueError, match=r"flash_in_torch.*use 'sdpa'"):
        model(IDS[:1, :1], cache=out.cache)


@pytest.mark.slow
def test_a_compiled_hybrid_keeps_documents_apart():
    torch.compiler.reset()
    model, alone = models("bamba")
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    batch = collate() | {"attention_mask": torch.ones_like(IDS[:1])}
    assert_same(compiled(**batch).logits, alone(*DOCUMENTS))
    with pytest.raises(RuntimeError, match="jump ahead"):
        compiled(**batch | {"position_ids": 2 * batch["position_ids"]})


def test_what_cannot_be_told_or_computed_is_refused():
    model, alone = models("bamba")

    def after(**first):
        return functools.partial(model, cache=model(IDS, use_cache=True, **first).cache)

    steps, rows = torch.arange(14)[None], torch.tensor([[0] * 7 + [1] * 7, [0] * 13 + [1]])
    branches = torch.ones(1, 1, 14, 14, dtype=torch.bool).tril()
    branches[..., 5:, 4] = False
    for message, call, marks in [
        ("jump ahead.*pass seq_idx", model, {"position_ids": 2 * steps}),
        ("position_ids has shape", model, {"position_ids": steps[:, :5]}),
        ("seq_idx has shape", model, {"seq_idx": rows[:1]}),
        ("cu_seq_lens_q is expected to rise", model, {"cu_seq_lens_q": torch.tensor([0, 9, 4])}),
        ("count the padding", model, {"cu_seqlens": steps[0], "attention_mask": PADDINGS}),
        ("skip the one before", model, {"attention_mask": branches}),
        ("cache holds padding", after(attention_mask=PADDINGS), {}),
        ("attention_mask is too short", after(), {"attention_mask": PADDINGS}),
        ("differently packed", after(seq_idx=rows), {}),
        ("seq_idx starts below", after(seq_idx=rows[[0, 0]]), {"seq_idx": rows}),
    ]:
        with pytest.raises(ValueError, match=message):
            call(IDS, **marks)
    # With one document named, a jump is only a gap in the positions.
    got = model(IDS, position_ids=steps + 9 * (steps > 6), seq_idx=0 * rows, use_cache=False).logits
    assert not torch.allclose(got[:, 7:], alone(IDS[:, 7:]), atol=0.1)
    assert_same(got[:, :7], alone(IDS[:, :7]))


@pytest.mark.parametrize("family", ["mamba", "zamba"])
def test_a_subclass_of_a_mixer_is_not_given_documents_to_run_together(family):
    stock, left = build(family), (torch.arange(14) > 2).expand(2, -1)
    mixer = next(each for each in stock.modules() if hasattr(each, "conv1d"))
    mixer.__class__ = type("Custom", (type(mixer),), {})
    model = accelerate(copy.deepcopy(stock))
    assert_same(*(each(IDS, attention_mask=left).logits[left] for each in (model, stock)))
    for marks in (collate(), {"input_ids": IDS, "attention_mask": PADDINGS}):
        with pytest.raises(ValueError, match="Custom is a subclass"):
            model(**marks)


class Scaled(transformers.MambaForCausalLM):
    def forward(self, scale, **kwargs):
        return scale * super().forward(**kwargs).logits


def test_a_subclass_of_a_model_and_a_replaced_forward_keep_documents_apart():
    want, subclassed, replaced = models("mamba")[1](*DOCUMENTS), build("mamba"), build("mamba")
    subclassed.__class__ = Scaled
    assert_same(pickle.loads(pickle.dumps(accelerate(subclassed)))(2, **collate()), 2 * want)
    replaced.forward = functools.partial(type(replaced).forward, replaced)
    assert_same(accelerate(replaced)(**collate()).logits, want)
