"""`score`, `fit --holdout`, and token effects on a corpus."""

import dataclasses
import math
import pickle

import numpy as np
import pytest
import safetensors.numpy

import vortex_rs as vx
from tests.atlas.corpus import TAME, assert_same_atlas, chat, corpus, log_frequency_of, positions_of
from tests.shards.files import command, load, refusal, save, save_corpus
from tests.shards.marks import slow
from vortex_rs import shards
from vortex_rs.atlas._atlas import fingerprint
from vortex_rs.shards import _shard

X, IDS = corpus(40)
X = X + np.random.default_rng(1).normal(size=(200, 19))[IDS]
HELD = np.arange(40) % 10 == 4
FLAGS = ["--positional-harmonics=2", "--rope-base=30", "--sink-positions=0"]


def assert_same_evaluation(got, want):
    got = got if isinstance(got, dict) else dataclasses.asdict(got)
    for name, value in dataclasses.asdict(want).items():
        assert got[name] == pytest.approx(value, abs=1e-9)


@pytest.mark.parametrize("piece_rows", [slow(20), slow(100), 10_000])
@pytest.mark.parametrize(("effects", "degree"), [(0, 2), (0, 0), (25, 2), ("all", 0)])
def test_score_is_evaluate(tmp_path, monkeypatch, piece_rows, effects, degree):
    monkeypatch.setattr(_shard, "PIECE_ROWS", piece_rows)
    mask = np.arange(48) >= np.arange(40)[:, None] % 7
    save_corpus(tmp_path / "in", x=X, token_ids=IDS, mask=mask)
    config = dataclasses.replace(TAME, token_effects=effects, token_frequency_degree=degree)
    atlas = shards.fit(tmp_path / "in", config=config)
    assert_same_atlas(atlas, vx.fit_atlas(X, IDS, mask=mask, config=config))
    atlas.save(tmp_path / "atlas")
    found = command("score", tmp_path / "atlas", tmp_path / "in")
    assert_same_evaluation(found, atlas.evaluate(X, IDS, mask=mask))
    assert found.keys() == {"absorbed", "before", "after", "n_rows", "frequency_measure"}
    assert found["before"]["frequency"] > 0.05
    written = shards.apply(atlas, tmp_path / "in", tmp_path / "out").written
    clean = np.concatenate([load(path)["x"] for path in written])
    np.testing.assert_array_equal(clean, atlas.transform(X, IDS, mask=mask))


@pytest.mark.parametrize("layout", ["one shard", "seven shards", "split sequences", "flat"])
def test_holdout_keeps_the_same_whole_sequences_out(tmp_path, monkeypatch, layout):
    arrays = {"x": X, "token_ids": IDS}
    if layout == "flat":
        arrays = {"x": X.reshape(-1, 19), "token_ids": IDS.ravel(), "positions": positions_of(IDS)}
    if layout in ("split sequences", "flat"):
        monkeypatch.setattr(_shard, "PIECE_ROWS", 20)
    save_corpus(tmp_path / "in", count=1 if layout == "one shard" else 7, **arrays)
    out, flags = tmp_path / "atlas", [*FLAGS, "--holdout=0.1", "--token-effects=all"]
    fitted = command("fit", tmp_path / "in", "--out", out, *flags)
    atlas = vx.Atlas.load(out)
    want = vx.fit_atlas(X[~HELD], IDS[~HELD], config=atlas.config)
    assert_same_atlas(atlas, want)
    assert_same_evaluation(atlas.held_out, want.evaluate(X[HELD], IDS[HELD]))
    assert_same_evaluation(fitted["held_out"], atlas.held_out)
    assert fitted == command("info", out) | {"warnings": []}
    assert want.held_out is None


def test_a_token_is_one_token_in_shards_with_ids_and_with_log_frequency(tmp_path):
    atlas, logs = vx.fit_atlas(X, IDS, config=TAME), log_frequency_of(IDS).reshape(IDS.shape)
    save(tmp_path / "in" / "a.npz", {"x": X[:15], "token_ids": IDS[:15]})
    save(tmp_path / "in" / "b.npz", {"x": X[15:], "log_frequency": logs[15:]})
    want = atlas.evaluate(X, log_frequency=logs)
    assert_same_evaluation(shards.score(atlas, tmp_path / "in"), want)
    both = save(tmp_path / "both.npz", {"x": X, "token_ids": IDS, "log_frequency": logs})
    assert_same_evaluation(shards.score(atlas, both), atlas.evaluate(X, IDS))


def test_held_out_sequences_may_be_the_longest(tmp_path):
    mask = HELD[:, None] | (np.arange(48) < 30)
    path = save(tmp_path / "in" / "a.npz", {"x": X, "mask": mask})
    atlas = shards.fit(path, config=TAME, holdout=0.1)
    assert (atlas.n_rows, atlas.held_out.n_rows) == (36 * 30, 4 * 48)
    assert shards.apply(atlas, path, tmp_path / "out").written
    atlas.save(tmp_path / "atlas")
    for copy in (vx.Atlas.load(tmp_path / "atlas"), pickle.loads(pickle.dumps(atlas))):
        assert math.isnan(copy.held_out.after["frequency"])
        assert copy.held_out.after["position"] == atlas.held_out.after["position"]
    assert command("info", tmp_path / "atlas")["held_out"]["after"]["frequency"] is None


