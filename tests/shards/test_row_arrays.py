"""An array that bears on the fit is used or refused, never dropped."""

import numpy as np
import pytest
import torch

import vortex_rs as vx
from tests.atlas.corpus import TAME, assert_same_atlas, corpus, log_frequency_of
from tests.shards.files import command, load, refusal, save, save_corpus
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
@pytest.mark.parametrize("suffix", [".safetensors", ".npz", ".pt", ".arrow"])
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


@pytest.mark.parametrize(
    ("more", "remark"),
    [
        ({"padding_mask": MASK}, "padding_mask is not used; only an array named attention_mask"),
        ({"lengths": MASK.sum(1)}, "lengths is not used"),
        ({"tokens": IDS}, "tokens is not used; only an array named token_ids"),
        ({"attention_mask": MASK, "mask": ~MASK}, "mask differs from attention_mask"),
        ({"token_ids": IDS, "log_frequency": IDS * 1.0}, "log_frequency is not used"),
    ],
)
def test_what_seems_meant_for_the_fit_is_remarked_on(tmp_path, more, remark):
    with pytest.warns(UserWarning, match=f"a.npz: {remark}"):
        shards.fit(save(tmp_path / "a.npz", {"x": X} | more), config=TAME)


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


def test_bad_lists_of_tokens(tmp_path):
    path = save(tmp_path / "a.npz", {"x": X})
    assert "a.npz has no token ids" in refusal("fit", path, "--out=a", "--exclude-tokens=0")
    assert "exclude_tokens is -1" in refusal("fit", path, "--out=a", "--exclude-tokens=-1")
    for tokens in ("0,1", 3, [0.5]):
        with pytest.raises(TypeError, match="exclude_tokens"):
            shards.fit(path, exclude_tokens=tokens)
