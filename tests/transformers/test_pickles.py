"""Pickles of accelerated models: new ones name only a public function, and old ones still open."""

import copy
import functools
import io
import pickle

import pytest
import torch
import transformers

from tests.mamba.pickles import assert_public, round_trip
from tests.transformers.families import EACH_FAMILY, HAS_INDEXER, STATE_SPACE, build, each_of
from vortex_rs._transformers.subclasses import PACKING_PRE_HOOK
from vortex_rs.mamba import accelerate, restore_accelerated

IDS = torch.arange(1, 12)[None]
PACKED = {"seq_idx": (IDS > 4).int(), "position_ids": torch.tensor([[*range(4), *range(7)]])}


def outline(model):
    """The class of every module and kernel hook, and every forward pre-hook."""
    modules = list(model.modules())
    hooks = [hook for each in modules for hook in getattr(each, "_kernel_funcs", {}).values()]
    pre_hooks = [list(each._forward_pre_hooks.values()) for each in modules]
    return [type(each) for each in (*modules, *hooks)], pre_hooks


@pytest.mark.parametrize("family", EACH_FAMILY)
@torch.no_grad()
def test_a_model_and_its_cache_stay_as_they_were(family):
    model = accelerate(build(family))
    marks = {} if family in HAS_INDEXER else PACKED
    first = model(IDS, use_cache=True, **marks)
    cache, names = round_trip(first.cache)
    assert not names
    want = model(IDS[:, :1], cache=first.cache).logits

    file = io.BytesIO()
    torch.save(model, file)
    saved = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    for twin in (assert_public(model), saved, copy.deepcopy(model)):
        assert outline(twin) == outline(model)
        assert torch.equal(twin(IDS, use_cache=True, **marks).logits, first.logits)
        assert torch.equal(twin(IDS[:, :1], cache=copy.deepcopy(cache)).logits, want)


def test_a_model_whose_forward_was_replaced():
    model = build("mamba")
    model.forward = functools.partial(transformers.MambaForCausalLM.forward, model)
    twin = copy.deepcopy(accelerate(model))
    assert list(twin._forward_pre_hooks.values()) == [PACKING_PRE_HOOK]
    assert torch.equal(twin(IDS, **PACKED).logits, model(IDS, **PACKED).logits)


def test_a_copy_keeps_a_class_that_derives_from_ours():
    mixer = accelerate(build("mamba")).backbone.layers[0].mixer
    mixer.__class__ = type("Custom", (type(mixer),), {})
    assert type(copy.deepcopy(mixer)) is type(mixer)


def test_a_part_that_only_a_newer_release_knows():
    with pytest.raises(ValueError, match="newer release"):
        restore_accelerated("optimizer")
    with pytest.raises(ValueError, match="Linear is not a class that this release"):
        restore_accelerated("module", torch.nn.Linear)


def old_name(module, name):
    return pickle.loads(f"cvortex_rs.mamba.{module}\n{name}\n.".encode())


@pytest.mark.parametrize("family", each_of(STATE_SPACE))
def test_the_last_releases_names_give_todays_parts(family):
    stock, model = build(family), accelerate(build(family))
    for before, after in zip(stock.modules(), model.modules(), strict=True):
        name = type(before).__name__
        if "RMSNorm" in name and "Weightless" not in name:
            assert old_name("_norms", name) is type(after)
        elif "mamba2_scan_forward" in getattr(before, "_kernel_funcs", {}):
            for hook in ("mamba2_scan_forward", "causal_conv1d_forward"):
                rebuilt = old_name("_hooks", "_rebuild")(before._kernel_funcs[hook], {})
                assert type(rebuilt).__mro__[1:] == type(after._kernel_funcs[hook]).__mro__[1:]
                assert type(assert_public(rebuilt)) is type(rebuilt)
        elif hasattr(before, "conv1d"):
            assert old_name("_mixers", name) is type(after)
    assert old_name("_packing", "_pack") is PACKING_PRE_HOOK