def test_the_source_is_recorded_and_its_threshold_is_used(tmp_path):
    x, far = X.copy(), np.zeros(IDS.shape, bool)
    far[[1, 4, 9], [7, 20, 33]] = True
    x[far] *= 100
    path, metadata = tmp_path / "a.safetensors", {"model": "some/model", "layer": "3"}
    safetensors.numpy.save_file({"x": x, "token_ids": IDS}, path, metadata)
    command("fit", path, "--out", tmp_path / "atlas", *FLAGS, "--max-norm=10", "--holdout=0.1")
    info, atlas = command("info", tmp_path / "atlas"), vx.Atlas.load(tmp_path / "atlas")
    median = np.median(np.linalg.norm(x[~HELD], axis=-1))
    assert (info["model"], info["layer"], info["holdout"]) == ("some/model", 3, 0.1)
    assert info["outlier_threshold"] == pytest.approx(10 * median, rel=2e-3)
    assert_same_evaluation(shards.score(atlas, path), atlas.evaluate(x, IDS, exclude=far))
    assert_same_evaluation(atlas.held_out, atlas.evaluate(x[HELD], IDS[HELD], exclude=far[HELD]))

    other = tmp_path / "b.safetensors"
    safetensors.numpy.save_file({"x": X, "token_ids": IDS}, other, metadata | {"layer": "4"})
    assert "layer" not in command(
        "fit", path, other, "--out", tmp_path / "atlas", "--no-check-origin"
    )
    assert fingerprint(shards.fit(other)) == fingerprint(vx.fit_atlas(X, IDS))


def test_bad_input_is_refused_and_nothing_is_written(tmp_path, monkeypatch, rng):
    monkeypatch.chdir(tmp_path)
    np.savez("good.npz", x=X, token_ids=IDS)
    np.savez("no-ids.npz", x=X)
    np.savez("flat.npz", x=X[0])
    np.savez("shuffled.npz", x=X.reshape(-1, 19), positions=rng.permutation(positions_of(IDS)))
    for name, flag, cause in [
        ("no-ids", "--token-effects=5", "no-ids.npz has no token ids"),
        ("good", "--token-effects=many", "token_effects is 'many'"),
        ("good", "--token-shrinkage=0", "token_shrinkage is 0"),
        ("good", "--holdout=10", "below 1"),
        ("good", "--holdout=-0.1", "holdout is -0.1"),
        ("good", "--holdout=nan", "holdout is nan"),
        ("good", "--holdout=0.01", "of 40 sequences would keep out 0"),
        ("good", "--holdout=0.99", "would keep out 40"),
        ("flat", "--holdout=0.1", "flat.npz has flat rows and no positions"),
        ("shuffled", "--holdout=0.1", "seem shuffled"),
    ]:
        assert cause in refusal("fit", f"{name}.npz", "--out", "atlas", flag)
    assert not (tmp_path / "atlas").exists()
    command("fit", "good.npz", "--out", "atlas", "--token-effects=5", "--token-frequency-degree=0")
    assert "no-ids.npz has no token ids" in refusal("score", "atlas", "no-ids.npz")
    np.savez("narrow.npz", x=X[..., :7], token_ids=IDS)
    assert "narrow.npz has a width of 7" in refusal("score", "atlas", "narrow.npz")
    np.savez("empty.npz", x=X, token_ids=IDS, mask=IDS < 0)
    assert "no rows to score" in refusal("score", "atlas", "empty.npz")


@pytest.mark.parametrize("is_flat", [False, True])
def test_a_system_prompt_is_found_however_the_corpus_is_cut(tmp_path, is_flat):
    x, ids, is_prefix = chat(400, 24, prompts=[(8, 0.7)])
    whole = vx.fit_atlas(x, ids)
    arrays = {"x": x, "token_ids": ids}
    if is_flat:
        arrays = {"x": x.reshape(-1, 19), "token_ids": ids.ravel(), "positions": positions_of(ids)}
    save_corpus(tmp_path / "in", count=7, **arrays)
    atlas = shards.fit(tmp_path / "in")
    assert len(atlas.prefix_pairs) == 8 and atlas.n_rows == (~is_prefix).sum()
    np.testing.assert_allclose(atlas.transform(x, ids), whole.transform(x, ids), atol=1e-4)
    assert shards.fit(tmp_path / "in", holdout=0.25).held_out.after["position"] < 0.005
    without_ids = save(tmp_path / "b.npz", {"x": x, "log_frequency": -np.ones(ids.shape)})
    with pytest.raises(ValueError, match="has no token ids"):
        shards.score(atlas, without_ids)
