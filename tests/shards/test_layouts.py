"""Ragged sequences, head axes, lists and nested dicts are read, and written back in kind."""

import argparse

import numpy as np
import pyarrow
import pyarrow.feather
import pytest
import torch

import vortex_rs as vx
from tests.atlas.corpus import TAME, assert_same_atlas, corpus
from tests.shards.files import command, contents, load, refusal, save, save_dataset, save_splits
from vortex_rs import shards
from vortex_rs.shards import _shard

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
X, IDS = corpus(6, 16, 8, dtype=np.float32)
FLOATS = pyarrow.float32()


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def save_table(path, **columns):
    table = pyarrow.table(columns)
    with pyarrow.ipc.new_stream(path, table.schema) as writer:
        writer.write_table(table, max_chunksize=3)
    return path


def read_table(path):
    return pyarrow.ipc.open_stream(path.read_bytes()).read_all()


def fitted_and_cleaned(path, **options):
    atlas = shards.fit(path, config=TAME, **options)
    return atlas, shards.apply(atlas, path, "out", **options).written[0]


def cut(array, lengths):
    return [row[:length] for row, length in zip(array, lengths, strict=False)]


def padded_fit(lengths):
    """The atlas and the cleaned sequences that padding gives."""
    x, ids, mask = X[: len(lengths)], IDS[: len(lengths)], np.arange(16) < np.c_[lengths]
    atlas = vx.fit_atlas(x, ids, mask=mask, config=TAME)
    return atlas, cut(atlas.transform(x, ids, mask=mask), lengths)


@pytest.mark.parametrize("rows", [5, 20, 1000])
@pytest.mark.parametrize("lengths", [[12, 7, 16, 9], [0, 12, 0, 0, 16, 0]], ids=str)
@pytest.mark.parametrize(
    "kind",
    [
        pyarrow.list_(pyarrow.list_(FLOATS)),
        pyarrow.large_list(pyarrow.list_(FLOATS, 8)),
    ],
    ids=["lists", "large lists"],
)
def test_ragged_arrow(tmp_path, monkeypatch, kind, lengths, rows):
    monkeypatch.setattr(_shard, "PIECE_ROWS", rows)
    x = pyarrow.array([each.tolist() for each in cut(X, lengths)], kind)
    path = save_table(tmp_path / "a.arrow", x=x, input_ids=cut(IDS, lengths), label=lengths)
    (atlas, output), (want, clean) = fitted_and_cleaned(path), padded_fit(lengths)
    assert_same_atlas(atlas, want)
    before, after = read_table(path), read_table(output)
    assert after["exclude"].to_pylist() == [[False] * length for length in lengths]
    after = after.drop_columns("exclude")
    assert (after.schema, after.drop_columns("x")) == (before.schema, before.drop_columns("x"))
    for got, own in zip(after["x"].to_pylist(), clean, strict=True):
        np.testing.assert_allclose(np.reshape(got, (-1, 8)), own, atol=1e-5)


@pytest.mark.slow
def test_a_ragged_dataset_has_its_own_rows_and_sequences(tmp_path):
    lengths = [12, 7, 16, 9]
    columns = {"x": [x.tolist() for x in cut(X, lengths)], "input_ids": cut(IDS, lengths)}
    save_dataset(tmp_path / "cache", pyarrow.table(columns))
    assert command("fit", "cache", "--out", "atlas")["n_rows"] == 44
    assert shards.fit("cache", config=TAME, holdout=0.25).held_out.n_rows == 7
    shards.report("atlas", "cache", "report.html")
    save_table("other.arrow", x=columns["x"], input_ids=cut(IDS, lengths[::-1]))
    assert "input_ids has sequences of other lengths" in refusal("fit", "other.arrow", "--out=a")


@pytest.mark.parametrize("lengths", [[12, 7, 16, 9], [16] * 4], ids=str)
@pytest.mark.parametrize("batches_of_one", [False, True])
def test_a_list_with_a_tensor_for_each_sequence(lengths, batches_of_one):
    items = [torch.tensor(x[None] if batches_of_one else x) for x in cut(X, lengths)]
    torch.save({"x": items, "input_ids": [ids.tolist() for ids in cut(IDS, lengths)]}, "a.pt")
    (atlas, output), (want, clean) = fitted_and_cleaned("a.pt"), padded_fit(lengths)
    assert_same_atlas(atlas, want)
    for got, old, own in zip(torch.load(output)["x"], items, clean, strict=True):
        assert got.shape == old.shape
        np.testing.assert_allclose(got.reshape(-1, 8), own, atol=1e-5)


@pytest.mark.parametrize("rows", [5, 1000])
@pytest.mark.parametrize("heads_first", [False, True])
@pytest.mark.parametrize("suffix", [".safetensors", ".npy", ".npz", ".pt", ".arrow"])
def test_a_head_axis(tmp_path, monkeypatch, suffix, heads_first, rows):
    def with_heads(x):
        x = x.reshape(6, 16, 2, 4)
        return np.ascontiguousarray(x.swapaxes(1, 2) if heads_first else x)

    monkeypatch.setattr(_shard, "PIECE_ROWS", rows)
    path = save(tmp_path / f"a{suffix}", {"x": with_heads(X), "token_ids": IDS})
    outside = save(tmp_path / "ids.npy", {"x": IDS}) if suffix == ".npy" else None
    atlas, output = fitted_and_cleaned(path, token_ids=outside)
    assert_same_atlas(atlas, vx.fit_atlas(X, IDS, config=TAME))
    np.testing.assert_allclose(load(output)["x"], with_heads(atlas.transform(X, IDS)), atol=1e-5)


