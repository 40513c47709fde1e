"""A few rows of huge norm are left out by default, by every kind of fit."""

import dataclasses
import pickle
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import vortex_rs as vx
from tests.atlas.corpus import TAME, assert_same_atlas, corpus

CONFIG = dataclasses.replace(TAME, sink_positions="auto")
WITH_EFFECTS = dataclasses.replace(CONFIG, token_effects=20)


def spiked(sequences=60, scale=30, share=0.01, dtype=np.float64, **options):
    """Outliers fall anywhere, position 0 included."""
    x, ids = corpus(sequences, dtype=dtype, **options)
    outliers = np.random.default_rng(1).random(ids.shape) < share
    outliers[0, 1] = outliers[3, 0] = True
    x[outliers] *= scale
    return x, ids, outliers


def without(outliers, x, ids, config=CONFIG):
    counts = np.bincount(ids.ravel())
    return vx.fit_atlas(x, ids, exclude=outliers, token_counts=counts, config=config, max_norm=None)


def fitter(ids, config=CONFIG, **options):
    return vx.AtlasFitter(config, np.bincount(ids.ravel()), **options)


def median_norm(x):
    return np.median(np.linalg.norm(x[:, 1:].astype(np.float64), axis=-1))


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float32, np.float64])
def test_outliers_are_left_out_by_default(isa, dtype):
    x, ids, outliers = spiked(dtype=dtype)
    atlas = vx.fit_atlas(x, ids, config=CONFIG)
    assert_same_atlas(atlas, without(outliers, x, ids))
    assert atlas.outlier_threshold == pytest.approx(4 * median_norm(x), rel=1e-3)


@pytest.mark.parametrize("scale", [1e-30, 1e30])
def test_norms_whose_squares_leave_the_range_of_float32(isa, scale):
    x, ids, outliers = spiked(dtype=np.float32)
    x *= np.float32(scale)
    atlas = vx.fit_atlas(x, ids, config=CONFIG)
    assert atlas.n_rows == (~outliers).sum()
    assert atlas.outlier_threshold / median_norm(x) == pytest.approx(4, rel=1e-3)


def test_the_default_keeps_position_out_of_ordinary_rows(rng):
    """As in pythia, each sequence has one huge row, which tends to come early."""
    x = rng.normal(size=(400, 64, 32))
    x[np.arange(400), rng.geometric(0.2, 400).clip(max=63), :4] += 60
    ordinary = {"exclude": np.linalg.norm(x[300:], axis=-1) > 20}
    spoiled = vx.fit_atlas(x[:300], max_norm=None).evaluate(x[300:], **ordinary)
    assert spoiled.after["position"] > 0.1
    found = vx.fit_atlas(x[:300]).evaluate(x[300:])
    assert found.after["position"] < 0.005
    assert found.n_rows == spoiled.n_rows


@pytest.mark.parametrize(
    "make",
    [
        lambda x: x,
        lambda x: x * np.where(np.arange(48) % 10 == 5, 30, 1)[:, None],
        lambda x: x * np.where(np.arange(60 * 48).reshape(60, 48, 1) == 100, 6, 1),
        lambda x: x * (np.arange(48) == 7)[:, None],
    ],
    ids=["none", "too many", "too little variance", "mostly zeros"],
)
def test_other_data_keeps_every_row(make):
    x, ids = corpus(60)
    x = make(x)
    atlas, pieces = vx.fit_atlas(x, ids, config=CONFIG), fitter(ids)
    assert_same_atlas(atlas, vx.fit_atlas(x, ids, config=CONFIG, max_norm=None), 0)
    for start in range(0, 60, 7):
        pieces.update(x[start : start + 7], ids[start : start + 7])
    assert_same_atlas(pieces.finish(), atlas)
    assert atlas.outlier_threshold is pieces.finish().outlier_threshold is None


@pytest.mark.parametrize(("size", "is_left_out"), [(9, False), (12, True)])
def test_the_share_of_the_variance_is_about_the_mean(rng, size, is_left_out):
    """The rows lie far from 0, so that their norms alone cannot decide."""
    x = rng.normal(size=(50, 40, 8)) * 0.5
    x[..., 0] += 2
    x[:5, 9] = np.eye(8)[0] * (size + 2)
    body = x.reshape(-1, 8) - x.mean((0, 1))
    share = np.square(body[9:200:40]).sum() / np.square(body).sum()
    assert (share > 0.1) == is_left_out
    for atlas in (vx.fit_atlas(x), vx.AtlasFitter().update(x).finish()):
        assert atlas.n_rows == 2000 - 5 * is_left_out


def test_a_number_needs_no_share_of_the_rows_or_the_variance():
    x, ids, outliers = spiked(share=0.2)
    for atlas in (
        vx.fit_atlas(x, ids, config=CONFIG, max_norm=5),
        fitter(ids, max_norm=5).update(x, ids).finish(),
    ):
        assert_same_atlas(atlas, without(outliers, x, ids))
        assert atlas.outlier_threshold == pytest.approx(5 * median_norm(x), rel=1e-3)


