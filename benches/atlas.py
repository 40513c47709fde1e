"""Fitting and applying an atlas."""

from collections.abc import Iterator
from unittest import mock

import numpy as np
import torch

import vortex_rs as vx
from benches.harness import Result, extra_memory, race, sizes, times
from benches.limits import one_pass

SEQUENCES, LENGTH, DIMS = 256, 1024, 768
BLOCK = 4096


def blocked_numpy(x: np.ndarray, z: np.ndarray) -> float:
    """The normal equations in float64, a block of rows at a time, and the variance absorbed."""
    zx, squares = np.zeros((z.shape[1], x.shape[1])), 0.0
    for start in range(0, len(x), BLOCK):
        block = x[start : start + BLOCK].astype(np.float64)
        zx += z[start : start + BLOCK].T @ block
        squares += np.vdot(block, block)
    coefficients = np.linalg.lstsq(z.T @ z, zx, rcond=None)[0]
    return 1 - (squares - np.vdot(coefficients, zx)) / (squares - zx[0] @ zx[0] / len(x))


def oracle(x: torch.Tensor, z: torch.Tensor) -> object:
    # concept-erasure scripts a helper, never called here, by a function that torch has dropped.
    with mock.patch("torch.jit.script", lambda function: function, create=True):
        from concept_erasure import OracleFitter

    fitter = OracleFitter(x.shape[1], z.shape[1], dtype=torch.float32)
    for x_block, z_block in zip(x.split(BLOCK), z.split(BLOCK), strict=True):
        fitter.update(x_block, z_block)
    return fitter.eraser


def corpus(rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    x = rng.standard_normal((SEQUENCES, LENGTH, DIMS), np.float32)
    return x, rng.zipf(1.2, (SEQUENCES, LENGTH)) % 50_000


def run() -> Iterator[Result]:
    x, ids = corpus(rng := np.random.default_rng(0))
    flat, flat_ids, positions = (
        x.reshape(-1, DIMS),
        ids.ravel(),
        np.tile(np.arange(LENGTH), SEQUENCES),
    )
    shuffled = rng.permutation(positions)
    z = vx.nuisance_design(positions, np.log(np.bincount(flat_ids)[flat_ids] / ids.size))
    tensor, z32 = torch.from_numpy(flat), torch.from_numpy(z[:, 1:]).float()
    atlas, wide = vx.fit_atlas(x, ids), vx.AtlasConfig(positional_harmonics=64)
    np.testing.assert_allclose(atlas.variance_absorbed, blocked_numpy(flat, z), atol=2e-5)

    spiked = x.copy()
    spiked[rng.random(ids.shape) < 0.01] *= 15

    extra = extra_memory(lambda: vx.fit_atlas(x, ids))
    took = race(
        {
            "fit": lambda: vx.fit_atlas(x, ids),
            "every row": lambda: vx.fit_atlas(x, ids, max_norm=None),
            "outliers": lambda: vx.fit_atlas(spiked, ids),
            "wide": lambda: vx.fit_atlas(x, ids, config=wide),
            "ordered": lambda: vx.fit_atlas(flat, flat_ids, positions=positions),
            "shuffled": lambda: vx.fit_atlas(flat, flat_ids, positions=shuffled),
            "ols": lambda: vx.fit_ols(flat, z),
            "transform": lambda: atlas.transform(x, ids),
            "read": tensor.sum,
            "copy": one_pass(tensor),
            "oracle": lambda: oracle(tensor, z32),
            "numpy": lambda: blocked_numpy(flat, z),
        },
        burst=0.3,
    )
    yield times("`fit_atlas` / one read of X", took["fit"], took["read"], at_most=1.5)
    yield times("`fit_atlas` / with `max_norm=None`", took["fit"], took["every row"], at_most=1.15)
    yield times("`fit_atlas`, 1% outliers / none", took["outliers"], took["fit"])
    yield times("`OracleFitter` / `fit_atlas`", took["oracle"], took["fit"], at_least=3)
    yield times("blocked NumPy / `fit_atlas`", took["numpy"], took["fit"], at_least=6)
    yield times("`fit_atlas`, H 64 / H 8", took["wide"], took["fit"], at_most=1.2)
    yield times(
        "`fit_atlas`, shuffled / ordered rows", took["shuffled"], took["ordered"], at_most=2
    )
    yield sizes("`fit_atlas` extra memory / X", extra, x.nbytes, at_most=0.05)
    yield times("`transform` / a copy of X", took["transform"], took["copy"], at_most=1.2)
    yield times("blocked NumPy / `fit_ols`, 19 columns", took["numpy"], took["ols"], at_least=3)
