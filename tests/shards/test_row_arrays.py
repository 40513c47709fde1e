"""An array that bears on the fit is used or refused, never dropped."""

import numpy as np
import pytest
import torch

import vortex_rs as vx
from tests.atlas.corpus import TAME, assert_same_atlas, corpus, log_frequency_of
from tests.shards.files import command, load, refusal, save, save_corpus
from tests.shards.marks import slow
from vortex_rs import shards
from vortex_rs.shards import _shard

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
X, IDS = corpus()
MASK = np.arange(48) < np.arange(24, 48, 2)[:, None]
EXCLUDE = IDS % 5 == 3


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def cleaned(atlas, inputs, **options):
    return np.concatenate(
        [load(p)["x"] for p in shards.apply(atlas, inputs, "out", **options).written]
    )


@pytest.mark.parametrize(
    "as_saved",
    [np.ndarray.tolist, lambda a: tuple(map(tuple, a.tolist())), lambda a: list(torch.tensor(a))],
    ids=["lists", "tuples", "tensors"],
)
def test_python_lists_are_as_tensors(as_saved):
    rows = {"input_ids": IDS, "attention_mask": MASK * 1, "exclude": EXCLUDE}
    torch.save({"x": torch.tensor(X)} | {k: as_saved(a) for k, a in rows.items()}, "a.pt")
    want = vx.fit_atlas(X, IDS, mask=MASK, exclude=EXCLUDE, config=TAME)
    assert_same_atlas(shards.fit("a.pt", config=TAME), want)


@pytest.mark.parametrize("rows", [7, 1000])
@pytest.mark.parametrize("suffix", [".safetensors", slow(".npz"), slow(".pt"), slow(".arrow")])
def test_every_row_argument(tmp_path, monkeypatch, rng, suffix, rows):
    monkeypatch.setattr(_shard, "PIECE_ROWS", rows)
    given = {
        "log_frequency": log_frequency_of(IDS).reshape(IDS.shape),
        "covariates": rng.normal(size=(*IDS.shape, 2)),
        "mask": MASK,
    }
    save_corpus(tmp_path / "in", suffix, x=X, exclude=EXCLUDE, **given)
    atlas = shards.fit("in", config=TAME)
    assert_same_atlas(atlas, vx.fit_atlas(X, exclude=EXCLUDE, config=TAME, **given))
    np.testing.assert_allclose(cleaned(atlas, "in"), atlas.transform(X, **given), atol=1e-12)
    assert shards.score(atlas, "in").n_rows == (MASK & ~EXCLUDE).sum()


def test_the_file_of_ids_may_hold_a_mask(tmp_path):
    save_corpus(tmp_path / "in", ".npy", x=X)
    ids = save(tmp_path / "ids.npz", {"input_ids": IDS, "attention_mask": MASK * 1})
    atlas = shards.fit("in", config=TAME, token_ids=ids)
    assert_same_atlas(atlas, vx.fit_atlas(X, IDS, mask=MASK, config=TAME))
    want = atlas.transform(X, IDS, mask=MASK)
    np.testing.assert_allclose(cleaned(atlas, "in", token_ids=ids), want, atol=1e-12)


@pytest.mark.parametrize("rows", [7, 1000])
@pytest.mark.parametrize(
    ("suffix", "ids", "lengths"),
    [
        (".safetensors", "tokens", "lengths"),
        (".npz", "ids", "seq_len"),
        (".pt", "Token_IDs", "num_tokens"),
        (".arrow", "toks", "length"),
    ],
)
def test_tokens_and_lengths_are_used(tmp_path, monkeypatch, suffix, ids, lengths, rows):
    monkeypatch.setattr(_shard, "PIECE_ROWS", rows)
    x = np.where(MASK[..., None], X, 0)
    save_corpus(tmp_path / "in", suffix, x=x, **{ids: IDS, lengths: MASK.sum(1)})
    atlas = shards.fit("in", config=TAME)
    assert_same_atlas(atlas, vx.fit_atlas(x, IDS, mask=MASK, config=TAME))
    np.testing.assert_allclose(cleaned(atlas, "in"), atlas.transform(x, IDS, mask=MASK), atol=1e-12)


def test_lengths_cut_flat_rows_into_sequences():
    np.savez("a.npz", x=X[MASK], tokens=IDS[MASK], lengths=MASK.sum(1))
    atlas = shards.fit("a.npz", config=TAME)
    assert_same_atlas(atlas, vx.fit_atlas(X, IDS, mask=MASK, config=TAME))
    want = atlas.transform(X, IDS, mask=MASK)[MASK]
    np.testing.assert_allclose(cleaned(atlas, "a.npz"), want, atol=1e-12)


