import copy
import dataclasses

import ml_dtypes
import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

import vortex_rs as vx
from tests.atlas.corpus import TAME, corpus, log_frequency_of, positions_of, rows, share


@pytest.fixture
def fitted():
    x, ids = corpus(dtype=np.float32)
    return x, ids, vx.fit_atlas(x, ids)


def test_inverse_restores_the_input(fitted):
    x, ids, atlas = fitted
    assert_allclose(atlas.inverse_transform(atlas.transform(x, ids), ids), x, atol=2e-6)


def test_coefficients_apply_to_the_public_design(fitted):
    x, ids, atlas = fitted
    moments = atlas.frequency_moments
    z = vx.nuisance_design(positions_of(ids), log_frequency_of(ids), frequency_moments=moments)
    assert_allclose(rows(atlas.transform(x, ids)), rows(x) - z @ atlas.coefficients, atol=1e-6)


def test_score_is_centred_on_the_new_rows():
    x, ids = corpus()
    atlas = vx.fit_atlas(x, ids, config=TAME)
    assert atlas.score(5 - x, ids) == pytest.approx(share(5 - x, atlas.transform(5 - x, ids)))
    assert atlas.score(5 - x, ids) < 0


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float32, np.float64])
def test_out_may_be_x(isa, fitted, dtype):
    x, ids, atlas = fitted
    x = x.astype(dtype)
    exact = atlas.transform(x.astype(np.float64), ids)
    assert atlas.transform(x, ids, out=x) is x
    half_step = float(ml_dtypes.finfo(dtype).eps) / 2
    assert_allclose(x.astype(np.float64), exact, rtol=half_step, atol=3e-8)


def test_a_failed_transform_leaves_out_alone(fitted):
    x, ids, atlas = fitted
    out = np.zeros(x.shape, np.float16)
    for value, message in (
        (1e6, "row 575 overflows"),
        (np.nan, "x has NaN or infinity in row 575"),
    ):
        x[-1, -1, -1] = value
        with pytest.raises(ValueError, match=message):
            atlas.transform(x, ids, out=out)
    assert not out.any()
    for bad, message in ((x[::-1], "overlaps"), (out[1:], "shape"), (out.astype(int), "dtype")):
        with pytest.raises((ValueError, TypeError), match=f"out .*{message}"):
            atlas.transform(x, ids, out=bad)


def test_frequency_is_clamped_and_unknown_tokens_are_the_rarest(fitted):
    x, ids, atlas = fitted
    rarest = atlas.transform(x, log_frequency=np.full(ids.shape, log_frequency_of(ids).min()))
    assert_array_equal(atlas.transform(x, log_frequency=np.full(ids.shape, -99.0)), rarest)
    assert_array_equal(atlas.transform(x, ids + 10**6), rarest)


def test_what_the_fit_did_not_see_is_refused(fitted):
    x, ids, atlas = fitted
    with pytest.raises(ValueError, match=r"positions is 48 in row 47.* 0 to 47"):
        atlas.transform(x, ids, positions=np.arange(48) + 1)
    with pytest.raises(ValueError, match="token_ids or log_frequency is missing"):
        atlas.transform(x)
    with pytest.raises(ValueError, match="x has 3 dims"):
        atlas.transform(x[..., :3], ids)


def test_an_atlas_is_immutable(fitted):
    with pytest.raises(dataclasses.FrozenInstanceError):
        fitted[2].rank = 1
    with pytest.raises(ValueError, match="read-only"):
        fitted[2].coefficients[0] = 0


def test_a_used_atlas_copies(fitted):
    x, ids, atlas = fitted
    clean = atlas.transform(x, ids)
    assert dataclasses.asdict(atlas)["rank"] == atlas.rank
    assert_array_equal(copy.deepcopy(atlas).transform(x, ids), clean)
    silent = dataclasses.replace(atlas, coefficients=0 * atlas.coefficients)
    assert_array_equal(silent.transform(x, ids), x)


def test_tensors_give_tensors(fitted):
    x, ids, atlas = fitted
    tensor = torch.from_numpy(x).bfloat16().requires_grad_()
    with torch.no_grad():
        clean = atlas.transform(tensor, torch.from_numpy(ids))
    assert (clean.dtype, clean.requires_grad) == (torch.float32, False)
    assert_array_equal(clean.numpy(), atlas.transform(tensor.detach().float().numpy(), ids))
    with pytest.raises(ValueError, match="x is on device meta"):
        atlas.transform(tensor.to("meta"), ids)


