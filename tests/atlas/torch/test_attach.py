"""`attach`, on small models with random weights."""

import copy
import dataclasses
import pickle
from concurrent.futures import ThreadPoolExecutor

import peft
import pytest
import torch
import transformers
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.testing import assert_close

import vortex_rs as vx
from tests.atlas.torch import test_splice_models as unusual
from tests.atlas.torch.test_sites import seen_at
from tests.atlas.torch.test_splice import (
    IDS,
    LEFT,
    PROMPTS,
    atlas_of,
    bend,
    build,
    cache_of,
    families,
    generated,
    hooks,
)
from vortex_rs.atlas._provenance import Provenance

EXACT, NEAR = {"rtol": 0, "atol": 0}, {"rtol": 1e-3, "atol": 1e-3}
MLP, INNER = "model.layers.1.mlp", "model.layers.1.mlp.down_proj:input"


def fitted(model, layer):
    with torch.no_grad():
        h = seen_at(model, layer, IDS)
    return vx.fit_atlas(h, IDS, config=vx.AtlasConfig(4, sink_positions=1, token_effects=20))


def bending(module, args, clean):
    return bend(clean)


def shown_at(point, call):
    """The point's output and its mask, in one call of the model."""
    seen = []
    with point.register_forward_hook(lambda _, args, clean: seen.append((clean, args[1]))):
        call()
    [found] = seen
    return found


@pytest.mark.parametrize(
    ("layer", "name"),
    [
        (0, "model.layers.0.clean_input"),
        (2, "model.layers.1.clean"),
        (3, "model.norm.clean"),
        (MLP, "model.layers.1.mlp.clean"),
        (INNER, "model.layers.1.mlp.down_proj.clean_input"),
    ],
)
@torch.no_grad()
def test_the_output_is_what_transform_gives_and_0_on_other_rows(layer, name):
    model = build("llama")
    h, atlas = seen_at(model, layer, IDS), fitted(model, layer)
    threshold = float(h.norm(dim=-1).quantile(0.9)) * 1.001
    provenance = Provenance(excluded_tokens=(10, 20), outlier_threshold=threshold)
    atlas = dataclasses.replace(atlas, _provenance=provenance)
    real = torch.arange(16) < 8 + torch.arange(64)[:, None] % 9
    want = real & (torch.arange(16) > 0) & (IDS != 10) & (IDS != 20) & (h.norm(dim=-1) < threshold)
    with atlas.attach(model, layer) as point:
        assert point.name == name
        assert model.get_submodule(name) is point
        clean, keep = shown_at(point, lambda: model(IDS, attention_mask=real))
    assert torch.equal(keep, want)
    assert_close(clean, atlas.transform(h, IDS) * want[..., None], rtol=1e-4, atol=1e-4)


