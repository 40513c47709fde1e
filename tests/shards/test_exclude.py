"""The array `exclude`, in which `apply` marks the rows that a dictionary should skip."""

import dataclasses
import json

import numpy as np
import pyarrow
import pytest
import torch
from numpy.testing import assert_array_equal

import vortex_rs as vx
from tests.atlas.corpus import TAME, assert_same_atlas, chat, corpus
from tests.shards.files import load, save, save_corpus, save_dataset
from vortex_rs import shards
from vortex_rs.shards import _shard

SUFFIXES = [".safetensors", ".npz", ".pt", ".arrow"]
X, IDS = corpus(4, 12, 3)
SINK = dataclasses.replace(TAME, sink_positions=1)
ATLAS = vx.fit_atlas(X, IDS, config=SINK)
FIRST = np.tile(np.arange(12) == 0, (4, 1))
OWN = np.eye(4, 12, 3, dtype=bool)


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_every_kind_of_row_to_skip_is_marked(tmp_path, monkeypatch, suffix):
    monkeypatch.setattr(_shard, "PIECE_ROWS", 200)
    x, ids, is_prefix = chat(24, dims=5)
    x[3, 20] *= 300
    mask = np.arange(48) < 40 + np.arange(24)[:, None] % 9
    save_corpus(tmp_path / "in", suffix, 2, x=x, token_ids=ids, attention_mask=mask)
    atlas = shards.fit("in", exclude_tokens=[7])
    expected = ~mask | is_prefix | (ids == 7)
    expected[:, 0] = expected[3, 20] = True
    written = shards.apply(atlas, "in", "out").written
    assert_array_equal(np.concatenate([load(path)["exclude"] for path in written]), expected)
    assert_array_equal(atlas.keep_mask(x, ids, mask=mask), ~expected)
    assert shards.fit("out").n_rows == (~expected).sum() == shards.score(atlas, "in").n_rows


@pytest.mark.parametrize("dtype", [bool, np.int32])
@pytest.mark.parametrize("suffix", SUFFIXES)
def test_an_exclude_of_the_input_is_added_to(tmp_path, suffix, dtype):
    given = {"a": IDS[:, 0] + 2, "exclude": OWN.astype(dtype), "token_ids": IDS, "x": X}
    [output] = shards.apply(ATLAS, save(tmp_path / f"a{suffix}", given), "out").written
    expected = given | {"exclude": (OWN | FIRST).astype(dtype), "x": ATLAS.transform(X, IDS)}
    found = load(output)
    assert found.keys() == expected.keys()
    for name, array in found.items():
        assert_array_equal(array, expected[name], strict=True)


@pytest.mark.parametrize("role", ["exclude", "include"])
@pytest.mark.parametrize("place", ["a.npz", "ids.npz"])
def test_cleaned_files_are_read_with_the_options_that_made_them(tmp_path, place, role):
    for name, arrays in {"a.npz": {"x": X}, "ids.npz": {"token_ids": IDS}}.items():
        flags = {"chosen": (role == "exclude") == OWN} if name == place else {}
        save(tmp_path / name, arrays | flags)
    options = {"token_ids": "ids.npz", "row_arrays": {"chosen": role}}
    [output] = shards.apply(ATLAS, "a.npz", "out", **options).written
    assert_array_equal(load(output)["exclude"], OWN | FIRST)
    assert shards.fit("out", config=TAME, **options).n_rows == 40


def test_an_array_that_only_has_the_name_is_left_alone(tmp_path):
    path = save(tmp_path / "a.npz", {"x": X, "token_ids": IDS, "exclude": OWN})
    [output] = shards.apply(ATLAS, path, "out", row_arrays={"exclude": "ignore"}).written
    assert_array_equal(load(output)["exclude"], OWN)
    path = save(tmp_path / "b.npz", {"x": X, "token_ids": IDS})
    [output] = shards.apply(ATLAS, path, "out", row_arrays={"exclude": "ignore"}).written
    assert "exclude" not in load(output)
    assert shards.apply(ATLAS, path, "out").written == [output] and "exclude" in load(output)