def test_one_row_of_positions_serves_a_batch(fitted):
    x, ids, atlas = fitted
    for positions in (np.arange(48)[None], torch.arange(48)[None]):
        assert_array_equal(atlas.transform(x, ids, positions=positions), atlas.transform(x, ids))
        assert_array_equal(
            vx.fit_atlas(x, ids, positions=positions).coefficients, atlas.coefficients
        )


def test_out_may_be_a_negated_view(fitted):
    x, ids, atlas = fitted
    z = torch.complex(torch.ones(x.shape), -torch.from_numpy(x))
    view = z.conj().imag
    assert view.is_neg()
    assert atlas.transform(view, ids, out=view) is view
    assert_array_equal(-z.imag, atlas.transform(x, ids))
    assert (z.real == 1).all()
    with pytest.raises(ValueError, match="share memory"):
        atlas.transform(x, ids, out=view[:1].expand(x.shape))


@pytest.mark.parametrize(("length", "dims"), [(1024, 4096), (2100, 4096), (3, 9)])
def test_tables_that_are_kept_or_made_in_bands(rng, length, dims):
    """The second case is too large to keep, and so is the third, whose positions lie far apart."""
    positions = np.arange(length) * (1 if length > 3 else 10**9)
    x = rng.standard_normal((2, length, dims), np.float32)
    x[:, 0] += 50
    ids = rng.integers(0, 9, (2, length))
    config = dataclasses.replace(TAME, sink_positions=1, token_effects="all")
    atlas = vx.fit_atlas(x, ids, positions=positions, config=config)
    z = vx.nuisance_design(
        np.tile(positions, 2),
        log_frequency_of(ids),
        config=config,
        frequency_moments=atlas.frequency_moments,
    )
    effects = atlas.token_effects[atlas.effect_token_ids.searchsorted(ids)]
    want = x - (z @ atlas.coefficients).reshape(x.shape) - effects
    want[:, 0] = x[:, 0] - x[:, 0].mean(0, np.float64)
    assert np.abs(atlas.transform(x, ids, positions=positions) - want).max() < 3e-7
    x[1, 1, 0] = x[0, 2, 0] = np.nan
    before = x.copy()
    with pytest.raises(ValueError, match="NaN or infinity in row 2"):
        atlas.transform(x, ids, positions=positions, out=x)
    assert np.array_equal(x, before, equal_nan=True)


@pytest.mark.parametrize("way", ["positions", "exclude", "pieces"])
def test_positions_in_a_wide_gap_are_refused(tmp_path, rng, way):
    """The curve there is over a hundred times the data."""
    x, seen = rng.normal(size=(16, 964, 8)), np.r_[0:64, 900:964]
    if way == "positions":
        atlas = vx.fit_atlas(x[:, seen], positions=seen)
    elif way == "exclude":
        atlas = vx.fit_atlas(x, exclude=np.tile(~np.isin(np.arange(964), seen), (16, 1)))
    else:
        atlas = vx.AtlasFitter().update(x[:, :64]).update(x[:, 900:], positions=seen[64:]).finish()
    atlas.save(tmp_path / "atlas")
    for each in (atlas, vx.Atlas.load(tmp_path / "atlas")):
        assert np.abs(each.transform(x[:, seen], positions=seen) - x[:, seen]).max() < 0.5
        with pytest.raises(ValueError, match="row 64; the fit had no rows at positions 64 to 899"):
            each.transform(x)


def test_narrow_gaps_are_bridged_and_later_rows_close_wide_ones(rng):
    wave = 5 * np.cos(np.arange(964))[:, None]
    x, fitter = rng.normal(size=(16, 964, 8)) + wave, vx.AtlasFitter()
    for start, stop in ((0, 64), (900, 964), (64, 900)):
        fitter.update(x[:, start:stop:4], positions=np.arange(start, stop, 4))
    assert np.abs(fitter.finish().transform(x[:, :960]) - (x - wave)[:, :960]).max() < 0.5


