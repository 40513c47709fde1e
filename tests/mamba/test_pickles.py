"""New pickles name only public classes and functions, and the last release's names still open."""

import importlib
import pickle
import pkgutil
from functools import partial

import pytest
import torch

from tests.mamba.pickles import PUBLIC, assert_public, round_trip
from vortex_rs._migrations.names import MOVED
from vortex_rs.mamba import InferenceParams, Mamba, MambaConfig, MambaLMHeadModel, RMSNorm, compat

IDS = torch.tensor([[3, 1, 4, 1, 5]])


def test_each_public_name():
    for module, name in PUBLIC:
        member = getattr(importlib.import_module(module), name)
        assert round_trip(member) == (member, {(module, name)})


@pytest.mark.parametrize("ssm_cfg", [{}, {"layer": "Mamba2", "headdim": 4}])
def test_a_language_model_with_its_states_and_results(ssm_cfg):
    model = MambaLMHeadModel(MambaConfig(8, 8, n_layer=2, vocab_size=20, ssm_cfg=ssm_cfg))
    params = InferenceParams(9, 1)
    output = model(IDS, inference_params=params)
    params.seqlen_offset = IDS.shape[1]
    generated = model.generate(IDS, 8, return_dict_in_generate=True, output_scores=True)

    assert torch.equal(assert_public(output).logits, output.logits)
    assert torch.equal(assert_public(generated)["sequences"], generated.sequences)
    twin, twin_params = assert_public((model, params))
    got, want = twin(IDS, inference_params=twin_params), model(IDS, inference_params=params)
    assert torch.equal(got.logits, want.logits)


def test_the_layers_that_a_language_model_lacks():
    x = torch.randn(1, 3, 8)
    for layer in (compat.BlockWithoutMlp(8, Mamba, partial(RMSNorm)), compat.LayerNormGated(8)):
        assert torch.equal(assert_public(layer)(x)[0], layer(x)[0])


def test_each_old_name_gives_what_its_row_says():
    rows = [
        (module, name, target)
        for module, names in MOVED.items()
        for name, target in names.items()
        if target.startswith("vortex_rs.mamba")
    ]
    assert rows
    for module, name, target in rows:
        found = pickle.loads(f"c{module}\n{name}\n.".encode())
        assert found is pkgutil.resolve_name(target) and found.__name__ == name