def test_the_file_of_ids_may_hold_lengths_and_shared_positions(tmp_path):
    save_corpus(tmp_path / "in", ".npy", x=X)
    np.savez("ids.npz", tokens=IDS, lengths=MASK.sum(1), positions=np.arange(48) + 5)
    want = vx.fit_atlas(X, IDS, mask=MASK, positions=np.arange(48) + 5, config=TAME)
    assert_same_atlas(shards.fit("in", config=TAME, token_ids="ids.npz"), want)


def test_the_file_of_ids_must_agree_with_the_shards(tmp_path):
    save_corpus(tmp_path / "in", x=X, mask=MASK)
    np.savez("same.npz", token_ids=IDS, attention_mask=MASK * 1)
    np.savez("other.npz", token_ids=IDS, attention_mask=MASK[::-1])
    assert shards.fit("in", token_ids="same.npz").n_rows == MASK.sum()
    assert "differs from mask" in refusal("fit", "in", "--out=a", "--token-ids=other.npz")


@pytest.mark.parametrize("has_ids", [True, False])
def test_padding_that_comes_first_is_not_taken_for_real_rows(has_ids):
    mask = MASK[:, ::-1]
    ids = {"token_ids": np.where(mask, IDS, 0)} if has_ids else {}
    np.savez("a.npz", x=X if has_ids else X * mask[..., None] + 0.0, lengths=mask.sum(1), **ids)
    assert "lengths=left_padded_lengths" in refusal("fit", "a.npz", "--out=a")
    atlas = shards.fit("a.npz", config=TAME, row_arrays={"lengths": "left_padded_lengths"})
    assert_same_atlas(atlas, vx.fit_atlas(X, mask=mask, config=TAME, **ids))
    np.savez("b.npz", x=X, lengths=mask.sum(1), attention_mask=mask, **ids)
    assert_same_atlas(shards.fit("b.npz", config=TAME), atlas)


@pytest.mark.parametrize(
    ("role", "stored", "arguments"),
    [
        ("mask", MASK, {"mask": MASK}),
        ("padding", ~MASK * 1, {"mask": MASK}),
        ("exclude", EXCLUDE.astype(np.uint8), {"exclude": EXCLUDE}),
        ("include", ~EXCLUDE * 1.0, {"exclude": EXCLUDE}),
        ("ignore", MASK, {}),
    ],
)
@pytest.mark.parametrize("name", ["padding_mask", "is_prompt"])
def test_unknown_flags_are_refused_until_they_have_a_role(tmp_path, name, role, stored, arguments):
    save_corpus(tmp_path / "in", x=X, token_ids=IDS, **{name: stored})
    want = vx.fit_atlas(X, IDS, config=TAME, **arguments)
    want.save("atlas")
    for words in ("fit in --out=a", "score atlas in", "apply atlas in --out=out"):
        assert f"--row-array {name}=ROLE" in refusal(*words.split(), "--key=x")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["atlas", "in"]

    roles = {"row_arrays": {name: role}}
    assert_same_atlas(shards.fit("in", config=TAME, **roles), want)
    assert command("score", "atlas", "in", f"--row-array={name}={role}")["n_rows"] == want.n_rows
    clean = want.transform(X, IDS, mask=arguments.get("mask"))
    np.testing.assert_allclose(cleaned(want, "in", **roles), clean, atol=1e-12)


