"""A corpus in files gives what its arrays give in memory."""

import numpy as np
import pytest
import safetensors
import torch

import vortex_rs as vx
from tests.atlas.corpus import TAME, assert_same_atlas, corpus, positions_of
from tests.shards.files import command, load, refusal, save, save_corpus
from tests.shards.marks import slow
from vortex_rs import shards
from vortex_rs._core import arrays
from vortex_rs.shards import _shard

SUFFIXES = [".safetensors", ".npy", ".npz", ".pt", ".arrow"]


@pytest.mark.parametrize("dtype", arrays.FLOAT_DTYPES, ids=str)
@pytest.mark.parametrize("suffix", SUFFIXES)
def test_every_format_and_dtype(tmp_path, suffix, dtype):
    if (suffix, dtype) == (".arrow", arrays.BFLOAT16):
        pytest.skip("Arrow has no bfloat16")
    x, ids = corpus(dtype=dtype)
    paths = save_corpus(tmp_path / "in", suffix, x=x, token_ids=ids, z_other=ids[:, :2] + 1)
    outside = save(tmp_path / "in" / "ids.npy", {"x": ids}) if suffix == ".npy" else None
    atlas = shards.fit(tmp_path / "in", config=TAME, token_ids=outside)
    assert_same_atlas(atlas, vx.fit_atlas(x, ids, config=TAME))
    written = shards.apply(atlas, tmp_path / "in", tmp_path / "out", token_ids=outside).written
    assert [path.name for path in written] == [path.name for path in paths]
    want = np.split(atlas.transform(x, ids, out=np.empty_like(x)), 3)
    for source, output, clean in zip(paths, written, want, strict=True):
        new = {"x": clean} | ({} if suffix == ".npy" else {"exclude": np.zeros((4, 48), bool)})
        np.testing.assert_equal(
            {name: (a.dtype, a.shape, a.tobytes()) for name, a in load(output).items()},
            {k: (a.dtype, a.shape, a.tobytes()) for k, a in (load(source) | new).items()},
        )


@pytest.mark.parametrize("rows", [7, slow(48), slow(130)])
@pytest.mark.parametrize("suffix", [".safetensors", ".pt", ".arrow"])
def test_padding_and_pieces_smaller_than_a_sequence(tmp_path, monkeypatch, rng, suffix, rows):
    monkeypatch.setattr(_shard, "PIECE_ROWS", rows)
    x, ids = corpus()
    mask = np.arange(48) >= rng.integers(0, 20, (12, 1))
    x[~mask], ids[~mask] = np.nan, -100
    save_corpus(tmp_path / "in", suffix, 2, x=x, input_ids=ids, attention_mask=mask * 1.0)
    atlas = shards.fit(tmp_path / "in", config=TAME)
    assert_same_atlas(atlas, vx.fit_atlas(x, ids, mask=mask, config=TAME))
    written = shards.apply(atlas, tmp_path / "in", tmp_path / "out").written
    got = np.concatenate([load(path)["x"] for path in written])
    np.testing.assert_allclose(got, atlas.transform(x, ids, mask=mask), atol=1e-12)


def test_flat_rows_shared_positions_and_empty_shards(tmp_path):
    x, ids = corpus()
    want, places = vx.fit_atlas(x, ids, positions=np.arange(48) + 5, config=TAME), positions_of(ids)
    flat = {"x": x.reshape(-1, 19), "token_ids": ids.ravel(), "position_ids": places + 5}
    save_corpus(tmp_path / "flat", **flat)
    save(tmp_path / "flat" / "empty.safetensors", {name: each[:0] for name, each in flat.items()})
    assert_same_atlas(shards.fit(tmp_path / "flat", config=TAME), want)
    assert len(shards.apply(want, tmp_path / "flat", tmp_path / "out").written) == 4
    for shared in (np.arange(48), np.arange(48)[None]):
        path = save(tmp_path / "a.npz", {"x": x, "token_ids": ids, "positions": shared + 5})
        assert_same_atlas(shards.fit(path, config=TAME), want)


def test_files_as_users_save_them(tmp_path):
    x, _ = corpus(dtype=np.float32)
    atlas, folder = vx.fit_atlas(x), tmp_path / "in"
    save(folder / "fortran.npy", {"x": np.asfortranarray(x).astype(">f4")})
    tensor = torch.tensor(x, requires_grad=True)
    torch.save(tensor, folder / "lone.pt")
    torch.save({"x": tensor, "model": "name"}, folder / "notes.pt")
    save(folder / "with metadata.safetensors", {"x": x})
    (folder / "._fortran.npy").write_bytes(b"from a Mac")
    atlas.save(folder / "atlas.safetensors")
    fortran, lone, notes, described = shards.apply(atlas, folder, tmp_path / "out").written
    assert (np.load(fortran).dtype, torch.load(notes)["model"]) == (">f4", "name")
    assert safetensors.safe_open(described, "numpy").metadata()["note"] == "kept"
    for got in (np.load(fortran), torch.load(lone), torch.load(notes)["x"]):
        assert np.array_equal(got, atlas.transform(x))


def test_an_arrow_stream_needs_no_end_marker(tmp_path):
    x, ids = corpus()
    path = save(tmp_path / "a.arrow", {"x": x, "token_ids": ids})
    whole = path.read_bytes()
    path.write_bytes(whole[:-8])
    atlas = shards.fit(path, config=TAME)
    assert_same_atlas(atlas, vx.fit_atlas(x, ids, config=TAME))
    [output] = shards.apply(atlas, path, tmp_path / "out").written
    np.testing.assert_array_equal(load(output)["x"], atlas.transform(x, ids))
    for damaged in (whole[:-6], whole[:-4], whole + whole, whole[:-8] + bytes(4096)):
        path.write_bytes(damaged)
        assert "cannot be read" in refusal("fit", path, "--out", tmp_path / "atlas")


def test_several_float_arrays_need_a_key(tmp_path):
    x, _ = corpus()
    path, out = save(tmp_path / "a.npz", {"early": x, "late": x[..., :5]}), tmp_path / "atlas"
    assert "'early', 'late' with --key" in refusal("fit", path, "--out", out)
    assert "no float array 'middle'" in refusal("fit", path, "--out", out, "--key", "middle")
    assert command("fit", path, "--out", out, "--key", "late")["dims"] == 5
    command("apply", out, path, "--out", tmp_path / "out", "--key", "late")
    assert np.array_equal(load(tmp_path / "out" / "a.npz")["early"], x)
