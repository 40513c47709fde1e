"""Harvests that earlier releases wrote."""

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
    folder = shutil.copytree(FIXTURES / "released" / "harvest", tmp_path / "acts")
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