def test_a_slice_without_positions_is_refused(rng):
    x = rng.normal(size=(8, 16, 4))
    no_sink = vx.fit_atlas(x)
    x[:, 0] += 1000
    atlas, mask = vx.fit_atlas(x), np.tile(np.arange(16) > 2, (8, 1))
    for call in (
        lambda: atlas.transform(x[:, 5:6]),
        lambda: atlas.transform(x[:, 1:]),
        lambda: atlas.transform(x[:1, 1:3]),
        lambda: atlas.transform(x, mask=mask),
        lambda: atlas.score(x[:, 1:]),
        lambda: atlas.inverse_transform(x[:, 5:6]),
        lambda: no_sink.transform(x[:, 5:6]),
        lambda: vx.AtlasFitter().update(x[:, 5:6]),
    ):
        with pytest.raises(ValueError, match="positions is missing"):
            call()


def test_whole_sequences_are_not_taken_for_slices(rng):
    x, left_padded = rng.normal(size=(8, 16, 4)), np.tile(np.arange(19) > 2, (8, 1))
    for first in (x[:, 0].copy(), x[:, 0] + 1000, x[:, 0] * 100):
        x[:, 0] = first
        for sinks in ("auto", 1, 4):
            atlas = vx.fit_atlas(x, config=vx.AtlasConfig(sink_positions=sinks))
            clean = atlas.transform(x)
            assert_allclose(atlas.inverse_transform(clean), x)
            for sequence, own in zip(x, clean, strict=True):
                assert_allclose(atlas.transform(sequence[None, :2])[0], own[:2])
            padded = atlas.transform(np.pad(x, [(0, 0), (3, 0), (0, 0)]), mask=left_padded)
            assert_allclose(padded[:, 3:], clean)
            assert_allclose(atlas.transform(x[:, 5:6], positions=[5]), clean[:, 5:6])
            assert atlas.transform(x[:0]).shape == (0, 16, 4)
    unplaced = vx.fit_atlas(x, config=vx.AtlasConfig(0, sink_positions=0))
    assert_allclose(unplaced.transform(x[:, 5:6]), unplaced.transform(x)[:, 5:6])


@pytest.mark.slow
def test_a_large_batch_has_the_bits_of_its_sequences(isa, rng):
    """Only a large one goes in the order of memory. It has sinks, and a row of padding."""
    x, ids = rng.standard_normal((70, 300, 203), np.float32), rng.integers(0, 50, (70, 300))
    x[:, 0] += 100
    mask = np.ones(ids.shape, bool)
    mask[3, -1] = False
    atlas = vx.fit_atlas(x, ids)
    assert atlas.sink_positions == 1
    alone = [atlas.transform(x[i, None], ids[i, None], mask=mask[i, None]) for i in range(70)]
    assert_array_equal(atlas.transform(x, ids, mask=mask), np.concatenate(alone))
    x[69, 7, 5] = np.nan
    with pytest.raises(ValueError, match=f"row {69 * 300 + 7}"):
        atlas.transform(x, ids, out=np.empty_like(x))


def test_keep_mask_is_false_on_the_rows_that_a_fit_leaves_out():
    x, ids = corpus()
    x[:, 0] += 500
    x[2, 9] *= 200
    mask, exclude = np.arange(48) >= np.arange(12)[:, None] // 11, np.eye(12, 48, 20, dtype=bool)
    x[11, 1], x[11, 0] = x[11, 0], np.nan
    atlas = vx.fit_atlas(x, ids, mask=mask, exclude=exclude)
    expected = ~exclude
    expected[:, 0] = expected[11, 1] = expected[2, 9] = False
    found = atlas.keep_mask(x, ids, mask=mask, exclude=exclude)
    np.testing.assert_array_equal(found, expected, strict=True)
    assert found.sum() == atlas.n_rows - 12
    tensor = atlas.keep_mask(torch.tensor(x[:11], requires_grad=True), exclude=exclude[:11])
    assert torch.equal(tensor, torch.tensor(expected[:11]))
    assert atlas.keep_mask(x[2], positions=np.arange(48)).nonzero()[0][[0, 8]].tolist() == [1, 10]
    for bad, message in ((x[2], "positions is missing"), (x[:5, 5:], "sink"), (x[..., 1:], "dims")):
        with pytest.raises(ValueError, match=message):
            atlas.keep_mask(bad)
