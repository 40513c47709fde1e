import io
import pickle
import pickletools

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

import vortex_rs as vx
from tests.atlas.corpus import log_frequency_of, positions_of
from tests.atlas.naive import across_tokens, between_bins, frequency_bins
from vortex_rs.atlas._echoes import counter, latents, sums, top_tokens

# More than one block of `top_tokens` and of `counter`.
N_LATENTS = 531


def dictionary(rng, shape=(23, 41), active=7):
    """Sparse activations in which some latents follow position, frequency or a token."""
    ids = rng.zipf(1.3, shape) % 131
    which = rng.random((*shape, N_LATENTS - 4)).argsort()[..., :active] + 3
    which[:, :5, 0], which[ids > 20, 1], which[ids == 3, 2] = 0, 1, 2
    return rng.random(which.shape) + 1, which, ids


def dense(values, which):
    found = np.zeros((*values.shape[:-1], N_LATENTS))
    np.put_along_axis(found, which, values, -1)
    return found


def assert_same(got, want):
    for name in "position", "frequency", "top_token_share":
        assert_allclose(getattr(got, name), getattr(want, name), atol=1e-12)
    assert_array_equal(got.top_token, want.top_token)
    assert got.n_rows == want.n_rows


def test_the_shares_are_the_formulas(rng):
    values, which, ids = dictionary(rng)
    values[..., 4] *= -1
    found = vx.echoes(values, ids, indices=which, n_latents=N_LATENTS)
    rows, logs = dense(values, which).reshape(-1, N_LATENTS)[:, :-1], log_frequency_of(ids)
    total, bins = len(rows) * rows.var(0), frequency_bins(logs, logs.min(), logs.max())
    position, frequency = (
        between_bins(rows, positions_of(ids)),
        across_tokens(rows, ids.ravel(), bins),
    )
    assert_allclose(found.position[:-1], (position / total).clip(0, 1), atol=1e-12)
    assert_allclose(found.frequency[:-1], (frequency / total).clip(0, 1), atol=1e-12)
    by_token = np.eye(131)[ids.ravel()].T @ rows**2
    assert_array_equal(found.top_token[:-1], by_token.argmax(0))
    assert_allclose(found.top_token_share[:-1], by_token.max(0) / by_token.sum(0))
    last = [each[-1] for each in (found.position, found.frequency, found.top_token_share)]
    assert (last, found.top_token[-1]) == ([0, 0, 0], -1)


def test_planted_latents_get_their_shares_and_no_other(rng):
    odds = 1 / np.arange(1, 2001)
    ids = rng.choice(2000, (200, 128), p=odds / odds.sum())
    step, rare = np.broadcast_to(np.arange(128) < 30, ids.shape), ids > 100
    noise = rng.normal(size=(2, *ids.shape))
    columns = [step + noise[0], rare + noise[1], ids == 0, ids == 5, np.full(ids.shape, 3.7)]
    found = vx.echoes(np.stack(columns, -1), ids)
    position, frequency = (each.var() / (each.var() + 1) for each in (step, rare))
    assert_allclose(found.position, [position, 0, 0, 0, 0], atol=0.01)
    assert_allclose(found.frequency, [0, frequency, 0, 0, 0], atol=0.025)
    assert found.top_token[2:4].tolist() == [0, 5]
    assert_allclose(found.top_token_share[2:4], 1)
    assert found.position[-1] == found.frequency[-1] == 0


@pytest.mark.parametrize("lengths", [[40], [40] * 9, [40, 37, 9, 9, 9, 9, 9, 9, 5]])
def test_a_latent_that_fires_once_is_no_echo_wherever_it_fires(rng, lengths):
    mask = np.arange(40) < np.array(lengths)[:, None]
    ids, which = rng.zipf(1.3, mask.shape) % 50, np.arange(mask.size).reshape(*mask.shape, 1)
    found = vx.echoes(np.ones(which.shape), ids, indices=which, n_latents=mask.size, mask=mask)
    assert found.position.max() < 1e-12
    assert found.frequency.max() < 0.03


