"""A command replaces only its own earlier output, and a half-filled folder is not a corpus."""

import os
import shutil
from pathlib import Path

import numpy as np
import pyarrow
import pytest
import safetensors.numpy

import vortex_rs as vx
from tests.atlas.corpus import TAME, corpus
from tests.shards.files import (
    command,
    contents,
    load,
    refusal,
    save,
    save_corpus,
    save_dataset,
    skip_plots,
)
from vortex_rs import shards

X, _ = corpus(dtype=np.float32)
OTHER_ATLAS = vx.fit_atlas(X, config=TAME)


@pytest.fixture(autouse=True)
def _in_a_folder_with_an_atlas(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    skip_plots(monkeypatch)
    save_corpus(tmp_path / "in", x=X)
    vx.fit_atlas(X).save("atlas")


def harmless_refusal(words):
    before = contents(Path())
    line = refusal(*words.split())
    assert contents(Path()) == before
    return line


def test_apply_on_another_harvests_folder():
    for layer in ("0", "1"):
        (folder := Path(f"acts/layer-{layer}")).mkdir(parents=True)
        metadata = {"model": "small", "layer": layer}
        safetensors.numpy.save_file({"x": X}, folder / "shard-00000.safetensors", metadata)
    for words in ("acts/layer-1 --out acts/layer-0", "in --out acts/layer-0", "in --out acts"):
        assert "holds a harvest" in harmless_refusal(f"apply atlas {words}")
    for atlas in ("atlas", OTHER_ATLAS):
        assert shards.apply(atlas, "acts/layer-1", "clean").written


def test_apply_on_files_of_the_same_names(tmp_path):
    save_corpus(tmp_path / "other", x=2 * X)
    assert "so it is not replaced" in harmless_refusal("apply atlas in --out other")


def test_apply_on_a_file_that_took_the_place_of_its_output(tmp_path):
    [output, *_] = shards.apply("atlas", "in", "out").written
    metadata = safetensors.safe_open(output, "numpy").metadata()
    for x in (2 * X[:4], X[:1]):
        safetensors.numpy.save_file({"x": x}, output, metadata)
        assert f"{output} exists" in harmless_refusal("apply atlas in --out out")


def test_apply_on_the_output_of_other_inputs_of_the_same_names(tmp_path):
    save_corpus(tmp_path / "test", x=X[::-1].copy())
    shards.apply("atlas", "in", "out")
    assert "cleaned from another input" in harmless_refusal("apply atlas test --out out")


def test_copies_of_its_input_and_output_are_still_its_own():
    shards.apply("atlas", "in", "out")
    for name in ("in", "out"):
        shutil.copytree(name, f"{name}-copy", copy_function=shutil.copy)
    written = shards.apply(OTHER_ATLAS, "in-copy", "out-copy").written
    got = np.concatenate([load(path)["x"] for path in written])
    np.testing.assert_array_equal(got, OTHER_ATLAS.transform(X))


def test_a_change_of_roles_is_cleaned_again():
    mask = np.broadcast_to(np.arange(48) < 30, X.shape[:2])
    np.savez("a.npz", x=X, valid=mask)
    for role, written in (("ignore", 1), ("mask", 1), ("mask", 0)):
        found = shards.apply("atlas", "a.npz", "out", row_arrays={"valid": role})
        assert len(found.written) == written
    np.testing.assert_array_equal(np.load("out/a.npz")["x"][~mask], X[~mask])


def test_apply_on_the_files_that_describe_another_dataset(tmp_path):
    save_dataset(tmp_path / "cache", pyarrow.table({"x": X.tolist()}))
    shards.apply("atlas", "cache", "out")
    assert shards.apply(OTHER_ATLAS, "cache", "out").written
    Path("project").mkdir()
    Path("project/state.json").write_text('{"epoch": 3}')
    assert "state.json exists" in harmless_refusal("apply atlas cache --out project")


def test_names_that_differ_only_in_case(tmp_path, monkeypatch):
    save(tmp_path / "upper" / "A.npy", {"x": X})
    save(tmp_path / "lower" / "a.npy", {"x": X})
    if not Path("ATLAS").exists():
        assert len(shards.apply("atlas", ["upper", "lower"], "both").written) == 2

    def exists_in_any_case(path):
        folder, name = os.path.split(path)
        return os.path.isdir(folder) and name.lower() in map(str.lower, os.listdir(folder))

    monkeypatch.setattr(os.path, "lexists", exists_in_any_case)
    assert "would have one output" in harmless_refusal("apply atlas upper lower --out out")


def test_fit_and_report_on_other_kinds_of_file():
    safetensors.numpy.save_file({"weight": X}, "model.safetensors")
    Path("index.html").write_text("<!doctype html>\n<title>My page</title>")
    assert "is not an atlas" in harmless_refusal("fit in --out model.safetensors --report new/a")
    assert not Path("new").exists()
    for name in ("atlas", "index.html"):
        assert "not a vortex-rs report" in harmless_refusal(f"fit in --out new --report {name}")
        assert "not a vortex-rs report" in harmless_refusal(f"demo --report {name}")
        with pytest.raises(FileExistsError, match="not a vortex-rs report"):
            shards.report("atlas", "in", name)


def test_fit_replaces_an_earlier_atlas_and_report():
    Path("page.html").write_bytes(
        b'<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        b"<title>Nuisance atlas</title>\nas the first release began it"
    )
    for harmonics in (1, 2):
        command(
            "fit", "in", "--out=atlas", "--report=page.html", "--positional-harmonics", harmonics
        )
        assert vx.Atlas.load("atlas").config.positional_harmonics == harmonics
        assert f"positional_harmonics={harmonics}" in Path("page.html").read_text("utf-8")


def interrupt_apply():
    def stopping(items, *_):
        yield next(iter(items))
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        shards.apply("atlas", "in", "out", progress=stopping)


def test_an_interrupted_apply_is_refused_until_it_is_finished():
    interrupt_apply()
    shards.apply("atlas", "in/part10.safetensors", "out")
    for words in ("fit out --out new", "score atlas out", "apply atlas out --out twice"):
        assert "out is an unfinished apply" in harmless_refusal(f"{words} --no-check-origin")
    with pytest.raises(ValueError, match="unfinished apply"):
        shards.report("atlas", "out", "page.html", check_origin=False)
    assert shards.fit("out/part9.safetensors").n_rows == 4 * 48
    shards.apply("atlas", sorted(Path("in").iterdir()), "out")
    assert shards.fit("out").n_rows == 12 * 48


def test_the_same_command_finishes_once_a_bad_input_is_removed():
    interrupt_apply()
    Path("in/part10.safetensors").unlink()
    shards.apply("atlas", "in", "out")
    assert shards.fit("out").n_rows == 8 * 48
