import math
from dataclasses import replace

import numpy as np
import pytest

import vortex_rs as vx
from tests.atlas.corpus import TAME, corpus, log_frequency_of
from tests.atlas.naive import across_tokens, between_bins, frequency_bins
from vortex_rs.atlas import _across_tokens, _model
from vortex_rs.atlas._bins import first_positions, position_bins


@pytest.mark.parametrize("effects", [0, 10])
def test_the_shares_are_the_formula(isa, rng, monkeypatch, effects):
    monkeypatch.setattr(_model, "_CHUNK_VALUES", 19 * 70)
    x, ids = corpus(40)
    x += rng.normal(size=(48, 19)) + rng.normal(size=(200, 19))[ids]
    x += 3.0 * np.cos(4 * log_frequency_of(ids)).reshape(*ids.shape, 1)
    x[:, 0] += 500
    counts, config = (
        np.bincount(ids.ravel()),
        replace(TAME, sink_positions=1, token_effects=effects),
    )
    atlas = vx.fit_atlas(x[:20], ids[:20], token_counts=counts, config=config)
    logs = np.log(counts[ids] / ids.size)
    low, high = logs[:20, 1:].min(), logs[:20, 1:].max()

    x, ids, logs = x[20:], ids[20:], logs[20:]
    mask, exclude = rng.random(ids.shape) < 0.9, rng.random(ids.shape) < 0.1
    x[~mask] = np.nan
    found = atlas.evaluate(x, ids, mask=mask, exclude=exclude)
    positions, clean = mask.cumsum(1) - 1, atlas.transform(x, ids, mask=mask)
    used = mask & ~exclude & (positions > 0)
    total = np.square(x[used] - x[used].mean(0)).sum()
    bins = frequency_bins(logs[used], low, high)
    for shares, rows in (found.before, x[used]), (found.after, clean[used]):
        position, frequency = (
            between_bins(rows, positions[used]),
            across_tokens(rows, ids[used], bins),
        )
        assert shares["position"] == pytest.approx(position.sum() / total)
        assert shares["frequency"] == pytest.approx(frequency.sum() / total)
    assert min(found.after.values()) > 0.01
    assert found.absorbed == atlas.score(x, ids, mask=mask, exclude=exclude)
    assert found.n_rows == used.sum()


@pytest.mark.parametrize("sequences", [1, 4, 64])
def test_noise_holds_nothing_and_a_step_is_seen(rng, sequences):
    ids = rng.zipf(1.3, (64 + sequences, 256)) % 500
    x = rng.normal(size=(*ids.shape, 64)) + 1e9
    config = vx.AtlasConfig(1, 1.0)
    noise = vx.fit_atlas(x[:64], ids[:64], config=config).evaluate(x[64:], ids[64:])
    assert max(*noise.before.values(), *noise.after.values()) < 0.03 / sequences
    step = 2.0 * (np.arange(256) >= 40)
    x += step[:, None]
    found = vx.fit_atlas(x[:64], ids[:64], config=config).evaluate(x[64:], ids[64:])
    planted = step.var() / (step.var() + 1)
    assert found.before["position"] == pytest.approx(planted, abs=0.02)
    assert found.after["position"] == pytest.approx(planted, abs=0.02)


# With 1 value, each bin has only 16 groups of tokens.
@pytest.mark.parametrize("values", [1, _across_tokens._VALUES])
def test_identity_is_not_frequency_and_a_trend_gets_its_share(rng, monkeypatch, values):
    monkeypatch.setattr(_across_tokens, "_VALUES", values)
    odds = 1 / np.arange(1, 3001)
    ids = rng.choice(3000, (128, 128), p=odds / odds.sum())
    x = rng.normal(size=(*ids.shape, 64)) + rng.normal(size=(3000, 64))[ids]
    # Otherwise the commonest tokens would, by chance, have a trend of their own along (1, …, 1).
    x -= x.mean(-1, keepdims=True)

    def measured(x):
        atlas = vx.fit_atlas(x[:64], ids[:64], token_counts=odds, config=TAME)
        return atlas.evaluate(x[64:], ids[64:])

    # The means of the bins hold about 5% of the variance.
    bins = frequency_bins(logs := -np.log(ids + 1.0), logs.min(), 0).ravel()
    assert between_bins(x.reshape(-1, 64), bins).sum() / (x.var() * x.size) > 0.04
    assert measured(x).before["frequency"] < 0.003
    trend = 0.3 * logs
    found = measured(x + trend[..., None])
    assert found.before["frequency"] == pytest.approx(trend.var() / (trend.var() + 2), abs=0.025)
    assert found.after["frequency"] < 0.003


