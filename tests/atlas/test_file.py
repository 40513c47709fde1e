import json
import pickle
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import vortex_rs as vx
from tests.atlas.corpus import assert_same_atlas, corpus

FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.mark.parametrize("sinks", [0, 2, "auto"])
@pytest.mark.parametrize("rows", ["token_ids", "log_frequency", "covariates"])
def test_a_loaded_atlas_is_the_same_bit_for_bit(tmp_path, sinks, rows):
    x, ids = corpus()
    x[:, 0] += 500
    given = {rows: ids if rows == "token_ids" else -np.sqrt(ids)}
    atlas = vx.fit_atlas(x, **given, config=vx.AtlasConfig(ridge=1e-3, sink_positions=sinks))
    atlas.save(tmp_path / "atlas")
    loaded = vx.Atlas.load(str(tmp_path / "atlas"))
    assert_same_atlas(loaded, atlas, 0)
    for name in (
        "config",
        "factorization",
        "absorbed_by_block",
        "noise_floor",
        "frequency_moments",
    ):
        assert getattr(loaded, name) == getattr(atlas, name)
    assert np.array_equal(loaded.transform(x, **given), atlas.transform(x, **given))
    assert [path.name for path in tmp_path.iterdir()] == ["atlas"]


def test_version_1_still_opens():
    atlas = vx.Atlas.load(FIXTURES / "atlas-v1.safetensors")
    with np.load(FIXTURES / "atlas-v1-rows.npz") as rows:
        clean = atlas.transform(rows["x"], rows["token_ids"], covariates=rows["covariates"])
        np.testing.assert_allclose(clean, rows["clean"], atol=1e-10)
        assert atlas.variance_absorbed == rows["variance_absorbed"]
    assert (atlas.sink_positions, atlas.n_rows, atlas.config.rope_base) == (1, 96, 30)


def test_version_2_and_its_pickles_still_open():
    with np.load(FIXTURES / "atlas-v2-rows.npz") as file:
        x, ids, clean = file["x"], file["token_ids"], file["clean"]
    atlas, fitter = pickle.loads((FIXTURES / "atlas-and-fitter-v2.pickle").read_bytes())
    for each in (vx.Atlas.load(FIXTURES / "atlas-v2.safetensors"), atlas, fitter.finish()):
        np.testing.assert_allclose(each.transform(x, ids), clean, atol=1e-10)
        assert each.noise_floor == pytest.approx(atlas.noise_floor)
        assert (each.sink_positions, len(each.effect_token_ids)) == (1, 5)
    twice = vx.AtlasFitter(atlas.config, np.bincount(ids.ravel())).update(x, ids).update(x, ids)
    assert_same_atlas(fitter.update(x, ids).finish(), twice.finish())


def test_version_3_still_opens():
    atlas = vx.Atlas.load(FIXTURES / "atlas-v3.safetensors")
    with np.load(FIXTURES / "atlas-v3-rows.npz") as rows:
        x, ids = rows["x"], rows["token_ids"]
        np.testing.assert_allclose(atlas.transform(x, ids), rows["clean"], atol=1e-10)
        assert np.array_equal(atlas.keep_mask(x, ids), rows["keep"])
    assert (len(atlas.prefix_pairs), atlas.layer) == (4, "layers.0.mlp")


def test_every_atlas_is_saved_as_version_3_with_its_whole_config(tmp_path):
    x, ids = corpus()
    for effects in (0, 7, "all"):
        config = vx.AtlasConfig(token_effects=effects, token_shrinkage=0.3)
        atlas = vx.fit_atlas(x, ids, config=config)
        atlas.save(tmp_path / "atlas")
        with safetensors.safe_open(tmp_path / "atlas", "numpy") as file:
            metadata = file.metadata()
        fields = json.loads(metadata["atlas"])
        assert (metadata["format_version"], fields["config"]) == ("3", asdict(config))
        assert "unused_config" not in fields
        loaded = vx.Atlas.load(tmp_path / "atlas")
        assert_same_atlas(loaded, atlas, 0)
        assert (loaded.config, loaded.noise_floor) == (config, atlas.noise_floor)
        assert loaded.absorbed_by_block == atlas.absorbed_by_block
        assert np.array_equal(loaded.transform(x, ids), atlas.transform(x, ids))


@pytest.mark.parametrize("version", [1, 2, 3])
def test_damage_anywhere_is_refused(tmp_path, version):
    good = (FIXTURES / f"atlas-v{version}.safetensors").read_bytes()
    path = tmp_path / "bad.safetensors"
    flipped = [good[:i] + bytes([good[i] ^ 1]) + good[i + 1 :] for i in range(0, len(good), 7)]
    for content in [b"", good[:5], good[:200], good[:-1], good + b"0", *flipped]:
        path.write_bytes(content)
        with pytest.raises(ValueError, match=r"bad\.safetensors"):
            vx.Atlas.load(path)


def test_newer_and_foreign_files_are_refused(tmp_path):
    arrays, path = {"x": np.ones(3)}, tmp_path / "other.safetensors"
    with safetensors.safe_open(FIXTURES / "atlas-v1.safetensors", "numpy") as file:
        metadata = file.metadata()
    assert (metadata["format_version"], json.loads(metadata["atlas"])["rank"]) == ("1", 8)
    for changed, message in [
        (metadata | {"format_version": "4"}, "version 4.*Upgrade"),
        ({}, "lacks"),
    ]:
        safetensors.numpy.save_file(arrays, path, changed)
        with pytest.raises(ValueError, match=message):
            vx.Atlas.load(path)
    with pytest.raises(FileNotFoundError, match="absent"):
        vx.Atlas.load(tmp_path / "absent")


@pytest.mark.parametrize("effects", [0, 9])
def test_pickles_whose_buffers_arrive_unaligned(effects):
    def sent(value):
        buffers = []
        data = pickle.dumps(value, 5, buffer_callback=buffers.append)
        return pickle.loads(data, buffers=[memoryview(b"0" + bytes(b))[1:] for b in buffers])

    x, ids = corpus()
    config = vx.AtlasConfig(sink_positions=1, token_effects=effects)
    fitter = vx.AtlasFitter(config, np.bincount(ids.ravel()))
    atlas = sent(sent(sent(fitter).update(x, ids)).finish())
    fitter.update(x, ids)
    assert np.array_equal(atlas.transform(x, ids), fitter.finish().transform(x, ids))
    assert atlas.score(x, ids) == pytest.approx(atlas.variance_absorbed)
