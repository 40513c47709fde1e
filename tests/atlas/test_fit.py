import dataclasses
import pickle

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import vortex_rs as vx
from tests.atlas.corpus import (
    TAME,
    assert_same_atlas,
    corpus,
    design,
    log_frequency_of,
    positions_of,
    rows,
    share,
    svd_residual,
)


def test_design_columns():
    _, ids = corpus()
    config = vx.AtlasConfig(5, 500.0, 3)
    z = vx.nuisance_design(positions_of(ids), log_frequency_of(ids), config=config)
    assert_allclose(z, design(ids, config), atol=1e-12)
    assert vx.nuisance_design([0, 1]).shape == (2, 17)
    assert_array_equal(vx.nuisance_design([0, 1], [-3.0, -3.0])[:, 17:], 0)
    given = vx.nuisance_design([0], [-3.0], frequency_moments=(-4.0, 0.5))
    assert_array_equal(given[0, 17:], [2, 4])


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float32, np.float64])
@pytest.mark.parametrize("ridge", [0.0, 7.0])
def test_atlas_is_the_formula(isa, dtype, ridge):
    x, ids = corpus(dtype=dtype)
    atlas, z = (
        vx.fit_atlas(x, ids, config=dataclasses.replace(TAME, ridge=ridge)),
        design(ids, TAME),
    )
    want = np.linalg.solve(z.T @ z + ridge * np.eye(7), z.T @ rows(x))
    assert_allclose(atlas.coefficients, want, atol=1e-11)
    residual, clean = rows(x) - z @ want, atlas.transform(x, ids)
    assert clean.dtype == (np.float64 if dtype == np.float64 else np.float32)
    assert_allclose(rows(clean), residual, rtol=np.finfo(clean.dtype).eps, atol=1e-10)
    assert atlas.variance_absorbed == pytest.approx(share(x, residual), abs=1e-12)
    assert atlas.score(x, ids) == pytest.approx(atlas.variance_absorbed, abs=1e-12)


def test_blocks_are_each_fitted_alone(rng):
    x, ids = corpus()
    covariates, z = rng.normal(size=(*ids.shape, 2)), design(ids, TAME)
    atlas = vx.fit_atlas(x, ids, covariates=covariates, config=TAME)
    blocks = {"position": z[:, 1:5], "frequency": z[:, 5:], "covariates": rows(covariates)}
    for name, block in blocks.items():
        alone = svd_residual(x, np.column_stack([z[:, 0], block]))
        assert atlas.absorbed_by_block[name] == pytest.approx(share(x, alone), abs=1e-12)
    clean = atlas.transform(x, ids, covariates=covariates)
    assert_allclose(rows(clean), svd_residual(x, np.hstack([z, rows(covariates)])), atol=1e-10)
    assert vx.fit_atlas(x, config=TAME).absorbed_by_block["frequency"] == 0.0


@pytest.mark.parametrize("context", [2, 3, 16, 64, 256, 1024, 8192])
@pytest.mark.parametrize("harmonics", [1, 4, 8, 32, 64])
@pytest.mark.slow
def test_singular_designs_stay_exact(rng, context, harmonics):
    config = vx.AtlasConfig(harmonics, sink_positions=0)
    x = rng.normal(size=(4, context, 5)) + np.sin(np.arange(context) / 40)[:, None]
    atlas = vx.fit_atlas(x, config=config)
    clean = atlas.transform(x)
    assert atlas.design_rank_deficient or atlas.n_design <= context
    # No dim gains variance, and no function of position removes more than each position's mean.
    left, most, least = (rows(a).var(0) for a in (clean, x, x - x.mean(0)))
    assert (left <= most * (1 + 1e-9)).all() and (left >= least * (1 - 1e-9)).all()
    assert atlas.variance_absorbed == pytest.approx(share(x, clean), abs=1e-6)
    assert vx.fit_atlas(clean, config=config).variance_absorbed < 1e-6
    z = vx.nuisance_design(np.tile(np.arange(context), 4), config=config)
    assert atlas.variance_absorbed >= share(x, svd_residual(x, z, 1e-4)) - 1e-6