def test_a_sink_keeps_all_of_its_rows_and_an_outlier_makes_no_sink():
    x, ids, outliers = spiked(scale=1000)
    assert vx.fit_atlas(x, ids, config=CONFIG).sink_positions == 0
    x[:, 0] += 100
    outliers[:, 0] = False
    for atlas in (vx.fit_atlas(x, ids, config=CONFIG), fitter(ids).update(x, ids).finish()):
        assert (atlas.sink_positions, atlas.n_rows) == (1, (~outliers).sum())
        np.testing.assert_allclose(atlas.transform(x, ids)[:, 0], x[:, 0] - x[:, 0].mean(0))


@pytest.mark.parametrize("config", [CONFIG, WITH_EFFECTS], ids=["plain", "effects"])
@pytest.mark.parametrize("size", [1, 7, 60])
def test_pieces_give_the_whole_fit(config, size):
    x, ids, outliers = spiked()
    # A fitter that has met no outlier for a long time must still notice the next.
    x[10:45][outliers[10:45]] /= 30
    outliers[10:45] = False
    parts = [fitter(ids, config), fitter(ids, config)]
    for start in range(0, 60, size):
        parts[start >= 10].update(x[start : start + size], ids[start : start + size])
    atlas = pickle.loads(pickle.dumps(parts[0])).merge(parts[1]).finish()
    assert_same_atlas(atlas, without(outliers, x, ids, config))
    assert atlas.outlier_threshold == vx.fit_atlas(x, ids, config=config).outlier_threshold


def test_a_large_batch_with_token_effects():
    x, ids, outliers = spiked(200, dims=1000, dtype=np.float32)
    atlas = vx.fit_atlas(x, ids, config=WITH_EFFECTS)
    assert_same_atlas(atlas, without(outliers, x, ids, WITH_EFFECTS))


def test_a_fitter_that_starts_with_the_outliers():
    x, ids, outliers = spiked()
    pieces, positions = fitter(ids), np.broadcast_to(np.arange(48), ids.shape)
    outliers[:, 0] = False
    x[:, 0] = corpus(60)[0][:, 0]
    for rows in (outliers, ~outliers):
        pieces.update(x[rows], ids[rows], positions=positions[rows])
    assert_same_atlas(pieces.finish(), without(outliers, x, ids))


def test_a_fitter_refuses_to_finish_with_outliers_that_it_took_for_ordinary(rng):
    config = vx.AtlasConfig(0, sink_positions=0)
    pieces = vx.AtlasFitter(config).update(100 * rng.normal(size=(2000, 8)))
    pieces.update(rng.normal(size=(100_000, 8)))
    with pytest.raises(ValueError, match="met them before it met ordinary rows"):
        pieces.finish()


def test_a_row_that_is_not_finite_is_refused_and_is_no_outlier():
    x, ids, _ = spiked()
    atlas, pieces = vx.fit_atlas(x, ids), fitter(ids).update(x[:2], ids[:2])
    before = pickle.dumps(pieces)
    x[2, 5, 0] = np.inf
    for call in (vx.fit_atlas, pieces.update, atlas.score, atlas.evaluate):
        with pytest.raises(ValueError, match="infinity in row 101"):
            call(x, ids)
    assert pickle.dumps(pieces) == before


def test_scores_leave_out_what_the_fit_did(tmp_path):
    x, ids, outliers = spiked()
    vx.fit_atlas(x, ids, config=CONFIG).save(tmp_path / "atlas")
    atlas = vx.Atlas.load(tmp_path / "atlas")
    assert atlas.score(x, ids) == pytest.approx(atlas.variance_absorbed)
    found, expected = atlas.evaluate(x, ids), without(outliers, x, ids)
    assert found.n_rows == (~outliers).sum()
    assert found.before == pytest.approx(expected.evaluate(x, ids, exclude=outliers).before)


def test_fitters_with_other_settings_do_not_merge():
    x, ids, _ = spiked()
    with pytest.raises(ValueError, match="other has max_norm None; expected 'auto'"):
        fitter(ids).merge(fitter(ids, max_norm=None).update(x, ids))


def test_a_stored_fitter_keeps_every_row_as_it_did():
    fixtures = Path(__file__).parents[1] / "fixtures"
    with np.load(fixtures / "atlas-v2-rows.npz") as file:
        x, ids = file["x"], file["token_ids"]
    _, stored = pickle.loads((fixtures / "atlas-and-fitter-v2.pickle").read_bytes())
    x[1, 3] *= 1000
    with pytest.raises(ValueError, match="max_norm"):
        fitter(ids, stored.config).update(x, ids).merge(stored)
    atlas = stored.update(x, ids).finish()
    assert (atlas.n_rows, atlas.outlier_threshold) == (2 * ids.size, None)


@pytest.mark.parametrize("value", ["none", 0, -1.0, np.inf, True])
def test_bad_max_norm(value):
    with pytest.raises((ValueError, TypeError), match="max_norm is"):
        vx.fit_atlas(np.ones((2, 3, 4)), max_norm=value)
