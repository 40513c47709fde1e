"""Token effects, against `lstsq` on the explicit one-hot design."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import vortex_rs as vx
from tests.atlas.corpus import TAME, assert_same_atlas, corpus, positions_of, rows, share
from vortex_rs.atlas._blocks import tokens

ALL = replace(TAME, token_effects="all")


@pytest.fixture(autouse=True, params=["small", "large"])
def _each_way_to_sum_a_batch(request, monkeypatch):
    monkeypatch.setattr(tokens, "_SMALL", 0 if request.param == "large" else 1 << 62)


def with_identity(*arguments, **options):
    x, ids = corpus(*arguments, **options)
    vectors = np.random.default_rng(1).normal(size=(200, x.shape[-1]))
    return (x + vectors[ids]).astype(x.dtype), ids


def solved(x, z, ids, chosen, config):
    """The coefficients and effects, and the residual."""
    whole = np.hstack([z, ids.reshape(-1, 1) == chosen])
    penalties = np.r_[[config.ridge] * z.shape[1], [config.token_shrinkage] * len(chosen)]
    right = np.vstack([rows(x), np.zeros((len(penalties), x.shape[-1]))])
    found = np.linalg.lstsq(np.vstack([whole, np.diag(np.sqrt(penalties))]), right, rcond=None)[0]
    return found[: z.shape[1]], found[z.shape[1] :], rows(x) - whole @ found


def design_of(atlas, ids, counts=None, positions=None):
    counts = np.bincount(ids.ravel()) if counts is None else counts
    return vx.nuisance_design(
        positions_of(ids) if positions is None else positions,
        np.log(counts[ids.ravel()] / counts.sum()),
        config=atlas.config,
        frequency_moments=atlas.frequency_moments,
    )


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float32, np.float64])
@pytest.mark.parametrize(("effects", "ridge"), [(1, 0), (20, 3.0), ("all", 0), ("all", 3.0)])
def test_the_fit_is_the_formula(isa, dtype, effects, ridge):
    x, ids = with_identity(dtype=dtype)
    config = replace(TAME, token_effects=effects, token_shrinkage=0.3, ridge=ridge)
    atlas = vx.fit_atlas(x, ids, config=config)
    z = design_of(atlas, ids)
    coefficients, table, residual = solved(x, z, ids, atlas.effect_token_ids, config)
    assert_allclose(atlas.coefficients, coefficients, atol=1e-9)
    assert_allclose(atlas.token_effects, table, atol=1e-9)
    clean = atlas.transform(x, ids)
    assert_allclose(rows(clean), residual, rtol=np.finfo(clean.dtype).eps, atol=1e-9)
    assert_allclose(rows(atlas.inverse_transform(clean, ids)), rows(x), atol=2e-6)
    assert atlas.variance_absorbed == pytest.approx(share(x, residual), abs=1e-11)
    assert atlas.score(x, ids) == pytest.approx(atlas.variance_absorbed, abs=1e-11)
    per_dim = 1 - np.square(residual).mean(0) / rows(x).var(0)
    assert_allclose(atlas.per_dim_absorbed, per_dim, atol=1e-11)
    alone = solved(x, z[:, :1], ids, atlas.effect_token_ids, config)[2]
    assert atlas.absorbed_by_block["token"] == pytest.approx(share(x, alone), abs=1e-11)
    plain = vx.fit_atlas(x, ids, config=replace(config, token_effects=0))
    assert (atlas.rank, atlas.n_design) == (plain.rank, plain.n_design)
    assert atlas.absorbed_by_block.items() > plain.absorbed_by_block.items()


@given(
    effects=st.sampled_from([3, 60, "all"]),
    sinks=st.sampled_from([0, 2, "auto"]),
    has_sink=st.booleans(),
    harmonics=st.sampled_from([0, 2]),
    degree=st.sampled_from([0, 1, 3]),
    ridge=st.sampled_from([0.0, 2.0]),
    shrinkage=st.sampled_from([1e-3, 1.0, 1e4]),
    dims=st.integers(1, 19),
)
@pytest.mark.slow
def test_with_every_other_feature(
    effects, sinks, has_sink, harmonics, degree, ridge, shrinkage, dims
):
    rng = np.random.default_rng(dims)
    x, ids = with_identity(dims=dims)
    covariates = rng.normal(size=(*ids.shape, 2)) + ids[..., None] % 3
    mask, exclude = rng.random(ids.shape) < 0.9, rng.random(ids.shape) < 0.1
    positions, counts = mask.cumsum(1) - 1, np.bincount(ids.ravel())
    x[positions == 0] += 300 * has_sink
    x[~mask] = np.nan
    config = vx.AtlasConfig(harmonics, 30.0, degree, ridge, sinks, effects, shrinkage)
    given = {"token_ids": np.where(mask, ids, -100), "covariates": covariates, "mask": mask}
    atlas = vx.fit_atlas(
        x, **given, exclude=exclude, token_counts=counts, config=config, max_norm=None
    )
    assert atlas.sink_positions == (has_sink if sinks == "auto" else sinks)

    used = mask & ~exclude & (positions >= atlas.sink_positions)
    z = np.hstack([design_of(atlas, ids[used], counts, positions[used]), covariates[used]])
    coefficients, table, residual = solved(x[used], z, ids[used], atlas.effect_token_ids, config)
    assert_allclose(atlas.coefficients, coefficients, atol=1e-7)
    assert_allclose(atlas.token_effects, table, atol=1e-7)
    clean = atlas.transform(x, **given)
    assert_allclose(clean[used], residual, atol=1e-7)
    assert atlas.score(x, **given, exclude=exclude) == pytest.approx(share(x[used], residual))
    for position in range(atlas.sink_positions):
        at = mask & (positions == position)
        assert_allclose(clean[at], x[at] - x[at & ~exclude].mean(0), atol=1e-10)


@pytest.mark.parametrize("shrinkage", [1e-300, 1e-14, 1e-9, 1.0, 1e300])
@pytest.mark.parametrize("context", [3, 64, 256])
def test_singular_designs_and_extreme_shrinkage(context, shrinkage):
    x, ids = with_identity(8, context, 5)
    config = vx.AtlasConfig(sink_positions=0, token_effects="all", token_shrinkage=shrinkage)
    atlas = vx.fit_atlas(x, ids, config=config)
    plain, clean = (
        vx.fit_atlas(x, ids, config=replace(config, token_effects=0)),
        atlas.transform(x, ids),
    )
    assert atlas.variance_absorbed == pytest.approx(share(x, clean), abs=1e-6)
    assert 0 <= atlas.noise_floor <= 1
    kept, chosen = plain.coefficients.any(1), atlas.effect_token_ids
    if shrinkage == 1e300:
        want = rows(plain.transform(x, ids))
    else:
        want = solved(x, design_of(atlas, ids)[:, kept], ids, chosen, config)[2]
    assert_allclose(rows(clean), want, atol=1e-4)


@pytest.mark.parametrize(("effects", "shrinkage"), [(5, 1.0), ("all", 1.0), ("all", 0.01)])
def test_the_noise_floor_is_what_noise_would_give(effects, shrinkage):
    x, ids = corpus(6)
    config = replace(TAME, token_effects=effects, token_shrinkage=shrinkage)
    atlas = vx.fit_atlas(x, ids, config=config)
    operator = solved(np.eye(ids.size), design_of(atlas, ids), ids, atlas.effect_token_ids, config)[
        2
    ]
    assert atlas.noise_floor == pytest.approx(1 - np.square(operator).sum() / (ids.size - 1))


def test_which_tokens_get_an_effect(rng):
    counts, ids = [3, 0, 9, 3, 3, 7, 0], np.tile([0, 2, 3, 4], (5, 4))
    x = rng.normal(size=(5, 16, 3))
    for effects, want in (1, [2]), (3, [0, 2, 5]), (4, [0, 2, 3, 5]), (99, [0, 2, 3, 4, 5]):
        config = replace(TAME, token_effects=effects, token_frequency_degree=0)
        atlas = vx.fit_atlas(x, ids, token_counts=counts, config=config)
        assert atlas.effect_token_ids.tolist() == want
    # Token 5 has a count but no rows. The others are uncounted or unknown.
    assert_array_equal(atlas.token_effects[-1], 0)
    for token in (1, 6, 10**12):
        assert_array_equal(atlas.transform(x, ids * 0 + token), atlas.transform(x, ids * 0 + 5))
    with pytest.raises(ValueError, match="read-only"):
        atlas.token_effects[0] = 0
    plain = vx.fit_atlas(x, ids)
    assert (plain.effect_token_ids.shape, plain.token_effects.shape) == ((0,), (0, 3))
    assert "token" not in plain.absorbed_by_block


@given(cuts=st.sets(st.integers(1, 11), max_size=5), order=st.randoms(), has_sink=st.booleans())
@pytest.mark.slow
def test_a_huge_mean_in_uneven_chunks_merged_in_any_order(cuts, order, has_sink):
    x, ids = with_identity()
    x[:, 0] += 500 * has_sink
    x, counts, config = x + 1e9, np.bincount(ids.ravel()), replace(ALL, sink_positions="auto")
    chunks = zip(np.split(x, sorted(cuts)), np.split(ids, sorted(cuts)), strict=True)
    fitters = [vx.AtlasFitter(config, counts).update(*chunk) for chunk in chunks]
    fitters.append(vx.AtlasFitter(config, counts))
    while len(fitters) > 1:
        order.shuffle(fitters)
        fitters[0].merge(pickle.loads(pickle.dumps(fitters.pop())))
    atlas, want = fitters[0].finish(), vx.fit_atlas(x - 1e9, ids, config=config)
    assert atlas.variance_absorbed == pytest.approx(want.variance_absorbed, abs=1e-9)
    assert_allclose(atlas.coefficients[1:], want.coefficients[1:], atol=1e-9)
    # The intercept is rounded near 1e9, and the effects make up for it.
    assert_allclose(atlas.token_effects, want.token_effects, atol=1e-6)


def test_more_rows_than_one_slab_and_any_thread_count():
    x, ids = with_identity(5600, dims=9, dtype=np.float32)
    vx.set_num_threads(1)
    want = vx.fit_atlas(x, ids, config=ALL)
    # The normal equations of the effects: each is its token's residual sum over λ.
    sums = np.zeros((200, 9))
    np.add.at(sums, ids, want.transform(x.astype(np.float64), ids))
    assert_allclose(sums[want.effect_token_ids], want.token_effects, atol=1e-7)
    for threads, view in enumerate([x, np.asfortranarray(x)], 2):
        vx.set_num_threads(threads)
        assert_same_atlas(vx.fit_atlas(view, ids, config=ALL), want, 0)


def test_fitters_share_nothing():
    x, ids = with_identity()
    counts = np.bincount(ids.ravel())
    first = vx.AtlasFitter(ALL, counts).update(x[:5], ids[:5])
    before = first.finish()
    for other in (copy.copy(first), copy.deepcopy(first), vx.AtlasFitter(ALL, counts).merge(first)):
        assert_same_atlas(other.update(x[5:], ids[5:]).finish(), vx.fit_atlas(x, ids, config=ALL))
    assert_same_atlas(first.finish(), before, 0)
    twice = vx.AtlasFitter(ALL, counts).update(x[:5], ids[:5]).update(x[:5], ids[:5])
    assert_same_atlas(first.merge(first).finish(), twice.finish())


@pytest.mark.slow
def test_threads_may_share_a_fitter():
    x, ids = with_identity(64, dims=200)
    fitter = vx.AtlasFitter(ALL, np.bincount(ids.ravel()))

    def work(i):
        pickle.dumps(fitter.update(x[i : i + 1], ids[i : i + 1]))
        fitter.finish()

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(64)))
    assert_same_atlas(fitter.finish(), vx.fit_atlas(x, ids, config=ALL))


def test_a_failed_update_changes_nothing():
    x, ids = with_identity()
    counts = np.bincount(ids.ravel())
    fitter = vx.AtlasFitter(replace(ALL, sink_positions="auto"), counts).update(x, ids)
    before = fitter.finish()
    for position in (0, 47):
        bad = x.copy()
        bad[11, position, 3] = np.nan
        with pytest.raises(ValueError, match="x has NaN"):
            fitter.update(bad, ids)
    with pytest.raises(ValueError, match="token_ids is missing, and token_effects needs it"):
        fitter.update(x, log_frequency=-1.0 * ids)
    with pytest.raises(ValueError, match="too large"):
        fitter.update(x * 0 + 1e200, ids)
    with pytest.raises(ValueError, match="other has config"):
        fitter.merge(vx.AtlasFitter(replace(fitter.config, token_shrinkage=2), counts))
    assert_same_atlas(fitter.finish(), before, 0)


def test_a_fitter_holds_only_the_tokens_that_it_has_seen(rng):
    x, ids = rng.normal(size=(2, 48, 512)), rng.integers(0, 10, (2, 48))
    fitter = vx.AtlasFitter(ALL, np.ones(20_000)).update(x, ids)
    assert len(pickle.dumps(fitter)) < 20_000 * 512 * 8 / 100


def test_bad_input_is_refused_before_any_work():
    x, ids = corpus()
    with pytest.raises(ValueError, match="token_ids is missing"):
        vx.fit_atlas(x, config=ALL)
    with pytest.raises(ValueError, match="token_effects needs corpus counts"):
        vx.AtlasFitter(ALL).update(x, ids)
    with pytest.raises(ValueError, match="token_ids is missing"):
        vx.fit_atlas(x, ids, config=ALL).transform(x, log_frequency=-1.0 * ids)
    # The fit would refuse this NaN if it read x.
    wide = np.broadcast_to(np.float32("nan"), (12, 48, 4096))
    with pytest.raises(ValueError, match=r"token_effects .* 262,145 tokens .* limit"):
        vx.fit_atlas(wide, ids, token_counts=np.ones(262_145), config=ALL)
    vx.AtlasFitter(ALL, np.ones(262_144)).update(np.ones((1, 48, 4096), np.float32), ids[:1])
