import dataclasses

import numpy as np
import pytest
import safetensors.numpy
from click.testing import CliRunner

import vortex_rs as vx
from tests.atlas.corpus import TAME, assert_same_atlas, corpus
from tests.shards.files import command, refusal, save, save_corpus, skip_plots
from vortex_rs import _native, shards
from vortex_rs.cli import _demo, main


def test_fit_has_a_flag_for_each_field_and_info_agrees(tmp_path):
    x, ids = corpus()
    save_corpus(tmp_path / "in", x=x, token_ids=ids)
    config, out = (
        vx.AtlasConfig(3, 50.0, 1, 0.5, 2, 30, 0.3),
        tmp_path / "new" / "atlas.safetensors",
    )
    flags = [f"--{k.replace('_', '-')}={value}" for k, value in dataclasses.asdict(config).items()]
    fitted, want = (
        command("fit", tmp_path / "in", "--out", out, *flags),
        vx.fit_atlas(x, ids, config=config),
    )
    assert_same_atlas(vx.Atlas.load(out), want)
    assert fitted == command("info", out) | {"warnings": []}
    assert fitted["variance_absorbed"] == pytest.approx(want.variance_absorbed)
    assert fitted["config"] == dataclasses.asdict(config)
    assert "sink_positions is '-1'" in refusal(
        "fit", tmp_path / "in", "--out", out, "--sink-positions=-1"
    )


@pytest.mark.parametrize(("given", "base"), [(None, 1e5), (10_000, 1e4), (50, 50)])
def test_the_recorded_rotary_base_serves_unless_one_is_given(tmp_path, given, base):
    x, ids = corpus()
    path = tmp_path / "a.safetensors"
    safetensors.numpy.save_file({"x": x, "token_ids": ids}, path, {"rope_base": "100000.0"})
    settings = {"token_effects": 10} | ({"rope_base": given} if given else {})
    want = vx.fit_atlas(x, ids, config=vx.AtlasConfig(rope_base=base, token_effects=10))
    atlas = shards.fit(path, config=vx.AtlasConfig(**settings))
    assert atlas.config == want.config
    np.testing.assert_allclose(atlas.transform(x, ids), want.transform(x, ids), atol=1e-6)
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]
    assert command("fit", path, "--out", tmp_path / "atlas", *flags)["config"]["rope_base"] == base


def test_info_alone():
    found = command("info")
    assert (found["isa"], found["backends"]["rust"]["available"]) == (_native.isa(), True)


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_outliers_are_left_out(tmp_path, isa, dtype):
    x, ids = corpus(dtype=dtype)
    x[:, 0] *= 100
    outliers = np.zeros(ids.shape, bool)
    outliers[[1, 5, 9], [7, 20, 33]] = True
    x[outliers] *= 100
    save_corpus(tmp_path / "in", x=x, token_ids=ids)
    words = ["fit", tmp_path / "in", "--out", tmp_path / "atlas"]
    assert command(*words, "--max-norm=none")["n_rows"] == ids.size
    assert command(*words, "--max-norm=10")["n_rows"] == ids.size - 3
    config = dataclasses.replace(TAME, sink_positions="auto")
    atlas = shards.fit(tmp_path / "in", config=config, max_norm=10)
    counts = np.bincount(ids.ravel())
    assert_same_atlas(
        atlas, vx.fit_atlas(x, ids, exclude=outliers, token_counts=counts, config=config)
    )
    assert (atlas.sink_positions, atlas.n_rows) == (1, ids.size - 3)
    assert shards.fit(tmp_path / "in", config=TAME, max_norm=10).n_rows == ids.size - 15


def test_the_limit_is_a_multiple_of_the_median(tmp_path, rng):
    x = rng.normal(size=(9, 51, 19)) * rng.lognormal(size=(9, 51, 1))
    norms = np.linalg.norm(x, axis=-1)
    atlas = shards.fit(save(tmp_path / "x.npy", {"x": x}), config=TAME, max_norm=2)
    assert atlas.n_rows == (norms <= 2 * np.median(norms)).sum()


def test_the_demo_prints_its_figures_and_writes_a_report(tmp_path, monkeypatch):
    skip_plots(monkeypatch)
    x, ids = corpus(16, dtype=np.float32)
    monkeypatch.setattr(_demo, "_activations", lambda: (ids, [x, x]))
    report = tmp_path / "report.html"
    result = CliRunner().invoke(main, ["demo", "--report", str(report)], catch_exceptions=False)
    assert result.exit_code == 0, result.stderr
    assert "position, before -> after" in result.stdout and "times faster" in result.stdout
    assert f"On {ids[12:].size} held-out rows" in report.read_text("utf-8")
