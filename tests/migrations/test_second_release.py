"""All that the second release, commit 015629e, stored still opens, and gives what it gave."""

import json
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from safetensors import safe_open

import vortex_rs as vx
from vortex_rs import shards
from vortex_rs.atlas._atlas import fingerprint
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


# As the release computed them. `apply` wrote them into its records, and knows its files by them.
FINGERPRINTS = {
    "atlas": "d2168afca2eea4e80eda292ada21f33aec158d860e2106be111f4b2fa6a1de4f",
    "corpus-atlas": "4cdd7388de24cbff6cfc99ed109f8faf5675f3274bf2f1e01c5a4651c7d05d03",
    "effects-atlas": "7c6e985258f2ad8d53060c29f602fd93deabdb4ca6fead20e3a57933a4e1c01a",
    "harvest-atlas": "fca0695637511c08c008454258cac034214d135912a18b37279213bb06182eef",
    "unused-config-atlas": "2402f4edefe91ba987ba2964e83f2662a514460be0a159026836ef827f7a49bc",
}


@pytest.mark.parametrize("name", FINGERPRINTS)
def test_an_atlas_keeps_its_fingerprint_when_it_is_saved_again(folder, tmp_path, name):
    atlas = vx.Atlas.load(folder / f"{name}.safetensors")
    atlas.save(tmp_path / "atlas")
    for each in (atlas, vx.Atlas.load(tmp_path / "atlas"), pickle.loads(pickle.dumps(atlas))):
        assert fingerprint(each) == FINGERPRINTS[name]


def test_a_setting_that_version_1_kept_apart(folder):
    pickled = pickle.loads((folder / "others.pickle").read_bytes())["atlas with unused_config"]
    for atlas in (pickled, vx.Atlas.load(folder / "unused-config-atlas.safetensors")):
        assert (atlas.config.token_effects, atlas.config.token_shrinkage) == (0, 0.3)
        assert fingerprint(atlas) == FINGERPRINTS["unused-config-atlas"]


def test_settings_results_errors_and_functions(folder):
    stored = pickle.loads((folder / "others.pickle").read_bytes())
    assert stored["config"] == vx.AtlasConfig(3, token_effects=7)
    assert stored["evaluation"] == vx.Evaluation(
        0.5, {"position": 0.25}, {"position": 0.0}, 9, "bin means"
    )
    messages = {"row error": "x has NaN in row 3; mask it", "shard error": "a.npy: no rows"}
    for name, message in messages.items():
        assert isinstance(stored[name], ValueError)
        assert str(stored[name]) == message
    functions = [vx.fit_atlas, vx.fit_ols, vx.nuisance_design, vx.selective_scan]
    assert stored["functions"] == [*functions, vx.set_num_threads]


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


def test_a_held_out_frequency_by_bin_means_is_kept_and_named(folder, tmp_path):
    atlas = vx.Atlas.load(folder / "corpus-atlas.safetensors")
    atlas.save(tmp_path / "atlas")
    with safe_open(folder / "corpus-atlas.safetensors", "numpy") as file:
        stored = json.loads(file.metadata()["atlas"])["source"]["held_out"]
    for each in (atlas, vx.Atlas.load(tmp_path / "atlas")):
        found = each.held_out
        assert found.frequency_measure == "bin means"
        assert (found.before, found.after) == (stored["before"], stored["after"])
        assert (found.before["position"], found.n_rows) == (pytest.approx(0.2721683), 78)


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