def test_what_the_cut_costs(rng):
    x = rng.normal(size=(16, 256, 64))
    atlas, z = vx.fit_atlas(x), vx.nuisance_design(np.tile(np.arange(256), 16))
    assert (atlas.rank, np.linalg.lstsq(z, rows(x), rcond=None)[2]) == (14, 16)
    lost = share(x, svd_residual(x, z)) - atlas.variance_absorbed
    assert lost == pytest.approx(2 / len(z), rel=0.3)
    kept = z[:, atlas.coefficients.any(1)]
    assert atlas.variance_absorbed == pytest.approx(share(x, svd_residual(x, kept)), abs=1e-7)


def test_planted_share_and_noise_floor(rng):
    ids = rng.zipf(1.3, (64, 256)) % 1000
    noise, z = rng.normal(size=(ids.size, 64)), design(ids, vx.AtlasConfig())
    signal = z[:, [1, 4, 17]] @ rng.normal(size=(3, 64))
    planted = signal.var(0).sum() / (signal.var(0).sum() + 64)
    atlas = vx.fit_atlas((signal + noise).reshape(64, 256, 64), ids)
    assert atlas.variance_absorbed == pytest.approx(planted, abs=3e-3)
    atlas = vx.fit_atlas(noise.reshape(64, 256, 64), ids)
    assert atlas.noise_floor == (atlas.rank - 1) / (ids.size - 1)
    assert atlas.variance_absorbed == pytest.approx(atlas.noise_floor, rel=0.15)


@pytest.mark.parametrize(
    ("sequences", "dtype", "mean", "sd"), [(21_000, np.float32, 100, 1), (99, np.float16, 6e4, 200)]
)
@pytest.mark.slow
def test_narrow_dtypes_give_the_float64_answer(sequences, dtype, mean, sd):
    x, ids = corpus(sequences, dims=3)
    x = (mean + sd * x).astype(dtype)
    want = share(x, svd_residual(x, design(ids, TAME)))
    assert vx.fit_atlas(x, ids, config=TAME).variance_absorbed == pytest.approx(want, abs=1e-10)


@given(cuts=st.sets(st.integers(1, 11), max_size=5), order=st.randoms())
@pytest.mark.slow
def test_huge_mean_in_uneven_chunks_merged_in_any_order(cuts, order):
    x, ids = corpus()
    x, counts = x + 1e9, np.bincount(ids.ravel())
    chunks = zip(np.split(x, sorted(cuts)), np.split(ids, sorted(cuts)), strict=True)
    fitters = [vx.AtlasFitter(TAME, counts).update(*chunk) for chunk in chunks]
    while len(fitters) > 1:
        order.shuffle(fitters)
        fitters[0].merge(pickle.loads(pickle.dumps(fitters.pop())))
    atlas, want = fitters[0].finish(), vx.fit_atlas(x - 1e9, ids, config=TAME)
    assert atlas.variance_absorbed == pytest.approx(want.variance_absorbed, abs=1e-10)
    assert_allclose(atlas.coefficients[1:], want.coefficients[1:], atol=1e-9)


def test_timestamp_covariate(rng):
    i = np.arange(500.0)
    x = (0.01 * i + rng.normal(size=500) * 1e-3)[:, None]
    atlas = vx.fit_atlas(x, covariates=4.156e9 + 200 * i, config=vx.AtlasConfig(0))
    assert not atlas.design_rank_deficient
    assert atlas.coefficients[1, 0] == pytest.approx(np.polyfit(i, x[:, 0], 1)[0] / 200, rel=1e-9)