@torch.no_grad()
def test_the_rows_of_a_shared_prefix_are_not_shown():
    model, ids = build("llama"), IDS.clone()
    ids[:, :6] = IDS[0, :6]
    h = seen_at(model, 2, ids)
    atlas = vx.fit_atlas(h, ids)
    with atlas.attach(model, 2) as point:
        clean, keep = shown_at(point, lambda: model(ids))
    assert not keep[:, :6].any() and torch.equal(keep, atlas.keep_mask(h, ids))
    assert_close(clean, atlas.transform(h, ids) * keep[..., None], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("in_place", [False, True])
def test_a_hook_at_an_mlp_equals_one_written_by_hand(in_place):
    model = build("llama")
    atlas, mlp = fitted(model, MLP), model.get_submodule(MLP)
    nuisance = atlas.to_torch()(IDS[:4], torch.arange(16))

    def results():
        logits = model(IDS[:4]).logits
        return logits, torch.autograd.grad(logits.sin().sum(), mlp.up_proj.weight)

    def by_hand(module, args, h):
        return torch.cat([h[:, :1], ((h - nuisance) / 2 + 1 + nuisance)[:, 1:]], 1)

    def hook(module, args, clean):
        if not in_place:
            # What a hook makes of the rows that are not kept must not matter.
            return (clean / 2 + 1).masked_fill(~args[1][..., None], torch.nan)
        clean.div_(2).add_(1)

    with mlp.register_forward_hook(by_hand):
        want = results()
    with atlas.attach(model, MLP) as point, point.register_forward_hook(hook):
        assert_close(results(), want, **NEAR)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("layer", [2, MLP, INNER])
def test_no_bit_changes_with_no_hook_or_one_that_only_reads(layer, dtype):
    model = build("llama")
    atlas, seen = fitted(model, layer), []
    model.to(dtype)

    def results():
        logits = model(**PROMPTS).logits
        gradients = torch.autograd.grad(logits.sin().sum(), list(model.parameters()))
        return logits, gradients, model.state_dict(), dict(model.named_buffers())

    want, before = results(), (hooks(model), repr(model))
    with atlas.attach(model, layer) as point:
        assert_close(results(), want, **EXACT)
        point.register_forward_hook(lambda _, args, clean: seen.append(clean.dtype))
        assert_close(results(), want, **EXACT)
    assert seen == [dtype]
    assert (hooks(model), repr(model)) == before
    point.remove()


def test_the_gradient_reaches_the_output_of_the_point():
    model, seen = build("llama"), []
    atlas = fitted(model, MLP)
    with model.get_submodule(MLP).register_forward_hook(lambda _, args, h: seen.append(h)):
        [want] = torch.autograd.grad(model(IDS[:2], labels=IDS[:2]).loss, seen.pop())
    with atlas.attach(model, MLP) as point:
        point.register_forward_hook(lambda _, args, clean: seen.append(clean))
        [found] = torch.autograd.grad(model(IDS[:2], labels=IDS[:2]).loss, seen.pop())
    assert torch.equal(found[:, 1:], want[:, 1:])
    assert not found[:, 0].any()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: model(IDS[:2].reshape(1, 32)), "positions has 16"),
        (lambda model: model(inputs_embeds=torch.ones(1, 4, 16)), "call the model with input_ids"),
        (lambda model: model(IDS[:1], position_ids=torch.arange(16)[None] - 1), "has -1"),
        (lambda model: model.model.forward(IDS[:1]), "outside a call of its model"),
    ],
)
@torch.no_grad()
def test_a_call_is_refused_only_while_the_point_has_a_hook(call, message):
    model = build("llama")
    want = call(model)[0]
    point = atlas_of("llama", 1).attach(model, 1)
    assert torch.equal(call(model)[0], want)
    with point.register_forward_hook(bending):
        with pytest.raises((ValueError, RuntimeError), match=message):
            call(model)
        assert torch.equal(model.forward(IDS[:1]).logits, model(IDS[:1]).logits)


@pytest.mark.parametrize(
    ("hook", "error", "message"),
    [
        (lambda *_: (1, 2), TypeError, "a hook returned a tuple"),
        (lambda _, args, x: x[0], ValueError, r"shape \(16, 16\); expected \(2, 16, 16\)"),
    ],
)
def test_a_bad_result_of_a_hook_is_refused(hook, error, message):
    model = build("gpt2")
    atlas_of("gpt2", 1).attach(model, 1).register_forward_hook(hook)
    with pytest.raises(error, match=message):
        model(IDS[:2])


@torch.no_grad()
def test_each_way_to_hook_a_module_sees_the_point():
    model, seen = build("gpt2"), []
    point = atlas_of("gpt2", 1).attach(model, 1)
    with point.register_forward_hook(bending):
        want = model(IDS[:2]).logits
    with point.register_forward_pre_hook(lambda _, args: bend(args[0])):
        assert torch.equal(model(IDS[:2]).logits, want)
    with torch.nn.modules.module.register_module_forward_hook(lambda m, *_: seen.append(m)):
        model(IDS[:2])
    assert seen.count(point) == 1
    point.forward = lambda clean, keep: bend(clean)
    assert torch.equal(model(IDS[:2]).logits, want)


@families(["llama", "mamba"], quick=())
def test_generation_with_a_cache_equals_splice_without_one(family):
    model = build(family)
    layer = MLP if family == "llama" else "backbone.layers.1.mixer"
    atlas, plain = fitted(model, layer), generated(model)
    with atlas.splice(model, bend, layer):
        want = generated(model, use_cache=False)
    assert not torch.allclose(want[1], plain[1], **NEAR)
    atlas.attach(model, layer).register_forward_hook(bending)
    assert_close(generated(model), want, **NEAR)


@torch.no_grad()
def test_padding_in_a_cache_is_followed_before_there_is_a_hook():
    model = build("mamba")
    point = atlas_of("mamba", 1).attach(model, 1)
    cached = cache_of(model(**PROMPTS, use_cache=True))
    step, _ = shown_at(point, lambda: model(IDS[:3, 7:8], **cached))
    alone, _ = shown_at(point, lambda: model(IDS[1:2, 7 - LEFT[1].sum() : 8]))
    assert_close(step[1, 0], alone[0, -1], **NEAR)