def test_a_head_axis_that_ids_do_not_confirm(tmp_path):
    path = save(tmp_path / "a.npz", {"x": X.reshape(6, 16, 2, 4)})
    assert "(6, 16, 2, 4), which is ambiguous without token ids" in refusal("fit", path, "--out=a")
    save(path, {"x": X.reshape(6, 16, 2, 4), "token_ids": IDS[:, :5]})
    assert "expected (6, 16) or (6, 2)" in refusal("fit", path, "--out=a")
    save(path, {"x": X.reshape(6, 4, 4, 8), "token_ids": IDS[:, :4]})
    assert "as many heads as steps" in refusal("fit", path, "--out=a")


def test_a_column_of_tensors(tmp_path):
    tensors = pyarrow.FixedShapeTensorArray.from_numpy_ndarray
    atlas, output = fitted_and_cleaned(save_table("a.arrow", x=tensors(X)))
    assert_same_atlas(atlas, vx.fit_atlas(X, config=TAME))
    got = read_table(output)["x"].combine_chunks().to_numpy_ndarray()
    np.testing.assert_allclose(got, atlas.transform(X), atol=1e-5)
    save_table("b.arrow", x=tensors(X.swapaxes(1, 2)))
    assert "permuted axes" in refusal("fit", "b.arrow", "--out=a")


@pytest.mark.parametrize("compression", ["uncompressed", "lz4"])
@pytest.mark.parametrize("name", ["a.feather", "a.arrow"])
def test_feather_with_unrelated_columns(name, compression):
    notes = pyarrow.array([[("a", 0.5)]] * 6, pyarrow.map_(pyarrow.string(), FLOATS))
    others = {"notes": notes, "about": [{"score": 1.0}] * 6, "words": [["a"], None] * 3}
    table = pyarrow.table({"x": X.tolist(), "token_ids": IDS.tolist()} | others)
    pyarrow.feather.write_feather(table, name, compression, chunksize=4)
    atlas, output = fitted_and_cleaned(name)
    assert_same_atlas(atlas, vx.fit_atlas(X, IDS, config=TAME))
    got = pyarrow.feather.read_table(output)
    assert got.drop_columns(["x", "exclude"]) == table.drop_columns("x")
    np.testing.assert_allclose(got["x"].to_pylist(), atlas.transform(X, IDS), atol=1e-5)


def test_an_empty_arrow_shard(tmp_path):
    full = save(tmp_path / "in" / "b.arrow", {"x": X, "token_ids": IDS})
    with pyarrow.ipc.new_stream(tmp_path / "in" / "a.arrow", read_table(full).schema):
        pass
    atlas, _ = fitted_and_cleaned("in")
    assert_same_atlas(atlas, vx.fit_atlas(X, IDS, config=TAME))
    assert (tmp_path / "out/a.arrow").read_bytes() == (tmp_path / "in/a.arrow").read_bytes()
    assert "a.arrow is empty" in refusal("fit", "in/a.arrow", "--out=a")


def test_nested_dicts_keep_to_their_own_ids():
    def part(x, ids):
        return {"x": torch.tensor(x), "input_ids": torch.tensor(ids)}

    torch.save({"train": part(X, IDS), "test": part(X[:2], IDS[:2])}, "a.pt")
    assert "'train/x', 'test/x' with --key" in refusal("fit", "a.pt", "--out=a")
    atlas, output = fitted_and_cleaned("a.pt", key="train/x")
    assert_same_atlas(atlas, vx.fit_atlas(X, IDS, config=TAME))
    got = torch.load(output)
    np.testing.assert_allclose(got["train"]["x"], atlas.transform(X, IDS), atol=1e-5)
    assert np.array_equal(got["test"]["x"], X[:2])

    torch.save({"layers": {3: torch.tensor(X)}, "batch": {"input_ids": torch.tensor(IDS)}}, "b.pt")
    assert_same_atlas(shards.fit("b.pt", config=TAME), atlas)


def test_what_cannot_be_read_has_a_way_out(tmp_path):
    x = torch.tensor(X)
    torch.save({"x": x}, "new.pt", pickle_protocol=4)
    torch.save({"x": x, "args": argparse.Namespace()}, "object.pt")
    torch.save([{"x": each} for each in x], "records.pt")
    torch.save([x[0], x[1, :, :3]], "uneven.pt")
    save_splits(tmp_path / "splits", pyarrow.table({"x": X.tolist()}), ["train", "test"])
    before = contents(tmp_path)
    for name, cause, way_out in [
        ("new.pt", "pickle protocol 4", "Save it again without pickle_protocol"),
        ("object.pt", "argparse.Namespace", "save a dict of tensors"),
        ("records.pt", "is a list of dict", "save a dict of tensors"),
        ("uneven.pt", "differ in more than length", "save a dict of tensors"),
        ("splits", "DatasetDict", str(tmp_path / "splits" / "train")),
    ]:
        line = refusal("fit", name, "--out=a")
        assert all(each in line for each in (name, cause, way_out)), line
    assert contents(tmp_path) == before
