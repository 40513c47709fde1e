"""New pickles name only public classes and plain data, and carry a version number."""

import io
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch

import vortex_rs as vx
from tests.atlas.corpus import assert_same_atlas, corpus
from vortex_rs._core import pickles

FIXTURES = Path(__file__).parents[1] / "fixtures"
PUBLIC = {("vortex_rs", name) for name in vx.__all__} | {("vortex_rs.atlas.torch", "Nuisance")}
X, IDS = corpus(4, 24, 3)
X[:, 0] += 100
X[1, 5] *= 1000
ROWS = {"token_ids": IDS, "covariates": np.sin(IDS)}
POSITIONS = np.arange(24)


def new_fitter(sink_positions="auto"):
    config = vx.AtlasConfig(2, 30.0, sink_positions=sink_positions, token_effects=5)
    return vx.AtlasFitter(config, np.bincount(IDS.ravel()))


def versioned_objects():
    fitter = new_fitter().update(X, **ROWS)
    atlas = fitter.finish()
    return {
        "config": vx.AtlasConfig(),
        "empty fitter": new_fitter(),
        "fitter": fitter,
        "fitter with fixed sinks": new_fitter(2).update(X, **ROWS),
        "atlas": atlas,
        "evaluation": atlas.evaluate(X, **ROWS),
        "ols": vx.fit_ols(X[0], np.vander(POSITIONS, 3)),
        "nuisance": atlas.to_torch(),
    }


def our_names_in(value):
    found = set()

    class Scanner(pickle.Unpickler):
        def find_class(self, module, name):
            found.add((module, name))
            return super().find_class(module, name)

    Scanner(io.BytesIO(pickle.dumps(value))).load()
    return {(module, name) for module, name in found if module.startswith("vortex_rs")}


def test_only_public_names_are_written():
    assert our_names_in([versioned_objects(), vx.fit_atlas, vx.selective_scan]) <= PUBLIC


def test_what_older_releases_pickled_is_written_again_with_public_names():
    stored = [pickle.loads(path.read_bytes()) for path in FIXTURES.glob("released/*/*.pickle")]
    nuisance = torch.load(FIXTURES / "released/015629e/effects-nuisance.pt", weights_only=False)
    assert {name for _, name in our_names_in([stored, nuisance])} >= {"AtlasFitter", "Nuisance"}
    assert our_names_in([stored, nuisance]) <= PUBLIC


def test_an_error_in_a_row_pickles_as_a_value_error():
    with pytest.raises(ValueError, match="row 3") as caught:
        vx.fit_ols(np.r_[1, 2, 3, np.nan][:, None], np.ones((4, 1)))
    caught.value.add_note("in batch 7")
    copy = pickle.loads(pickle.dumps(caught.value))
    assert (type(copy), str(copy)) == (ValueError, str(caught.value))
    assert (copy.row, copy.__notes__) == (3, ["in batch 7"])


def test_a_newer_version_is_refused(monkeypatch):
    values = versioned_objects().values()
    with monkeypatch.context() as patch:
        patch.setattr(pickles, "VERSION", 2)
        states = [value.__getstate__() for value in values]
    for value, state in zip(values, states, strict=True):
        with pytest.raises(ValueError, match=rf"{type(value).__name__} .* version 2.*Upgrade"):
            object.__new__(type(value)).__setstate__(state)


@pytest.mark.parametrize("sink_positions", ["auto", 2])
def test_a_pickled_fitter_continues_bit_for_bit(sink_positions):
    fitter = new_fitter(sink_positions).update(X, **ROWS)
    copy = pickle.loads(pickle.dumps(fitter))
    got, want = (each.update(2 * X, **ROWS).finish() for each in (copy, fitter))
    assert_same_atlas(got, want, 0)
    assert got.outlier_threshold == want.outlier_threshold is not None


def test_version_1_still_opens():
    """The fixture holds `versioned_objects()`, as the first code with version 1 pickled them."""
    stored = pickle.loads((FIXTURES / "atlas-pickles-v1.pickle").read_bytes())
    fresh = versioned_objects()
    assert stored["config"] == fresh["config"]
    assert_same_atlas(stored["atlas"], fresh["atlas"], 1e-7)
    assert stored["atlas"].outlier_threshold == pytest.approx(fresh["atlas"].outlier_threshold)
    for name in ("empty fitter", "fitter", "fitter with fixed sinks"):
        got, want = (each[name].update(2 * X, **ROWS).finish() for each in (stored, fresh))
        assert_same_atlas(got, want, 1e-7)
    got, want = stored["evaluation"], fresh["evaluation"]
    assert (got.absorbed, got.n_rows) == pytest.approx((want.absorbed, want.n_rows))
    for when in "before", "after":
        assert getattr(got, when)["position"] == pytest.approx(getattr(want, when)["position"])
    # It keeps the figure that it was given, which was by the means of bins.
    assert (got.frequency_measure, want.frequency_measure) == ("bin means", "across tokens")
    assert got.before["frequency"] == pytest.approx(0.27785877797371855)
    np.testing.assert_allclose(stored["ols"].coefficients, fresh["ols"].coefficients, 1e-7)
    got, want = (each["nuisance"](IDS, POSITIONS, ROWS["covariates"]) for each in (stored, fresh))
    torch.testing.assert_close(got, want)
