"""Harvests that are interrupted."""

import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch

from tests.shards.files import contents, load, refusal
from tests.shards.marks import slow
from vortex_rs import shards
from vortex_rs._harvest import run
from vortex_rs.shards._harvest_folder import UNFINISHED

OPTIONS = {"layer": [1, 2], "context": 16, "batch_size": 2}
LINES = [json.dumps({"text": f"Record number {i}.", "title": "x" * 20}) for i in range(5)]


@pytest.fixture
def text(tmp_path, monkeypatch):
    """It fills three shards."""
    monkeypatch.setattr(run, "_SHARD_TOKENS", 32)
    (tmp_path / "a.jsonl").write_text("\n".join(LINES))
    return tmp_path / "a.jsonl"


@pytest.fixture
def whole(tmp_path, tiny_model, text):
    assert len(shards.harvest(tiny_model, text, tmp_path / "whole", **OPTIONS)) == 6
    return contents(tmp_path / "whole")


def interrupt(model, text, out, batches):
    def progress(items, *_):
        yield from (item for _, item in zip(range(batches), items, strict=False))
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        shards.harvest(model, text, out, progress=progress, **OPTIONS)


@pytest.mark.slow
def test_a_harvest_resumes_from_every_moment(tmp_path, tiny_model, text, whole, monkeypatch):
    """A copy of the folder before each change to it is what a kill would leave."""
    out, moments = tmp_path / "out", []

    def copying(change):
        def call(*args, **options):
            if out.exists():
                moments.append(shutil.copytree(out, tmp_path / f"moment{len(moments)}"))
            return change(*args, **options)

        return call

    with monkeypatch.context() as patch:
        for name in ("replace", "unlink"):
            patch.setattr(os, name, copying(getattr(os, name)))
        shards.harvest(tiny_model, text, out, **OPTIONS)
    assert len(moments) > 10
    for folder in moments:
        kept = {path: path.stat().st_mtime_ns for path in folder.glob("*/shard-*")}
        shards.harvest(tiny_model, text, folder, **OPTIONS)
        assert contents(folder) == whole
        assert kept == {path: path.stat().st_mtime_ns for path in kept}


def test_only_the_missing_batches_are_run(tmp_path, tiny_model, text, whole):
    out, seen = tmp_path / "out", []
    interrupt(tiny_model, text, out, 3)
    with pytest.raises(ValueError, match="unfinished harvest"):
        shards.fit(out / "layer-1")

    def progress(items, *_):
        return (seen.append((item.tokens_before, item.tokens)) or item for item in items)

    for _ in range(2):
        shards.harvest(tiny_model, text, out, progress=progress, **OPTIONS)
    assert seen == [(36, 18), (54, 18), (72, 18)]
    assert contents(out) == whole


def test_a_corpus_can_be_mended_where_it_stopped(tmp_path, tiny_model, text, whole):
    text.write_text("\n".join(LINES)[:-3])
    with pytest.raises(ValueError, match="line 5 is not JSON"):
        shards.harvest(tiny_model, text, tmp_path / "out", **OPTIONS)
    assert len(list((tmp_path / "out").glob("*/shard-*"))) == 4
    text.write_text("\n".join(LINES))
    shards.harvest(tiny_model, text, tmp_path / "out", **OPTIONS)
    assert contents(tmp_path / "out") == whole


@pytest.mark.parametrize("finished", [False, slow(True)])
def test_a_different_command_is_refused(tmp_path, tiny_model, text, finished):
    model, out = shutil.copytree(tiny_model, tmp_path / "model"), tmp_path / "out"
    shards.harvest(model, text, out, **OPTIONS) if finished else interrupt(model, text, out, 4)
    before = contents(out)

    def refused(cause, **changes):
        with pytest.raises(ValueError, match=cause):
            shards.harvest(model, text, out, **OPTIONS | changes)
        assert contents(out) == before

    refused("context is 16, and not 17", context=17)
    refused("batch_size is 2", batch_size=3)
    refused("dtype is float32", dtype="bfloat16")
    refused("max_tokens is None", max_tokens=50)
    refused("other layers", layer=1)
    refused("other layers", layer=[1, 3])
    refused("without layer-3|layers is", layer=[1, 2, 3])
    refused("different texts|column is text", column="title")
    for lines in (LINES[::-1], LINES[:2]):
        text.write_text("\n".join(lines))
        refused("different texts")
    text.write_text("\n".join(LINES))
    weights = safetensors.torch.load_file(model / "model.safetensors")
    safetensors.torch.save_file({k: x * 2 for k, x in weights.items()}, model / "model.safetensors")
    refused("weights is")


