"""Cleaning a tensor keeps its gradient."""

import numpy as np
import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck

import vortex_rs as vx


@pytest.fixture
def fitted(rng):
    """It has a sink, and padding whose row arguments are NaN."""
    x, covariates = rng.normal(size=(6, 9, 3)), rng.normal(size=(6, 9, 2))
    logs = rng.uniform(-9, -1, (6, 9))
    x[:, 0] += 100
    atlas = vx.fit_atlas(x, log_frequency=logs, covariates=covariates, config=vx.AtlasConfig(1))
    assert atlas.sink_positions == 1
    mask, logs = np.arange(5) < np.array([[5], [3]]), logs[:2, :5].clip(-8, -2)
    # One value is clamped to the fitted range.
    logs[0, 2] = -20
    given = [torch.tensor(each[:2, :5]) for each in (x, logs, covariates)]
    given[1][~mask] = given[2][~mask] = torch.nan
    return atlas, mask, [each.requires_grad_() for each in given]


@pytest.mark.parametrize("method", ["transform", "inverse_transform"])
def test_derivatives_match_finite_differences(fitted, method):
    atlas, mask, given = fitted

    def call(x, logs, covariates):
        return getattr(atlas, method)(x, log_frequency=logs, covariates=covariates, mask=mask)

    assert torch.equal(call(*given), call(*(each.detach() for each in given)))
    assert gradcheck(call, given, check_forward_ad=True)
    assert gradgradcheck(call, given)


def test_a_half_precision_layer_is_trained_through_it(rng):
    ids, h = rng.integers(0, 9, (4, 8)), torch.randn(4, 8, 5).bfloat16().requires_grad_()
    atlas = vx.fit_atlas(h, ids, config=vx.AtlasConfig(token_effects=3))
    clean = atlas.transform(h, ids)
    clean.square().sum().backward()
    assert torch.equal(h.grad, (2 * clean.detach()).bfloat16())


def test_out_is_refused_where_it_would_cut_the_gradient(fitted):
    atlas, mask, (x, logs, covariates) = fitted
    rows, out = (
        {"log_frequency": logs, "covariates": covariates, "mask": mask},
        torch.zeros(x.shape),
    )
    with pytest.raises(ValueError, match="out cannot receive the gradient"):
        atlas.transform(x, **rows, out=out)
    assert not out.any()
    with torch.no_grad():
        assert torch.equal(atlas.transform(x, **rows, out=out), atlas.transform(x, **rows).float())


def test_the_residual_of_any_design(rng):
    x, z = (torch.tensor(rng.normal(size=(7, n)), requires_grad=True) for n in (3, 2))
    assert gradcheck(vx.fit_ols(x, z).residual, (x, z), check_forward_ad=True)