def test_every_form_of_the_input_gives_one_result(rng, monkeypatch):
    values, which, ids = dictionary(rng)
    values = torch.from_numpy(values).bfloat16().double().numpy()
    mask, exclude = rng.random(ids.shape) < 0.9, rng.random(ids.shape) < 0.1
    used, full = mask & ~exclude, dense(values, which)
    want = vx.echoes(full[used], ids[used], positions=(mask.cumsum(1) - 1)[used])
    values[~used], full[~used], which[~used], ids[~used] = np.nan, np.nan, -1, -100

    monkeypatch.setattr(latents, "_CHUNK_VALUES", 2000)
    monkeypatch.setattr(top_tokens, "_WAITING", 1500)
    rows = {"token_ids": ids, "mask": mask, "exclude": exclude}
    assert_same(vx.echoes(np.asfortranarray(full), **rows), want)
    sparse = rows | {"latents": values, "indices": which}
    assert_same(vx.echoes(**sparse, n_latents=N_LATENTS), want)
    tensors = {name: torch.from_numpy(each) for name, each in sparse.items()}
    tensors["latents"] = tensors["latents"].bfloat16().requires_grad_()
    assert_same(vx.echoes(**tensors, n_latents=N_LATENTS), want)
    twice = {"latents": np.tile(values / 2, 2), "indices": np.tile(which, 2).astype(np.int16)}
    assert_same(vx.echoes(**rows, **twice, n_latents=N_LATENTS), want)


@pytest.mark.parametrize("source", ["token_ids", "log_frequency"])
def test_a_counter_gives_the_same_in_any_order_and_after_a_pickle(rng, source):
    values, which, ids = dictionary(rng)
    rows = {"latents": values, "indices": which, "positions": positions_of(ids).reshape(ids.shape)}
    rows[source] = ids if source == "token_ids" else log_frequency_of(ids).reshape(ids.shape)
    found = vx.EchoCounter(np.bincount(ids.ravel()) if source == "token_ids" else None)
    for part in np.s_[:0], np.s_[:, 30:], np.s_[:9, :30], np.s_[9:, :30]:
        found = pickle.loads(pickle.dumps(found, protocol=5))
        found.update(**{name: each[part] for name, each in rows.items()}, n_latents=N_LATENTS)
        if part != np.s_[:0]:
            result = found.finish()
    assert_same(pickle.loads(pickle.dumps(result)), vx.echoes(**rows, n_latents=N_LATENTS))
    assert result.frequency[1] > 0.3
    words = {word for _, word, _ in pickletools.genops(pickle.dumps([found, result]))}
    assert {word for word in words if str(word).startswith("vortex_rs")} == {"vortex_rs"}


def test_what_the_rows_do_not_give_is_nan(rng):
    values, which, ids = dictionary(rng)
    full = dense(values, which)
    found = vx.echoes(full)
    assert_array_equal(found.position, vx.echoes(full, ids).position)
    assert np.isnan([found.frequency, found.top_token_share]).all()
    assert (found.top_token == -1).all()


def test_a_large_dictionary_shares_bins_between_late_positions(rng, monkeypatch):
    monkeypatch.setattr(counter, "_CELLS", 1)
    positions = np.arange(1024)
    x = rng.normal(size=(16, 1024, 2)) / 100 + np.stack([positions == 7, positions >= 512], -1)
    found = vx.EchoCounter().update(x)
    assert len(found._by_position.bins) == 32 + 5 * 8
    assert (found.finish().position > 0.89).all()


def test_top_tokens_stay_within_their_bound_when_pairs_are_dropped(rng, monkeypatch):
    for name, value in {"_PAIRS": 1, "_FEWEST": 20, "_WAITING": 1}.items():
        monkeypatch.setattr(top_tokens, name, value)
    ids, x = rng.integers(2, 3000, (60, 100)), rng.random((60, 100, 4))
    ids[:, :10], ids[40:, 10:20] = 0, 1
    x[..., 0] *= np.where(ids == 0, 3, 1)
    # Token 1 comes late, and in any one batch has less than the sums that are kept by then.
    x[..., 1] *= np.where(ids == 1, 3, np.where(ids == 0, 0, 1))
    x[..., 2] = (ids > 1) * 1.1
    found = vx.EchoCounter(np.bincount(ids.ravel()))
    for batch, their in zip(x, ids, strict=True):
        found.update(batch[None], their[None])
        assert len(found._top_tokens.blocks[0][0]) <= 4 * 20
    got, by_token = found.finish(), np.zeros((3000, 4))
    np.add.at(by_token, ids.ravel(), x.reshape(-1, 4) ** 2)
    excess = got.top_token_share - by_token.max(0) / by_token.sum(0)
    assert got.top_token[[0, 1, 3]].tolist() == [0, 1, 0] and got.top_token[2] > 1
    assert abs(excess[0]) < 1e-12
    assert ((excess > -1e-12) & (excess < 1 / 20)).all()


