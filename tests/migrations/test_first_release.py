"""Everything that the first release, commit 983bbde, stored still opens, whole."""

import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import vortex_rs as vx
import vortex_rs.torch
from tests.atlas.corpus import assert_same_atlas
from vortex_rs.atlas._atlas import fingerprint

FOLDER = Path(__file__).parents[1] / "fixtures" / "released" / "983bbde"
with np.load(FOLDER / "expected.npz") as file:
    KNOWN = dict(file)
X, IDS, COVARIATES = KNOWN["x"], KNOWN["token_ids"], KNOWN["covariates"]


def unpickled(name):
    return pickle.loads((FOLDER / f"{name}.pickle").read_bytes())


@pytest.mark.parametrize(
    "load", [lambda: unpickled("atlas"), lambda: vx.Atlas.load(FOLDER / "atlas.safetensors")]
)
def test_an_atlas(load):
    atlas = load()
    assert_allclose(atlas.transform(X, IDS, covariates=COVARIATES), KNOWN["clean"], atol=1e-6)
    fresh = vx.fit_atlas(X, IDS, covariates=COVARIATES, config=vx.AtlasConfig(2))
    assert_same_atlas(atlas, fresh, 1e-7)
    assert atlas.config == fresh.config
    assert atlas.noise_floor == fresh.noise_floor
    assert atlas.absorbed_by_block == pytest.approx(fresh.absorbed_by_block)
    # `apply` wrote this into its record, and knows its finished files by it.
    assert fingerprint(atlas) == "81e7ceac1995c3649dced89b3b93f35fb7aa303d8c5412a9c98f36a4ca178167"


def test_a_fitter_finishes_and_continues():
    fitter, rows = unpickled("fitter"), {"token_ids": IDS, "covariates": COVARIATES}
    assert_allclose(fitter.finish().transform(X, **rows), KNOWN["clean"], atol=1e-5)
    fresh = vx.AtlasFitter(vx.AtlasConfig(2), np.bincount(IDS.ravel())).update(2 * X, **rows)
    merged = unpickled("fitter").merge(fresh).finish()
    want = fresh.update(X, **rows).finish()
    assert_same_atlas(fitter.update(2 * X, **rows).finish(), want, 1e-7)
    assert_same_atlas(merged, want, 1e-7)


def test_fitters_of_every_other_kind():
    stored, config = unpickled("others"), vx.AtlasConfig(2, 30.0, 3, 0.5, 2)
    counts, flat, logs = np.bincount(IDS.ravel()), X.reshape(-1, 5), COVARIATES[..., 0].ravel()
    want = vx.fit_atlas(X, IDS, config=config)
    assert_same_atlas(stored["empty"].update(X, IDS).finish(), want)
    assert_same_atlas(stored["fixed sinks"].update(X[3:], IDS[3:]).finish(), want)
    rest = vx.AtlasFitter(config, counts).update(X[3:], IDS[3:])
    rest.update(X[:3, 2:], IDS[:3, 2:], positions=np.arange(2, 40))
    assert_same_atlas(stored["only sinks"].merge(rest).finish(), want)
    assert_same_atlas(
        stored["no positions"].update(flat[120:], log_frequency=logs[120:]).finish(),
        vx.fit_atlas(flat, log_frequency=logs, config=vx.AtlasConfig(0), max_norm=None),
    )
    assert_same_atlas(stored["no frequency"].update(X[3:]).finish(), vx.fit_atlas(X, config=config))
    z = COVARIATES.reshape(-1, 2)
    assert_allclose(stored["ols"].residual(flat, z), vx.fit_ols(flat, z).residual(flat, z), 1e-6)


def test_a_pickled_layer_and_its_state():
    layer, state = torch.load(FOLDER / "layer-and-state.pt", weights_only=False)
    x = torch.from_numpy(KNOWN["layer_x"])
    with torch.no_grad():
        y, final = layer(x, None, True)
        assert_allclose(y, KNOWN["layer_y"], atol=1e-4)
        assert_allclose(state.scan, KNOWN["scan_state"])
        assert_allclose(layer(x, state), layer(x, final), atol=1e-4)


def test_an_exported_layer():
    y = torch.export.load(FOLDER / "layer.pt2").module()(torch.from_numpy(KNOWN["layer_x"]))
    assert_allclose(y.detach(), KNOWN["layer_y"], atol=1e-4)
