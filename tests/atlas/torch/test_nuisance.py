"""`to_torch`."""

import copy
import io
import pickle

import numpy as np
import pytest
import torch

import vortex_rs as vx
from tests.atlas.corpus import TAME, corpus

DEVICES = ["cpu", *(["cuda"] if torch.cuda.is_available() else [])]
X, IDS = corpus(8, 256)
X[:, 0] += 100
ATLAS = vx.fit_atlas(X, IDS, config=vx.AtlasConfig(token_effects=30))
TOKENS, POSITIONS = torch.from_numpy(IDS), torch.arange(256)


def assert_predicts(got, atlas, x=X, limit=1e-5, **rows):
    """To `limit` of the scale of the rows that are not sinks."""
    error = got.double().cpu().numpy() - (x - atlas.transform(x, **rows))
    assert np.abs(error).max() < limit * x[:, 1:].std()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "config",
    [
        vx.AtlasConfig(),
        vx.AtlasConfig(64, 500.0, 7, 0.0, 3, "all"),
        vx.AtlasConfig(0, token_frequency_degree=0, token_effects=4),
        vx.AtlasConfig(0, token_frequency_degree=0, sink_positions=0),
    ],
)
def test_it_matches_transform(config, device):
    atlas = vx.fit_atlas(X, IDS, config=config)
    nuisance, unknown = atlas.to_torch().to(device), np.where(IDS % 5, IDS, 10**9)
    got = nuisance(torch.from_numpy(unknown).to(device), POSITIONS.to(device))
    assert (got.dtype, got.device.type, list(nuisance.parameters())) == (torch.float32, device, [])
    assert_predicts(got, atlas, token_ids=unknown)
    got += 1
    assert_predicts(nuisance(unknown, POSITIONS.int()[None]), atlas, token_ids=unknown)
    assert torch.equal(nuisance(3, 5), nuisance([[3], [4]], [4, 5])[0, 1])


def test_huge_terms_that_cancel(rng):
    """A timestamp cancels the intercept, and a ramp the slow waves."""
    ramp = np.arange(256) / 256 + 1e-4 * rng.normal(size=IDS.shape)
    covariates = np.stack([4.156e9 + 200 * np.arange(IDS.size).reshape(IDS.shape), ramp], -1)
    x, logs = X + np.arange(8)[:, None, None], -np.sqrt(IDS)
    atlas = vx.fit_atlas(x, log_frequency=logs, covariates=covariates)
    nuisance = atlas.to_torch().bfloat16().float()
    with torch.autocast("cpu"):
        got = nuisance(None, POSITIONS[1:], covariates[:, 1:], 3 * logs[:, 1:])
    rows = {"covariates": covariates[:, 1:], "log_frequency": 3 * logs[:, 1:]}
    assert_predicts(got, atlas, x[:, 1:], positions=np.arange(1, 256), **rows)


def test_one_covariate_and_its_gradient(rng):
    column = torch.tensor(rng.normal(size=IDS.shape), requires_grad=True)
    atlas = vx.fit_atlas(X, IDS, covariates=column, config=TAME)
    got = atlas.to_torch()(TOKENS, POSITIONS, column)
    assert torch.equal(got, atlas.to_torch()(TOKENS, POSITIONS, column[..., None]))
    assert_predicts(got.detach(), atlas, token_ids=IDS, covariates=column.detach())
    got.sum().backward()
    np.testing.assert_allclose(column.grad, atlas.coefficients[-1].sum())


def test_dtypes_devices_and_copies():
    nuisance = ATLAS.to_torch()
    want = nuisance(TOKENS, POSITIONS)
    for same in (copy.deepcopy(nuisance), pickle.loads(pickle.dumps(nuisance))):
        same.load_state_dict(nuisance.state_dict())
        assert torch.equal(same(TOKENS, POSITIONS), want)
    for dtype in (torch.float64, torch.bfloat16):
        got = ATLAS.to_torch().to(dtype)(TOKENS, POSITIONS)
        torch.testing.assert_close(got, want.to(dtype), rtol=0.02, atol=0.02)
    assert nuisance.to("meta")(TOKENS.to("meta"), POSITIONS).shape == want.shape