def test_bad_input_is_refused_and_changes_nothing(rng):
    values, which, ids = dictionary(rng)
    good = {"latents": values, "token_ids": ids, "indices": which, "n_latents": N_LATENTS}
    found = vx.EchoCounter(np.bincount(ids.ravel())).update(**good)

    def with_last(array, value):
        changed = array.copy()
        changed.flat[-1] = value
        return changed

    flat = {"latents": values[0], "indices": which[0], "token_ids": ids[0]}
    step = {"latents": values[:, :1], "indices": which[:, :1], "token_ids": ids[:, :1]}
    for change, cause in [
        ({"latents": with_last(values, np.nan)}, "latents has nan in row 942"),
        ({"latents": with_last(values, -1e200)}, r"latents has -1e\+200 in row 942"),
        ({"latents": which}, "latents has dtype int64"),
        ({"latents": values[0, 0]}, r"latents has shape \(7,\)"),
        ({"indices": with_last(which, N_LATENTS)}, "indices has 531 in row 942; expected 0 to 530"),
        ({"indices": with_last(which, -1)}, "indices has -1 in row 942"),
        ({"indices": values}, "indices has dtype float64"),
        ({"indices": which[..., 1:]}, "indices has shape"),
        ({"indices": None}, "pass their indices too"),
        ({"n_latents": None}, "n_latents is missing"),
        ({"n_latents": 0}, "n_latents is 0"),
        ({"n_latents": 600}, "has 600 latents; earlier ones had 531"),
        ({"token_ids": ids[1:]}, "token_ids has shape"),
        ({"token_ids": with_last(ids, 1 << 24)}, "token_ids is 16777216 in row 942"),
        ({"token_ids": None}, "has no token_ids or log_frequency; earlier ones had token_ids"),
        (flat, "positions is missing: pass it"),
        (step, "latents has length 1 and positions is missing"),
    ]:
        with pytest.raises((ValueError, TypeError), match=cause):
            found.update(**good | change)
    assert_same(found.finish(), vx.echoes(**good))
    with pytest.raises(ValueError, match="pass token_counts to EchoCounter"):
        vx.EchoCounter().update(**good)
    with pytest.raises(ValueError, match="latents has no rows to measure"):
        vx.echoes(**good, mask=ids < 0)
    with pytest.raises(ValueError, match="EchoCounter has no rows to measure"):
        vx.EchoCounter().finish()


def test_an_interrupted_counter_gives_no_result(rng, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    found = vx.EchoCounter().update(x := rng.random((3, 5, 2)))
    monkeypatch.setattr(sums.LatentSums, "add", interrupt)
    with pytest.raises(KeyboardInterrupt):
        found.update(x)
    with pytest.raises(RuntimeError, match="has part of a batch"):
        found.finish()


@pytest.mark.slow
def test_the_plot_shows_the_worst_latents(rng):
    values, which, ids = dictionary(rng)
    full = dense(values, which)
    found = vx.echoes(full, ids)
    figure = found.plot(2)
    _, position, _, _, frequency, _ = figure.axes
    assert position.get_title() == f"latent 0: {found.position[0]:.1%}"
    assert_allclose(position.lines[0].get_data(), [np.arange(41), full[..., 0].mean(0)])
    assert frequency.get_title() == f"latent 1: {found.frequency[1]:.1%}"
    logs, means = frequency.lines[0].get_data()
    assert logs[0] < logs[-1] < 0 and means[0] > 1 and means[-1] == 0
    figure.savefig(io.BytesIO())
    assert len(vx.echoes(full[..., :1]).plot().axes) == 2
    with pytest.raises(ValueError, match="worst is 9; the limit is 8"):
        found.plot(9)