@torch.no_grad()
def test_several_points_share_a_cache_that_has_no_length():
    model, prompt = unusual.build("rwkv"), {"input_ids": IDS[:1, :7]}
    for layer, atlas in [(each, unusual.fitted(model, each)[0]) for each in (0, 2)]:
        atlas.attach(model, layer).register_forward_hook(bending)
    assert_close(generated(model, prompt), generated(model, prompt, use_cache=False), **NEAR)


@torch.no_grad()
def test_several_points_equal_nested_splices_and_go_in_any_order():
    model = build("llama")
    first, second, before = fitted(model, MLP), atlas_of("llama", 2), hooks(model)
    with second.splice(model, bend, 2):
        one = model(IDS[:2]).logits
        with first.splice(model, bend, MLP):
            both = model(IDS[:2]).logits
    points = first.attach(model, MLP), second.attach(model, 2)
    for point in points:
        point.register_forward_hook(bending)
    assert torch.equal(model(IDS[:2]).logits, both)
    points[0].remove()
    assert torch.equal(model(IDS[:2]).logits, one)
    points[1].remove()
    assert hooks(model) == before


@torch.no_grad()
def test_a_layer_takes_one_point_at_a_time_and_a_splice_besides():
    model, atlas = build("gpt2"), atlas_of("gpt2", 2)
    with atlas.splice(model, bend, 2):
        want = model(IDS[:2]).logits
    old = atlas.attach(model, 2)
    before = hooks(model)
    with pytest.raises(ValueError, match=r"get_submodule\('transformer.h.1.clean'\).remove\(\)"):
        atlas.attach(model, "h.1")
    assert hooks(model) == before
    with atlas.splice(model, bend, 2):
        assert torch.equal(model(IDS[:2]).logits, want)
    old.remove()
    new = atlas.attach(model, 2)
    old.remove()
    assert model.transformer.h[1].clean is new

    model.transformer.h[0].clean = True
    with pytest.raises(ValueError, match=r"already has an attribute transformer\.h\.0\.clean"):
        atlas.attach(model, 1)


@torch.no_grad()
def test_a_point_does_not_become_a_step_of_a_sequential():
    model = build("gpt2")
    atlas, block = fitted(model, "h.1.mlp"), model.transformer.h[1]
    with atlas.splice(model, bend, "h.1.mlp"):
        want = model(IDS[:2]).logits
    block.mlp = torch.nn.Sequential(torch.nn.Sequential(block.mlp))
    for layer, name in [("h.1.mlp", "mlp_clean"), ("h.1.mlp.0", "mlp_0_clean")]:
        with atlas.attach(model, layer) as point, point.register_forward_hook(bending):
            assert point.name == f"transformer.h.1.{name}"
            assert torch.equal(model(IDS[:2]).logits, want)


@torch.no_grad()
def test_each_pass_of_a_looped_block_has_its_own_point():
    model = unusual.build("albert", "")
    found = {layer: unusual.fitted(model, layer) for layer in (1, 2)}
    points = {layer: atlas.attach(model, layer) for layer, (atlas, _) in found.items()}
    assert points[2].name == points[1].name + "_pass2"
    for layer, (_, want) in found.items():
        clean, _ = shown_at(points[layer], lambda: model(IDS))
        assert_close(clean[:, 1:], want[:, 1:], **NEAR)


