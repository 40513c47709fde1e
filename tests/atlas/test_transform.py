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


def test_tensors_give_tensors(fitted):
    x, ids, atlas = fitted
    tensor = torch.from_numpy(x).bfloat16().requires_grad_()
    clean = atlas.transform(tensor, torch.from_numpy(ids))
    assert (clean.dtype, clean.requires_grad) == (torch.float32, False)
    assert_array_equal(clean.numpy(), atlas.transform(tensor.detach().float().numpy(), ids))
    with pytest.raises(ValueError, match="x is on device meta"):
        atlas.transform(tensor.to("meta"), ids)