def test_without_ids_rows_of_one_log_frequency_are_one_token(rng):
    x, ids = corpus(40)
    logs = log_frequency_of(ids).reshape(ids.shape)
    x += rng.normal(size=(200, 19))[ids]
    for config in TAME, replace(TAME, token_frequency_degree=0):
        found = vx.fit_atlas(x, log_frequency=logs, config=config).evaluate(x, log_frequency=logs)
        rows, bins = x.reshape(-1, 19), frequency_bins(logs.ravel(), logs.min(), logs.max())
        want = across_tokens(rows, logs.ravel(), bins).sum() / (len(rows) * rows.var(0).sum())
        assert found.before["frequency"] == pytest.approx(want)


def test_tokens_that_the_fit_never_saw_are_the_rarest_and_stay_apart(rng):
    x, ids = corpus(40)
    atlas, logs = vx.fit_atlas(x, ids, config=TAME), log_frequency_of(ids)
    is_new = rng.random(ids.shape) < 0.2
    ids = np.where(is_new, rng.integers(1 << 40, (1 << 40) + 9, ids.shape), ids)
    bins = np.where(is_new.ravel(), 0, frequency_bins(logs, logs.min(), logs.max()))
    rows = x.reshape(-1, 19)
    want = across_tokens(rows, ids.ravel(), bins).sum() / (len(rows) * rows.var(0).sum())
    assert atlas.evaluate(x, ids).before["frequency"] == pytest.approx(want)


@pytest.mark.parametrize(
    ("bins", "starts"),
    [
        ([3], [0]),
        ([0, 0, 5, 5], [0, 2]),
        ([0, 0, 5, 5, 9], [0, 2]),
        ([0, 0, 5, 9], [0, 2]),
        ([0, 0, 2, 5, 9], [0, 3]),
        ([0, 5, 5, 9, 9], [0, 3]),
    ],
)
def test_a_bin_of_one_token_joins_its_rarer_neighbour(bins, starts):
    assert _across_tokens.JoinedBins.of(np.array(bins)).starts.tolist() == starts


def test_what_the_atlas_lacks_is_measured_if_the_rows_give_it():
    x, ids = corpus()
    blind = vx.fit_atlas(x, config=vx.AtlasConfig(0, sink_positions=0))
    for rows in {"token_ids": ids}, {"log_frequency": log_frequency_of(ids).reshape(ids.shape)}:
        want = vx.fit_atlas(x, ids, config=TAME).evaluate(x, **rows).before
        found = blind.evaluate(x, **rows)
        assert found.before == pytest.approx(want)
        assert found.after == pytest.approx(want)
    assert all(map(math.isnan, blind.evaluate(x[0]).after.values()))


def test_few_rows_and_bad_ones():
    x, ids = corpus()
    atlas = vx.fit_atlas(x, ids, config=replace(TAME, sink_positions=1))
    assert atlas.evaluate(x[:1, :2], ids[:1, :2]).after == {"position": 0, "frequency": 0}
    with pytest.raises(ValueError, match="no rows to score"):
        atlas.evaluate(x[:, :1], ids[:, :1], positions=[0])
    with pytest.raises(ValueError, match="token_ids or log_frequency is missing"):
        atlas.evaluate(x)
    x[5, 3] = np.nan
    with pytest.raises(ValueError, match="x has NaN or infinity in row 243"):
        atlas.evaluate(x, ids)


def test_late_positions_share_bins():
    bins = position_bins(np.arange(1 << 16))
    assert np.array_equal(np.unique(bins), np.arange(4096 + 4 * 1024))
    assert (np.diff(bins) >= 0).all()
    assert position_bins(np.array([1 << 53]))[0] < 50_000
    for exact in 32, 4096:
        bins, firsts = np.unique(position_bins(np.arange(1 << 16), exact), return_index=True)
        assert np.array_equal(first_positions(bins, exact), firsts)
