"""SAELens needs an older transformers than `accelerate`, so `make test` installs it apart."""

import dataclasses
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest

import vortex_rs as vx
from tests.atlas.corpus import TAME, assert_same_atlas
from vortex_rs import shards

PYTHON = Path(__file__).parents[2] / ".venv-saelens" / "bin" / "python"


@pytest.mark.skipif(not PYTHON.exists(), reason="SAELens is not installed")
@pytest.mark.slow
def test_its_cache_is_read_and_it_reads_the_cleaned_one(tmp_path, tiny_model):
    def saelens(action, cache):
        script, out = Path(__file__).with_name("saelens_side.py"), tmp_path / f"{action}.npz"
        done = subprocess.run(
            [PYTHON, script, action, tiny_model, tmp_path / cache, out],
            env=os.environ | {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path / "home")},
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stderr
        return np.load(out).values()

    x, ids = saelens("write", "cache")
    config = dataclasses.replace(TAME, sink_positions=2)
    atlas = shards.fit(tmp_path / "cache", config=config)
    assert_same_atlas(atlas, vx.fit_atlas(x, ids, config=config))
    assert len(shards.apply(atlas, tmp_path / "cache", tmp_path / "clean").written) == 3
    clean, same_ids, exclude = saelens("read", "clean")
    np.testing.assert_allclose(clean, atlas.transform(x, ids), atol=1e-7)
    assert np.array_equal(same_ids, ids)
    assert exclude[:, :2].all() and np.array_equal(exclude, ~atlas.keep_mask(x, ids))