@pytest.mark.parametrize(
    ("more", "name", "cause"),
    [
        ({"attention_mask": MASK, "mask": ~MASK}, "mask", "differs from attention_mask"),
        ({"token_ids": IDS, "tokens": IDS + 1}, "tokens", "differs from token_ids"),
        ({"token_ids": IDS, "log_frequency": IDS * 1.0}, "log_frequency", "has both"),
        ({"mask": MASK, "loss_mask": EXCLUDE}, "loss_mask", "sense is unknown"),
        ({"attn_mask": np.ones((12, 48, 48), bool)}, "attn_mask", "sense is unknown"),
        ({"valid": np.arange(12) > 3}, "valid", "sense is unknown"),
        ({"tokens": IDS[:, 1:]}, "tokens", "has shape (12, 47)"),
        ({"pos": IDS}, "pos", "may be the rows' positions"),
        ({"cu_seqlens": np.array([0, 5, 576])}, "cu_seqlens", "several documents"),
        ({"token_counts": np.arange(200)}, "token_counts", "counted in the files' own ids"),
        ({"lengths": MASK.sum(1) + 9}, "lengths", "goes up to 55"),
        ({"lengths": -MASK.sum(1)}, "lengths", "negative"),
        ({"mask": MASK, "lengths": MASK.sum(1) - 1}, "lengths", "disagrees with mask"),
    ],
)
def test_what_is_in_doubt_is_refused_and_can_be_ignored(more, name, cause):
    np.savez("a.npz", x=X, **more)
    line = refusal("fit", "a.npz", "--out=a")
    assert cause in line and f"{name}=" in line
    np.savez("b.npz", x=X, **{each: array for each, array in more.items() if each != name})
    atlas = shards.fit("a.npz", config=TAME, row_arrays={name: "ignore"})
    assert_same_atlas(atlas, shards.fit("b.npz", config=TAME))


def test_arrays_that_have_no_bearing_need_no_role():
    harmless = {
        "token_type_ids": EXCLUDE * 1,
        "labels": IDS,
        "is_toxic": np.arange(12) > 3,
        "ids": np.arange(12),
        "pad_token_id": np.array([0]),
        "is_pad": ~MASK,
        "length": np.full(12, 48),
        "valid": X[:, ::-1],
    }
    np.savez("a.npz", x=X, mask=MASK, **harmless)
    want = vx.fit_atlas(X, mask=MASK, config=TAME)
    assert_same_atlas(shards.fit("a.npz", key="x", config=TAME), want)


def test_bad_roles():
    np.savez("a.npz", x=X, skip=IDS)
    assert "no input has an array" in refusal("fit", "a.npz", "--out=a", "--row-array=skp=exclude")
    assert "expected token_ids, mask" in refusal("fit", "a.npz", "--out=a", "--row-array=skip=no")
    assert "expected 0 or 1" in refusal("fit", "a.npz", "--out=a", "--row-array=skip=padding")
    with pytest.raises(TypeError, match="row_arrays"):
        shards.fit("a.npz", row_arrays=["skip"])


def test_what_cannot_be_used_is_refused(tmp_path):
    torch.save({"x": torch.tensor(X), "attention_mask": ["yes"] * 12}, "words.pt")
    torch.save({"x": torch.tensor(X), "attention_mask": [[1] * n for n in MASK.sum(1)]}, "cut.pt")
    np.savez("pickled.npz", x=X, attention_mask=MASK.astype(object))
    np.savez("square.npz", x=X, attention_mask=np.ones((12, 48, 48)))
    for name in ("words.pt", "cut.pt", "pickled.npz", "square.npz"):
        assert f"{name}: attention_mask " in refusal("fit", name, "--out=a")


def test_excluded_tokens_keep_their_positions(tmp_path):
    save_corpus(tmp_path / "in", x=X, token_ids=IDS, mask=MASK, exclude=EXCLUDE)
    left_out = EXCLUDE | np.isin(IDS, [1, 2, 4])
    atlas = shards.fit("in", config=TAME, exclude_tokens=np.array([4, 1, 2]))
    assert_same_atlas(atlas, vx.fit_atlas(X, IDS, mask=MASK, exclude=left_out, config=TAME))
    np.testing.assert_allclose(cleaned(atlas, "in"), atlas.transform(X, IDS, mask=MASK), atol=1e-12)

    flags = ["--exclude-tokens=1,2", "--exclude-tokens=4", "--token-frequency-degree=0"]
    used = (MASK & ~left_out).sum()
    assert command("fit", "in", "--out=a", *flags)["n_rows"] == used
    assert command("info", "a")["excluded_tokens"] == [1, 2, 4]
    assert command("score", "a", "in")["n_rows"] == used
    np.savez("no-ids.npz", x=X)
    assert "no-ids.npz has no token ids" in refusal("score", "a", "no-ids.npz")


def test_bad_lists_of_tokens(tmp_path):
    path = save(tmp_path / "a.npz", {"x": X})
    assert "a.npz has no token ids" in refusal("fit", path, "--out=a", "--exclude-tokens=0")
    assert "exclude_tokens is -1" in refusal("fit", path, "--out=a", "--exclude-tokens=-1")
    for tokens in ("0,1", 3, [0.5]):
        with pytest.raises(TypeError, match="exclude_tokens"):
            shards.fit(path, exclude_tokens=tokens)