def rewrite_metadata(out, change):
    for path in out.glob("*/shard-*"):
        with safetensors.safe_open(path, "numpy") as file:
            metadata = change(file.metadata())
        safetensors.numpy.save_file(load(path), path, metadata)
    for marker in out.glob(f"*/{UNFINISHED}"):
        marker.write_text(json.dumps(change(json.loads(marker.read_text()))))


def assert_same_arrays(folder, other):
    found, want = ([load(p) for p in sorted(each.glob("*/shard-*"))] for each in (folder, other))
    np.testing.assert_equal(found, want)
    assert not list(folder.glob(f"*/{UNFINISHED}"))


def test_a_renamed_model_resumes(tmp_path, tiny_model, text, whole):
    interrupt(tiny_model, text, tmp_path / "out", 3)
    moved = shutil.copytree(tiny_model, tmp_path / "elsewhere" / "renamed")
    shards.harvest(moved, text, tmp_path / "out", **OPTIONS)
    assert_same_arrays(tmp_path / "out", tmp_path / "whole")


def test_another_digest_is_refused(tmp_path, tiny_model, text):
    interrupt(tiny_model, text, tmp_path / "out", 3)
    rewrite_metadata(tmp_path / "out", lambda old: old | {"digest": '{"signs": "0"}'})
    with pytest.raises(ValueError, match="its digest is"):
        shards.harvest(tiny_model, text, tmp_path / "out", **OPTIONS)


@pytest.mark.parametrize("recorded", ["/home/someone/{}", slow("models/{}/"), slow(".")])
def test_a_harvest_with_a_path_and_no_digest_resumes(tmp_path, tiny_model, text, whole, recorded):
    def as_released(metadata):
        del metadata["digest"]
        return metadata | {"model": recorded.format(tiny_model.name)}

    interrupt(tiny_model, text, tmp_path / "out", 3)
    rewrite_metadata(tmp_path / "out", as_released)
    shards.harvest(tiny_model, text, tmp_path / "out", **OPTIONS)
    assert_same_arrays(tmp_path / "out", tmp_path / "whole")


@pytest.mark.parametrize("given", ["{}", "{}/", ".", "../tiny", "../../someone/tiny/."])
def test_no_file_holds_a_path(tmp_path, tiny_model, text, monkeypatch, given):
    monkeypatch.chdir(model := shutil.copytree(tiny_model, tmp_path / "someone" / "tiny"))
    interrupt(given.format(model), shutil.copy(text, model.parent), tmp_path / "out", 3)
    written = contents(tmp_path / "out").values()
    assert len(written) == 4
    for content in written:
        assert b'"model":"tiny"' in content.replace(b" ", b"") and b"someone" not in content


def test_cleaned_shards_are_not_added_to(tmp_path, tiny_model, text):
    options = OPTIONS | {"layer": 1}
    raw = shards.harvest(tiny_model, text, tmp_path / "raw", **options)
    shards.apply(shards.fit(raw), raw[0], tmp_path / "clean")
    before = contents(tmp_path / "clean")
    with pytest.raises(ValueError, match="exists, and would be mixed"):
        shards.harvest(tiny_model, text, tmp_path / "clean", **options)
    assert contents(tmp_path / "clean") == before


def test_other_activations_are_not_mixed_in(tmp_path, tiny_model, text):
    (tmp_path / "old.npy").write_bytes(b"")
    flags = ["--layer=1", "--context=8", "--out", tmp_path]
    assert "old.npy exists, and would be mixed" in refusal("harvest", tiny_model, text, *flags)


def test_a_folder_in_use_is_refused(tmp_path, tiny_model, text, whole):
    def second_run(items, *_):
        with pytest.raises(ValueError, match="is in use"):
            shards.harvest(tiny_model, text, tmp_path / "out", **OPTIONS)
        return items

    shards.harvest(tiny_model, text, tmp_path / "out", progress=second_run, **OPTIONS)
    assert contents(tmp_path / "out") == whole


@pytest.mark.slow
def test_another_process_writes_the_same_bytes(tmp_path, tiny_model, text):
    shards.harvest(tiny_model, text, tmp_path / "here", layer=1, context=16, batch_size=10)
    flags = ["--layer=1", "--context=16", "--batch-size=10", "--out", tmp_path / "there"]
    words = [sys.executable, "-m", "vortex_rs", "harvest", tiny_model, text, *flags]
    shown = subprocess.run(words, capture_output=True, text=True, check=True).stderr
    assert "90.0/90.0" in shown and "tokens/s" in shown
    assert contents(tmp_path / "there") == contents(tmp_path / "here")
