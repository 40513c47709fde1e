import math
from dataclasses import replace

import numpy as np
import pytest

import vortex_rs as vx
from tests.atlas.corpus import TAME, corpus, log_frequency_of
from vortex_rs.atlas import _model
from vortex_rs.atlas._bins import position_bins


def held_by(values, bins):
    """One-way analysis of variance: the sum of squares between bins, less that of noise."""
    values, kinds = values - values.mean(0), np.unique(bins)
    between = sum((bins == k).sum() * np.square(values[bins == k].mean(0)).sum() for k in kinds)
    within = np.square(values).sum() - between
    return max(between - (len(kinds) - 1) * within / (len(bins) - len(kinds)), 0)


@pytest.mark.parametrize("effects", [0, 10])
def test_the_shares_are_the_formula(isa, rng, monkeypatch, effects):
    monkeypatch.setattr(_model, "_CHUNK_VALUES", 19 * 70)
    x, ids = corpus(40)
    x += rng.normal(size=(48, 19)) + rng.normal(size=(200, 19))[ids]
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
    frequency = np.digitize(logs, np.linspace(low, high, 17)[1:-1])
    for kind, bins in ("position", positions), ("frequency", frequency):
        assert found.before[kind] == pytest.approx(held_by(x[used], bins[used]) / total)
        assert found.after[kind] == pytest.approx(held_by(clean[used], bins[used]) / total)
    assert found.after["position"] > 0.01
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


def test_token_effects_remove_the_frequency_that_powers_leave(rng):
    ids = rng.zipf(1.3, (128, 64)) % 300
    x = rng.normal(size=(*ids.shape, 32)) + rng.normal(size=(300, 32))[ids]
    plain, own = (
        vx.fit_atlas(x[:96], ids[:96], config=replace(TAME, token_effects=effects)).evaluate(
            x[96:], ids[96:]
        )
        for effects in (0, "all")
    )
    assert plain.before == pytest.approx(own.before, abs=1e-14)
    assert plain.after["frequency"] > 0.05
    assert own.after["frequency"] < 0.002


def test_what_the_atlas_lacks_is_measured_if_the_rows_give_it():
    x, ids = corpus()
    want = vx.fit_atlas(x, ids, config=TAME).evaluate(x, ids).before
    blind = vx.fit_atlas(x, config=vx.AtlasConfig(0, sink_positions=0))
    for rows in {"token_ids": ids}, {"log_frequency": log_frequency_of(ids).reshape(ids.shape)}:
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
