"""Harvests, and records of `apply`, that earlier releases wrote."""

import hashlib
import json
import os
import pickle
import shutil
from pathlib import Path

import pytest

from tests.shards.files import contents
from vortex_rs import shards

FIXTURES = Path(__file__).parents[1] / "fixtures"
OPTIONS = {"layer": 1, "context": 16, "batch_size": 1}


@pytest.fixture
def text(tmp_path):
    (tmp_path / "a.txt").write_text(
        "The first record has a few words, and so fills some windows.\n"
    )
    return tmp_path / "a.txt"


def test_the_first_releases_shards_are_read_and_not_added_to(tmp_path, tiny_model, text):
    folder = shutil.copytree(FIXTURES / "released" / "983bbde" / "harvest", tmp_path / "acts")
    atlas = shards.fit(folder)
    # 61 bytes, and a start token in each of five windows.
    assert (atlas.n_rows, atlas.config.rope_base) == (66, 500)
    before = contents(folder)
    with pytest.raises(ValueError, match="would be mixed"):
        shards.harvest(tiny_model, text, folder, **OPTIONS)
    assert contents(folder) == before


def test_an_unfinished_harvest_is_known_by_its_marker(tiny_model, text, tmp_path):
    folder = shutil.copytree(FIXTURES / "harvest-unfinished", tmp_path / "acts")
    with pytest.raises(ValueError, match="unfinished harvest"):
        shards.fit(folder)
    assert shards.fit(folder.glob("*.safetensors")).n_rows == 32
    with pytest.raises(ValueError, match="its model is tiny, and not"):
        shards.harvest(tiny_model, text, folder, **OPTIONS)


@pytest.mark.parametrize("version", [1, 2])
def test_a_record_of_apply_still_marks_its_output_as_cleaned_and_done(tmp_path, version):
    folder = shutil.copytree(FIXTURES / f"apply-v{version}", tmp_path / "run").resolve()
    atlas, raw, clean = folder / "atlas.safetensors", folder / "a.npy", folder / "clean"
    with pytest.raises(ValueError, match="has cleaned activations"):
        shards.score(atlas, clean)

    # A checkout keeps neither the files' times nor their folder.
    path = clean / ".vortex-rs" / "a.npy.json"
    record = json.loads(path.read_bytes())
    record["input"][0] = str(raw) if version == 1 else hashlib.sha256(bytes(raw)).hexdigest()[:32]
    path.write_text(json.dumps(record))
    for path, field in ((raw, "input"), (clean / "a.npy", "output")):
        os.utime(path, ns=(record[field][-1],) * 2)
    assert shards.apply(atlas, raw, clean).skipped == [clean / "a.npy"]
    assert shards.apply(shards.fit(raw), raw, clean).written == [clean / "a.npy"]


def test_a_released_result_of_apply_unpickles():
    # Both releases pickle `Applied([], [])` as these bytes, with protocol 2.
    stored = (
        b"\x80\x02cvortex_rs.shards._apply\nApplied\nq\x00)\x81q\x01}q\x02"
        b"(X\x07\x00\x00\x00writtenq\x03]q\x04X\x07\x00\x00\x00skippedq\x05]q\x06ub."
    )
    assert pickle.loads(stored) == shards.Applied([], [])


@pytest.mark.parametrize(
    ("module", "name"),
    [
        ("_apply", "apply"),
        ("_fit", "fit"),
        ("_harvest", "harvest"),
        ("_harvest.run", "harvest"),
        ("_report", "report"),
        ("_score", "score"),
    ],
)
def test_a_released_function_unpickles(module, name):
    assert pickle.loads(f"cvortex_rs.shards.{module}\n{name}\n.".encode()) is getattr(shards, name)