def test_padding_on_either_side_is_ignored(rng):
    x, ids = corpus()
    right = np.arange(48) < rng.integers(1, 49, (12, 1))
    fits = []
    for mask in (right, right[:, ::-1]):
        padded, padded_ids = np.full_like(x, np.nan), np.full_like(ids, -100)
        padded[mask], padded_ids[mask] = x[right], ids[right]
        fits.append(vx.fit_atlas(padded, padded_ids, mask=mask, config=TAME))
        assert np.isnan(fits[-1].transform(padded, padded_ids, mask=mask)[~mask]).all()
    flat = vx.fit_atlas(x[right], ids[right], positions=np.nonzero(right)[1], config=TAME)
    assert_same_atlas(fits[0], flat)
    assert_same_atlas(fits[1], flat)


def test_an_excluded_first_position_can_be_transformed():
    x, ids = corpus()
    exclude = np.broadcast_to(np.arange(48) == 0, ids.shape)
    atlas = vx.fit_atlas(x, exclude=exclude)
    assert atlas.n_rows == 12 * 47
    prediction = x - atlas.transform(x)
    assert_allclose(prediction[:, 0], prediction[:, 1], atol=1e-12)


def test_sinks_get_their_own_mean():
    x, ids = corpus()
    auto = dataclasses.replace(TAME, sink_positions="auto")
    assert_same_atlas(vx.fit_atlas(x, ids, config=auto), vx.fit_atlas(x, ids, config=TAME))
    x[:, 0] += 100
    for sinks, config in ((1, auto), (3, dataclasses.replace(TAME, sink_positions=3))):
        atlas = vx.fit_atlas(x, ids, config=config)
        assert (atlas.sink_positions, atlas.n_rows) == (sinks, ids.size)
        clean, rest = atlas.transform(x, ids), x[:, sinks:]
        assert_allclose(clean[:, :sinks], x[:, :sinks] - x[:, :sinks].mean(0), atol=1e-10)
        z = rows(design(ids, TAME).reshape(12, 48, -1)[:, sinks:])
        assert_allclose(rows(clean[:, sinks:]), svd_residual(rest, z), atol=1e-10)
        assert atlas.score(x, ids) == pytest.approx(share(rest, clean[:, sinks:]))
        assert atlas.sink_share == pytest.approx(share(x, rows(rest) - rows(rest).mean(0)))


def test_layouts_and_thread_counts_give_the_same_bits(tmp_path):
    x, ids = corpus(200, dims=70, dtype=np.float32)
    np.save(tmp_path / "x.npy", x)
    vx.set_num_threads(1)
    want = vx.fit_atlas(x, ids)
    clean = want.transform(x, ids)
    mapped, strided = np.load(tmp_path / "x.npy", mmap_mode="r"), x.repeat(2, 2)[..., ::2]
    for threads, view in enumerate([np.asfortranarray(x), strided, mapped, x.astype(">f4")], 2):
        vx.set_num_threads(threads)
        assert_array_equal(vx.fit_atlas(view, ids).coefficients, want.coefficients)
        assert_array_equal(want.transform(view, ids), clean)


def test_a_failed_update_changes_nothing():
    x, ids = corpus()
    fitter = vx.AtlasFitter(TAME, np.bincount(ids.ravel())).update(x, ids)
    before, bad = fitter.finish(), x.copy()
    bad[5, 3, 7] = np.inf
    with pytest.raises(ValueError, match="x has NaN or infinity in row 243"):
        fitter.update(bad, ids)
    with pytest.raises(ValueError, match="3 dims in x; earlier rows had 19"):
        fitter.update(x[..., :3], ids)
    with pytest.raises(ValueError, match="frequency columns"):
        fitter.update(x)
    with pytest.raises(ValueError, match="other has config"):
        fitter.merge(vx.AtlasFitter())
    with pytest.raises(ValueError, match="token_counts"):
        fitter.merge(vx.AtlasFitter(TAME, [1, 2]))
    assert_same_atlas(fitter.finish(), before, 0)


