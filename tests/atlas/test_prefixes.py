"""Prefixes that many sequences share, as the records of a chat corpus share a system prompt."""

import dataclasses
import pickle

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

import vortex_rs as vx
from tests.atlas.corpus import assert_same_atlas, chat, corpus

# Well conditioned, so that fits in any order agree closely.
CONFIG = vx.AtlasConfig(positional_harmonics=2, rope_base=30.0)


def pairs_of(ids, is_prefix):
    return np.unique(np.c_[is_prefix.nonzero()[1], ids[is_prefix]], axis=0)


def test_a_system_prompt_is_not_position():
    x, ids, is_prefix = chat()
    atlas = vx.fit_atlas(x[:48], ids[:48])
    assert_array_equal(atlas.prefix_pairs, pairs_of(ids, is_prefix))
    found = atlas.evaluate(x[48:], ids[48:])
    assert found.n_rows == 16 * (48 - 13) and found.after["position"] < 0.005
    clean = atlas.transform(x, ids)
    assert_allclose(clean[:, :13], 0, atol=1e-12)
    assert_allclose(atlas.inverse_transform(clean, ids), x, atol=1e-12)

    without = vx.fit_atlas(x[:48], ids[:48], config=vx.AtlasConfig(sink_positions=1))
    assert not len(without.prefix_pairs)
    assert without.evaluate(x[48:], ids[48:]).after["position"] > 0.1


@pytest.mark.parametrize("effects", [0, 9])
def test_the_regression_is_that_of_the_other_rows(effects):
    x, ids, is_prefix = chat(prompts=[(12, 0.5), (20, 0.25)])
    config = dataclasses.replace(CONFIG, token_effects=effects)
    x[:, 13] += ~is_prefix[:, 13:14]
    given = {"covariates": np.random.default_rng(2).normal(size=ids.shape) * ~is_prefix}
    atlas = vx.fit_atlas(x, ids, **given, config=config)
    assert_array_equal(atlas.prefix_pairs, pairs_of(ids, is_prefix))
    expected = vx.fit_atlas(
        x,
        ids,
        **given,
        exclude=is_prefix,
        token_counts=np.bincount(ids.ravel()),
        config=dataclasses.replace(config, sink_positions=1),
    )
    assert (atlas.n_rows, atlas.sink_share) == (expected.n_rows, pytest.approx(expected.sink_share))
    assert_allclose(atlas.coefficients, expected.coefficients, atol=1e-9)
    clean, residual = atlas.transform(x, ids, **given), expected.transform(x, ids, **given)
    keep = atlas.keep_mask(x, ids, **given)
    variance = np.square(residual[keep]).sum(1).mean()
    for position in range(13, 29):
        mean = residual[keep[:, position], position].mean(0)
        noise = variance / keep[:, position].sum()
        residual[:, position] -= mean * max(0, 1 - noise / (mean @ mean))
    assert_allclose(clean[~is_prefix], residual[~is_prefix], atol=1e-9)
    assert_allclose(clean[is_prefix], 0, atol=1e-12)
    assert atlas.score(x, ids, **given) == pytest.approx(atlas.variance_absorbed)


def test_the_sharp_start_of_the_text_after_a_prefix_is_removed():
    x, ids, _ = chat(200)
    x[:, 13:16] += 2 * np.random.default_rng(2).normal(size=(3, 19))
    # Outliers there must not count in the offsets.
    x[:3, 14] *= 300
    for config in (vx.AtlasConfig(), vx.AtlasConfig(sink_positions=13)):
        atlas = vx.fit_atlas(x[:150], ids[:150], config=config)
        left = atlas.evaluate(x[150:], ids[150:]).after["position"]
        assert left < 0.005 if config.sink_positions == "auto" else left > 0.02


def test_a_large_corpus_is_sampled():
    x, ids, is_prefix = chat(1500, dims=2, prompts=[(20, 0.1)])
    assert_array_equal(vx.fit_atlas(x, ids).prefix_pairs, pairs_of(ids, is_prefix))


def test_padding_packing_and_exclusions_do_not_hide_a_prefix():
    x, ids, is_prefix = chat()
    expected, positions = pairs_of(ids, is_prefix), np.tile(np.arange(48), (64, 1))
    shifts = np.arange(64) % 5
    padded = [np.stack(list(map(np.roll, a, shifts, [0] * 64))) for a in (x, ids)]
    left = vx.fit_atlas(*padded, mask=positions >= shifts[:, None])
    packed = vx.fit_atlas(
        x.reshape(32, 96, -1), ids.reshape(32, 96), positions=positions.reshape(32, 96)
    )
    flat = vx.fit_atlas(x.reshape(64 * 48, -1), ids.ravel(), positions=positions.ravel())
    for atlas in (left, packed, flat):
        assert_array_equal(atlas.prefix_pairs, expected)
    exclude = np.isin(positions, [0, 1, 5]) | (np.arange(64) % 4 > 0)[:, None]
    atlas = vx.fit_atlas(x, np.where(exclude, -7, ids), exclude=exclude)
    assert_array_equal(atlas.prefix_pairs, expected[~np.isin(expected[:, 0], [1, 5])])