@torch.no_grad()
def test_the_name_is_the_one_in_the_model_that_was_given():
    model, atlas = build("llama"), atlas_of("llama", 2)
    adapted = peft.get_peft_model(model, peft.LoraConfig(target_modules=["up_proj"]))
    for form, prefix in [(model.model, ""), (adapted, "base_model.model.model.")]:
        with atlas.attach(form, MLP) as point:
            assert point.name == prefix + "layers.1.mlp.clean"
            assert shown_at(point, lambda: adapted(IDS[:2]))[0].shape == (2, 16, 16)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_dictionary_inside_a_checkpointed_block_gets_the_same_gradients(reentrant):
    model, edit, found = build("llama"), torch.nn.Linear(16, 16), []
    atlas = fitted(model, MLP)
    for _ in range(2):
        with atlas.splice(model.train(), edit, MLP):
            losses = [model(ids, labels=ids).loss for ids in (IDS[:2], IDS[2:5, :9])]
        sum(losses).backward()
        found.append([edit.weight.grad, model.model.embed_tokens.weight.grad])
        edit.zero_grad()
        model.zero_grad()
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert all(gradient.any() for gradient in found[0])
    assert_close(*found)

    with atlas.attach(model, MLP) as point:
        model(IDS[:2], labels=IDS[:2]).loss.backward()
        point.register_forward_hook(lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            model(IDS[:2])
        assert all(block.gradient_checkpointing for block in model.model.layers)


def test_a_layer_inside_torchs_checkpoint_wrapper_is_refused_with_gradients():
    model = build("llama")
    atlas, blocks = fitted(model, MLP), model.model.layers
    with torch.no_grad(), atlas.splice(model, bend, MLP):
        want = model(IDS[:2]).logits
    blocks[1] = checkpoint_wrapper(blocks[1])
    with atlas.splice(model, bend, MLP):
        with pytest.raises(ValueError, match=r"Leave layers\.1 unwrapped"):
            model(IDS[:2])
        with torch.no_grad():
            assert torch.equal(model(IDS[:2]).logits, want)


@torch.no_grad()
def test_a_copy_of_the_model_has_a_point_of_its_own():
    model = build("gpt2")
    plain, before = model(IDS[:2]).logits, hooks(model)
    point = atlas_of("gpt2", 1).attach(model, 1)
    with point.register_forward_hook(bending):
        bent = model(IDS[:2]).logits
    twin = copy.deepcopy(model)
    own = twin.get_submodule(point.name)
    own.register_forward_hook(bending)
    assert_close([model(IDS[:2]).logits, twin(IDS[:2]).logits], [plain, bent], **EXACT)
    own.remove()
    point.register_forward_hook(bending)
    assert hooks(twin) == before
    assert_close([model(IDS[:2]).logits, twin(IDS[:2]).logits], [bent, plain], **EXACT)


@torch.no_grad()
def test_a_saved_model_has_no_point_and_a_pickle_is_refused(tmp_path):
    model = build("gpt2")
    want = model(IDS[:2]).logits
    with atlas_of("gpt2", 1).attach(model, 1):
        model.save_pretrained(tmp_path)
        with pytest.raises(TypeError, match="Remove the point first"):
            pickle.dumps(model)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    for each in (loaded, pickle.loads(pickle.dumps(model))):
        assert torch.equal(each(IDS[:2]).logits, want)


@torch.no_grad()
def test_an_interrupted_call_leaves_no_tokens_behind():
    def interrupt(*_):
        raise KeyboardInterrupt

    model = build("gpt2")
    point = atlas_of("gpt2", 1).attach(model, 1)
    want = shown_at(point, lambda: model(IDS[2:4]))
    with model.lm_head.register_forward_hook(interrupt), pytest.raises(KeyboardInterrupt):
        model(IDS[:2])
    assert_close(shown_at(point, lambda: model.transformer(IDS[2:4])), want, **EXACT)


@pytest.mark.slow
@pytest.mark.parametrize("how", ["whole", "blocks", "in another thread"])
@torch.no_grad()
def test_a_compiled_model_runs_the_hooks_and_compiling_stays_on(how):
    model, graphs = build("llama"), []
    atlas, plain = fitted(model, MLP), model(IDS[:2]).logits
    with atlas.splice(model, bend, MLP):
        bent = model(IDS[:2]).logits

    def backend(graph, inputs):
        graphs.append(graph)
        return graph.forward

    def logits():
        call = torch.no_grad()(lambda: compiled(IDS[:2], use_cache=False).logits)
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(call).result() if how == "in another thread" else call()

    compiled = model if how == "blocks" else torch.compile(model, backend=backend)
    for block in model.model.layers if how == "blocks" else ():
        block.compile(backend=backend)
    torch.compiler.reset()
    # An earlier `attach` in this process has changed the setting.
    with torch._dynamo.config.patch(skip_nnmodule_hook_guards=True):
        assert_close(logits(), plain)
        for size in (1, 2):
            with atlas.attach(compiled, MLP) as point:
                assert_close(logits(), plain)
                with point.register_forward_hook(bending):
                    assert_close(logits(), bent)
                graphs.clear()
                torch.compile(lambda x: x + 1, backend=backend)(torch.ones(size))
                assert graphs
            assert_close(logits(), plain)