def test_positions_beyond_the_fit():
    with pytest.raises(ValueError, match=r"positions has 256; .* 0 to 255.*clamp"):
        ATLAS.to_torch()(5, torch.arange(300))
    clamped = ATLAS.to_torch(beyond="clamp")
    assert torch.equal(clamped(5, [255, 256, 10**12]), ATLAS.to_torch()(5, [255] * 3))


@pytest.mark.parametrize("beyond", ["error", "clamp"])
@pytest.mark.slow
def test_it_compiles_and_exports(beyond):
    nuisance, file = ATLAS.to_torch(beyond), io.BytesIO()
    length = torch.export.Dim("length", max=1000)
    shapes = ({1: length}, {0: length})
    torch.export.save(
        torch.export.export(nuisance, (TOKENS, POSITIONS), dynamic_shapes=shapes), file
    )
    file.seek(0)
    for each in (torch.compile(nuisance, fullgraph=True), torch.export.load(file).module()):
        for count in (256, 7):
            ids, positions = TOKENS[:, :count], POSITIONS[:count]
            torch.testing.assert_close(each(ids, positions), nuisance(ids, positions))
        if beyond == "error":
            with pytest.raises(RuntimeError, match="positions is out of range"):
                each(TOKENS, POSITIONS + 1)
        else:
            torch.testing.assert_close(each(TOKENS, POSITIONS + 9), nuisance(TOKENS, POSITIONS + 9))


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((None, POSITIONS), ValueError, "token_ids is missing"),
        ((TOKENS, None), ValueError, "positions is missing"),
        ((TOKENS * 1.0, POSITIONS), TypeError, "token_ids has dtype"),
        ((TOKENS * 0 - 100, POSITIONS), ValueError, "token_ids has -100"),
        ((TOKENS, POSITIONS - 1), ValueError, "positions has -1"),
        ((TOKENS, POSITIONS[:9]), ValueError, r"token_ids \(8, 256\) and positions \(9,\)"),
        ((TOKENS, POSITIONS, torch.ones(8, 256, 2)), ValueError, "covariates has shape"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        ATLAS.to_torch("clamp")(*arguments)


def test_what_cannot_be_made_or_given():
    with pytest.raises(ValueError, match="beyond is 'wrap'"):
        ATLAS.to_torch("wrap")
    far = vx.fit_atlas(X, positions=np.arange(256) * 10**9, config=TAME)
    with pytest.raises(ValueError, match="past the limit"):
        far.to_torch()
    with pytest.raises(ValueError, match="log_frequency is given"):
        vx.fit_atlas(X).to_torch()(None, POSITIONS, log_frequency=-1.0)
    with pytest.raises(ValueError, match="log_frequency is missing"):
        vx.fit_atlas(X, log_frequency=-1.0 * IDS).to_torch()(TOKENS, POSITIONS)
    with pytest.raises(ValueError, match="covariates is missing"):
        vx.fit_atlas(X, covariates=IDS).to_torch()(TOKENS, POSITIONS)


def test_a_gap_in_the_fitted_positions_is_refused_or_clamped(rng):
    atlas = vx.fit_atlas(rng.normal(size=(16, 128, 8)), positions=np.r_[0:64, 900:964])
    with pytest.raises(ValueError, match="has 64; the fit had no rows at positions 64 to 899"):
        atlas.to_torch()(None, torch.arange(100))
    clamped = atlas.to_torch("clamp")(None, torch.tensor([64, 481, 482, 899]))
    assert torch.equal(clamped, atlas.to_torch()(None, torch.tensor([63, 63, 900, 900])))
