"""All that the second release, commit 015629e, stored still opens, and gives what it gave."""

import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import vortex_rs as vx
from vortex_rs import shards
from vortex_rs.mamba import MambaLMHeadModel


@pytest.fixture
def folder():
    return Path(__file__).parents[1] / "fixtures" / "released" / "015629e"


@pytest.fixture
def known(folder):
    with np.load(folder / "expected.npz") as file:
        return dict(file)


@pytest.mark.parametrize("kind", ["", "effects-"])
def test_atlases_and_fitters(folder, known, kind):
    atlas, fitter = (
        pickle.loads((folder / f"{kind}{name}.pickle").read_bytes()) for name in ("atlas", "fitter")
    )
    for each in (atlas, fitter.finish(), vx.Atlas.load(folder / f"{kind}atlas.safetensors")):
        clean = each.transform(known["x"], known["token_ids"], covariates=known["covariates"])
        assert_allclose(clean, known[f"{kind}clean"], atol=1e-5)
        assert each.outlier_threshold is None


def test_a_torch_module_of_an_atlas(folder, known):
    nuisance = torch.load(folder / "effects-nuisance.pt", weights_only=False)
    found = nuisance(known["token_ids"], np.arange(known["x"].shape[1]), known["covariates"])
    assert_allclose(known["x"] - found.numpy(), known["effects-clean"], atol=1e-4)


def test_atlases_of_corpora(folder, known):
    atlas = vx.Atlas.load(folder / "corpus-atlas.safetensors")
    assert_allclose(
        atlas.transform(known["x"], known["token_ids"]), known["corpus-clean"], atol=1e-6
    )
    found = shards.score(folder / "harvest-atlas.safetensors", folder / "harvest")
    assert found.absorbed == pytest.approx(known["harvest-score"])


@torch.no_grad()
def test_layers(folder, known):
    layer, _ = torch.load(folder / "layer-and-state.pt", weights_only=False)
    exported = [torch.export.load(folder / f"{name}.pt2").module() for name in ("layer", "mamba2")]
    for module, name in zip([layer, *exported], ["layer_y", "layer_y", "mamba2_y"], strict=True):
        assert_allclose(module(torch.from_numpy(known["layer_x"])), known[name], atol=1e-4)


@pytest.mark.parametrize(
    "name", ["accelerated-mamba", "accelerated-mamba2", "language-model", "language-model-2"]
)
@torch.no_grad()
def test_models(folder, known, name):
    models = [torch.load(folder / f"{name}.pt", weights_only=False)]
    if (folder / name).is_dir():
        models.append(MambaLMHeadModel.from_pretrained(str(folder / name)))
    for model in models:
        logits = model(torch.from_numpy(known["token_ids"][:2])).logits
        assert_allclose(logits, known[name], atol=1e-4)
