"""Tensors that are not on the CPU. torch's lazy device stands in for a GPU on any machine."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal

import vortex_rs as vx
from tests.atlas.corpus import assert_same_atlas, corpus, design, rows


@pytest.fixture(scope="module", params=["lazy", "cuda"])
def device(request):
    if request.param == "lazy":
        pytest.importorskip("torch._lazy.ts_backend").init()
    elif not torch.cuda.is_available():
        pytest.skip("no CUDA device")
    return torch.device(request.param, 0)


def arguments():
    x, ids = corpus(dtype=np.float32)
    rng = np.random.default_rng(1)
    return {
        "x": x,
        "token_ids": ids,
        "positions": np.arange(48) + 3,
        "covariates": rng.normal(size=(12, 48, 2)).astype(np.float32),
        "mask": rng.random((12, 48)) < 0.9,
    }


def moved(given, device):
    return {name: torch.from_numpy(value).to(device) for name, value in given.items()}


def test_a_fit_equals_that_of_arrays(device):
    given = arguments() | {"exclude": np.eye(12, 48, dtype=bool)}
    counts = np.bincount(given["token_ids"].ravel())
    expected = vx.fit_atlas(**given, token_counts=counts)
    tensors, counts = moved(given, device), torch.from_numpy(counts).to(device)
    tensors["x"].requires_grad_()
    assert_same_atlas(vx.fit_atlas(**tensors, token_counts=counts), expected)
    assert_same_atlas(vx.AtlasFitter(token_counts=counts).update(**tensors).finish(), expected)
    assert expected.score(**tensors) == expected.score(**given)


def test_echoes_equal_those_of_arrays(device):
    x, ids = corpus()
    given = {"latents": x[..., :3], "indices": x.argsort()[..., :3], "token_ids": ids}
    got, want = (vx.echoes(**each, n_latents=19) for each in (moved(given, device), given))
    for name in "position", "frequency", "top_token", "top_token_share":
        np.testing.assert_array_equal(getattr(got, name), getattr(want, name))


def test_a_result_is_on_the_device_of_x(device):
    given = arguments()
    atlas = vx.fit_atlas(**given)
    for method in (atlas.transform, atlas.inverse_transform, atlas.keep_mask):
        found = method(**moved(given, device))
        assert found.device == device
        assert_array_equal(found.cpu(), method(**given))
    # Row arguments need not be where x is.
    assert atlas.transform(**given | moved({"x": given["x"]}, device)).device == device
    assert isinstance(atlas.transform(**moved(given, device) | {"x": given["x"]}), np.ndarray)

    x, z = rows(given["x"]), design(given["token_ids"], vx.AtlasConfig(positional_harmonics=1))
    tensors = moved({"x": x, "z": z}, device)
    residual = vx.fit_ols(**tensors).residual(**tensors)
    assert residual.device == device
    assert_array_equal(residual.cpu(), vx.fit_ols(x, z).residual(x, z))


def test_out_is_filled_or_left_alone(device):
    given = arguments()
    atlas, tensors = vx.fit_atlas(**given), moved(given, device)
    expected = atlas.transform(**given)
    x = tensors["x"]
    with pytest.raises(ValueError, match="cannot extrapolate"):
        atlas.transform(**tensors | {"positions": np.arange(48) + 4}, out=x)
    with pytest.raises(ValueError, match="out has shape"):
        atlas.transform(**tensors, out=torch.zeros(2, 12, 48, 19, device=device))
    assert_array_equal(x.cpu(), given["x"])
    assert atlas.transform(**tensors, out=x) is x
    assert_array_equal(x.cpu(), expected)


def test_gradients_equal_those_on_the_cpu(device):
    atlas = vx.fit_atlas(**arguments())

    def gradients(place):
        tensors = moved(arguments(), place)
        leaves = [tensors[name].requires_grad_() for name in ("x", "covariates")]
        return torch.autograd.grad(atlas.transform(**tensors).square().sum(), leaves)

    for found, expected in zip(gradients(device), gradients("cpu"), strict=True):
        assert found.device == device
        torch.testing.assert_close(found.cpu(), expected)


def test_the_numpy_scan_points_to_the_torch_one(device):
    u, B = np.ones((1, 3, 2), np.float32), np.ones((1, 3, 4), np.float32)
    with pytest.raises(ValueError, match=r"delta is not on the CPU; use vortex_rs\.torch"):
        vx.selective_scan(u, torch.ones(1, 3, 2, device=device), -np.ones((2, 4)), B, B)