def test_fitter_size_does_not_follow_rows_or_positions(rng):
    fitter, sizes = vx.AtlasFitter(max_norm=None), []
    for count in (50, 50_000):
        fitter.update(rng.normal(size=(count, 4)), positions=np.arange(count) * 10**6)
        sizes.append(len(pickle.dumps(fitter)))
    assert sizes[1] < sizes[0] + 20


def test_the_counts_of_norms_do_not_follow_the_rows(rng):
    x, fitter, sizes = rng.normal(size=(20, 100, 8)), vx.AtlasFitter(), []
    for _ in range(30):
        sizes.append(len(pickle.dumps(fitter.update(x))))
    assert sizes[-1] < 1.5 * sizes[0]


X, IDS = np.ones((2, 3, 4)), np.zeros((2, 3), int)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"x": X.astype(int)}, TypeError, "x has dtype int64"),
        ({"x": X[0, 0]}, ValueError, "x has shape"),
        ({"x": X[:0]}, ValueError, "no rows"),
        ({"x": X[0]}, ValueError, "positions is missing"),
        ({"mask": IDS}, ValueError, "no rows"),
        ({"mask": IDS * 1.0}, TypeError, "mask has dtype"),
        ({"token_ids": IDS - 1}, ValueError, "token_ids is -1 in row 0"),
        ({"token_ids": IDS + 10**12}, ValueError, "token_ids .* the limit"),
        ({"token_ids": IDS.T}, ValueError, "token_ids has shape"),
        ({"token_ids": IDS, "log_frequency": IDS}, ValueError, "not both"),
        ({"token_ids": IDS, "token_counts": [0, 0]}, ValueError, "no count above 0"),
        ({"positions": IDS + 0.5}, TypeError, "positions has dtype"),
        ({"log_frequency": IDS * np.nan}, ValueError, "log_frequency is nan in row 0"),
        ({"covariates": X * np.nan}, ValueError, "covariates has NaN or infinity in row"),
        ({"covariates": np.ones((2, 3, 5000))}, ValueError, "limit is 4,096"),
        ({"config": {}}, TypeError, "config"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        vx.fit_atlas(**{"x": X} | arguments)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("positional_harmonics", -1),
        ("positional_harmonics", 10**9),
        ("positional_harmonics", 2.5),
        ("rope_base", 0),
        ("ridge", float("nan")),
        ("token_frequency_degree", True),
        ("sink_positions", "yes"),
        ("token_effects", -1),
        ("token_effects", "some"),
        ("token_effects", True),
        ("token_shrinkage", 0),
        ("token_shrinkage", float("inf")),
    ],
)
def test_bad_configs(name, value):
    with pytest.raises((TypeError, ValueError), match=name):
        vx.AtlasConfig(**{name: value})


def test_a_token_without_a_count_is_the_rarest():
    x, ids = corpus()
    # Counts from a sample: some ids have a count of 0, and some are past the end.
    counts = np.bincount(ids[:4].ravel())[:150]
    known = np.pad(counts, (0, 50))[ids]
    assert (known[ids < 150] == 0).any() and (ids >= 150).any()
    log_frequency = np.log(np.maximum(known, 1) / counts.sum())
    expected = vx.fit_atlas(x, log_frequency=log_frequency, config=TAME)
    fitter = vx.AtlasFitter(TAME, counts).update(x[:4], ids[:4]).update(x[4:], ids[4:])
    for found in (fitter.finish(), vx.fit_atlas(x, ids, token_counts=counts, config=TAME)):
        assert_same_atlas(found, expected)
        clean = expected.transform(x, log_frequency=log_frequency)
        assert_allclose(found.transform(x, ids), clean, atol=1e-9)
    with_effects = dataclasses.replace(TAME, token_effects=5)
    atlas = vx.fit_atlas(x, ids, token_counts=counts, config=with_effects)
    assert atlas.variance_absorbed == pytest.approx(share(x, atlas.transform(x, ids)))