def test_torch_files_keep_their_structure():
    def cleaned(content, name):
        torch.save(content, name)
        return torch.load(shards.apply(atlas, name, "out").written[0])

    atlas, x = vx.fit_atlas(X, config=SINK), torch.tensor(X)
    assert cleaned(x, "bare.pt").shape == x.shape
    assert len(cleaned(list(x), "list.pt")) == 4
    ragged = cleaned({"x": [x[0, :3], x[1, :2]]}, "ragged.pt")
    assert [each.tolist() for each in ragged["exclude"]] == [[True, False, False], [True, False]]
    assert shards.fit("out/ragged.pt", config=TAME).n_rows == 3
    nested = cleaned({"layer": {"x": x, "exclude": OWN.tolist()}}, "nested.pt")
    assert list(nested) == ["layer"] and nested["layer"]["exclude"] == (OWN | FIRST).tolist()


@pytest.mark.parametrize("is_flat", [False, True])
def test_a_dataset_describes_the_column_and_its_empty_files_have_it(tmp_path, is_flat):
    columns = {"x": X, "token_ids": IDS, "positions": np.tile(np.arange(12), (4, 1))}
    if is_flat:
        columns = {name: array.reshape(48, *array.shape[2:]) for name, array in columns.items()}
    table = pyarrow.table({name: array.tolist() for name, array in columns.items()})
    save_dataset(tmp_path / "in", table)
    pyarrow.ipc.new_stream("in/data-1.arrow", table.schema).close()
    files = [{"filename": f"data-{i}.arrow"} for i in (0, 1)]
    (tmp_path / "in/state.json").write_text(json.dumps({"_data_files": files}))
    (tmp_path / "in/dataset_info.json").write_text('{"features": {"x": {}}}')
    full, empty = shards.apply(ATLAS, "in", "out").written
    assert_array_equal(load(full)["exclude"].ravel(), FIRST.ravel())
    assert pyarrow.ipc.open_stream(empty).schema == pyarrow.ipc.open_stream(full).schema
    for _ in range(2):
        feature = json.loads((tmp_path / "out/dataset_info.json").read_text())["features"]
        assert feature["exclude"]["_type"] == ("Value" if is_flat else "Sequence")
        assert not shards.apply(ATLAS, "in", "out").written


def test_an_atlas_that_skips_other_rows_writes_again(tmp_path):
    path = save(tmp_path / "a.npz", {"x": X, "token_ids": IDS})
    loose, tight = (vx.fit_atlas(X, IDS, config=SINK, max_norm=factor) for factor in (90, 80))
    assert_same_atlas(loose, tight, 0)
    assert shards.apply(loose, path, "out").written and shards.apply(loose, path, "out").skipped
    assert shards.apply(tight, path, "out").written


def test_outputs_without_exclude_are_not_mixed_with_new_ones(tmp_path):
    paths = save_corpus(tmp_path / "in", ".npz", 2, x=X, token_ids=IDS)
    [output] = shards.apply(ATLAS, paths[0], "out").written
    # This is how older releases recorded an output.
    record = output.parent / ".vortex-rs" / f"{output.name}.json"
    fields = json.loads(record.read_text())
    del fields["exclude"]
    record.write_text(json.dumps(fields))
    assert shards.apply(ATLAS, paths[0], "out").skipped == [output]
    assert len(shards.apply(ATLAS, paths, "out").written) == 2


def test_excluded_tokens_need_ids(tmp_path):
    config = dataclasses.replace(TAME, token_frequency_degree=0)
    path = save(tmp_path / "a.npz", {"x": X, "token_ids": IDS})
    atlas = shards.fit(path, config=config, exclude_tokens=[1])
    assert_array_equal(load(shards.apply(atlas, path, "out").written[0])["exclude"], IDS == 1)
    with pytest.raises(ValueError, match="has no token ids"):
        shards.apply(atlas, save(tmp_path / "b.npz", {"x": X}), "out")
    assert shards.apply(atlas, save(tmp_path / "b.npy", {"x": X}), "out").written