@pytest.mark.parametrize("sequences", [4, 12, 40, 300])
def test_chance_makes_no_prefix(sequences):
    rng, shape = np.random.default_rng(sequences), (sequences, 32)
    x = rng.normal(size=(*shape, 2))
    templated = rng.integers(0, 50, shape)
    templated[:, 2::2] = np.arange(15)
    skewed = [rng.zipf(power, shape) % 100 for power in (1.3, 2, 4)]
    repeated = np.tile(rng.integers(0, 999, (2, 32)), (sequences // 2, 1))
    for ids in (*skewed, rng.integers(0, 2, shape), np.zeros(shape, int), templated, repeated):
        for starts_alike in (False, True):
            ids[:, 0] = 1000 if starts_alike else ids[:, 0]
            assert not len(vx.fit_atlas(x, ids).prefix_pairs)


def test_a_fit_in_pieces_equals_a_whole_one():
    x, ids, _ = chat()
    counts, expected = np.bincount(ids.ravel()), vx.fit_atlas(x, ids, config=CONFIG)
    first = vx.AtlasFitter(CONFIG, counts).update(x[:8], ids[:8])
    first = pickle.loads(pickle.dumps(first)).update(x[8:9], ids[8:9])
    atlas = first.merge(vx.AtlasFitter(CONFIG, counts).update(x[9:], ids[9:])).finish()
    assert_same_atlas(atlas, expected)
    assert_allclose(atlas.transform(x, ids), expected.transform(x, ids), atol=1e-9)


def test_a_fitter_finds_a_prefix_one_sequence_at_a_time():
    x, ids, is_prefix = chat()
    fitter = vx.AtlasFitter(token_counts=np.bincount(ids.ravel()))
    for i in range(48):
        fitter.update(x[i : i + 1], ids[i : i + 1])
    atlas = fitter.finish()
    assert_array_equal(atlas.prefix_pairs, pairs_of(ids, is_prefix))
    assert atlas.evaluate(x[48:], ids[48:]).after["position"] < 0.005
    assert ids[47].astype(np.int32).tobytes() not in pickle.dumps(fitter)


def test_means_are_of_all_rows_of_a_pair():
    x, ids, _ = chat()
    x += np.random.default_rng(1).normal(size=x.shape)
    fitter = vx.AtlasFitter(token_counts=np.bincount(ids.ravel()))
    atlas = fitter.update(x[:10], ids[:10]).update(x[10:], ids[10:]).finish()
    assert_allclose(atlas.transform(x, ids)[:, :13], (x - x.mean(0))[:, :13], atol=1e-12)


def test_other_text_crosses_the_gap_that_a_prefix_leaves():
    x, ids, _ = chat(length=160, prompts=[(100, 0.9)])
    # The sequences without the prompt are short, so no ordinary row is at positions 4 to 100.
    mask = (ids[:, 1:2] >= 200) | (np.arange(160) < 4)
    atlas = vx.fit_atlas(x, ids, mask=mask)
    assert atlas._blocks.position.gaps == ((4, 100),)
    ids, positions = np.zeros((1, 160), int), np.arange(160)
    found = atlas.inverse_transform(np.zeros((1, 160, 19)), ids)[0]
    assert (found[4:53] == found[3]).all() and (found[53:101] == found[100]).all()
    assert np.abs(found).max() < 10
    for same in (atlas, pickle.loads(pickle.dumps(atlas))):
        assert_allclose(same.to_torch()(ids[0], positions), found, atol=1e-5)


def test_a_saved_atlas_and_its_module_predict_alike(tmp_path):
    x, ids, _ = chat(prompts=[(12, 0.5), (20, 0.25)])
    atlas = vx.fit_atlas(x, ids)
    # An id past the vocabulary's limit must not pass for a pair at the next position.
    ids[0, 1] = atlas.prefix_pairs[2, 1] + 2**24
    ids[1, 1] = 2**63 - 1
    clean = atlas.transform(x, ids)
    assert atlas.keep_mask(x, ids)[:2, 1].all()
    atlas.save(tmp_path / "atlas.safetensors")
    assert_array_equal(vx.Atlas.load(tmp_path / "atlas.safetensors").transform(x, ids), clean)
    module, arguments = atlas.to_torch(), (torch.tensor(ids), torch.arange(48))
    for same in (module, pickle.loads(pickle.dumps(module))):
        assert_allclose(same(*arguments), x - clean, atol=1e-5)
    assert_allclose(module(ids[2, 3], 3), (x - clean)[2, 3], atol=1e-5)


@pytest.mark.slow
def test_the_module_exports_and_compiles():
    x, ids, _ = chat()
    module, arguments = vx.fit_atlas(x, ids).to_torch(), (torch.tensor(ids), torch.arange(48))
    for same in (
        torch.export.export(module, arguments).module(),
        torch.compile(module, fullgraph=True),
    ):
        torch.testing.assert_close(same(*arguments), module(*arguments))


def test_no_gradient_reaches_the_covariates_of_a_prefix():
    x, ids, _ = chat()
    covariates = torch.randn(64, 48, 2, dtype=torch.float64, requires_grad=True)
    atlas = vx.fit_atlas(x, ids, covariates=covariates)
    atlas.transform(torch.tensor(x), ids, covariates=covariates).sum().backward()
    assert not covariates.grad[:, :13].any() and covariates.grad[:, 13:].all()


def test_bad_input():
    x, ids, _ = chat()
    atlas = vx.fit_atlas(x, ids)
    for method in (atlas.transform, atlas.score, atlas.keep_mask):
        with pytest.raises(ValueError, match=r"token_ids is missing.* shared prefixes"):
            method(x, log_frequency=np.zeros(ids.shape))
    with pytest.raises(ValueError, match="token_ids is missing"):
        atlas.to_torch()(None, torch.arange(48), log_frequency=torch.zeros(48))
    x[1, 2, 3] = np.nan
    for call in (vx.fit_atlas, atlas.transform):
        with pytest.raises(ValueError, match="NaN or infinity in row 50"):
            call(x, ids)


def test_an_ordinary_atlas_has_no_pairs():
    assert vx.fit_atlas(*corpus()).prefix_pairs.shape == (0, 2)
