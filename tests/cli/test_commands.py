import dataclasses
import html.parser
import re
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import vortex_rs as vx
from tests.atlas.corpus import TAME, assert_same_atlas, corpus
from tests.shards.files import command, refusal, save, save_corpus
from vortex_rs import _native, shards
from vortex_rs._report import page as _page
from vortex_rs._report import run
from vortex_rs._report.data import ReportData
from vortex_rs.atlas._rows import Batch
from vortex_rs.shards import _shard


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


class Page(html.parser.HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links = [], []
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name.endswith(("href", "src"))]


@pytest.mark.parametrize(
    ("flags", "figures"), [([], 5), (["--positional-harmonics=0", "--token-frequency-degree=0"], 3)]
)
def test_the_report_stands_alone_and_keeps_text_as_text(tmp_path, flags, figures):
    x, ids = corpus()
    folder, report = tmp_path / "a&b", tmp_path / "report.html"
    folder.mkdir()

    metadata = {"model": "<script>alert(1)</script>", "layer": "3"}
    safetensors.numpy.save_file({"x": x, "token_ids": ids}, folder / "a.safetensors", metadata)
    command("fit", folder, "--out", tmp_path / "atlas", "--report", report, *flags)
    page = Page(report)
    assert (page.tags.count("svg"), page.tags.count("script")) == (figures, 0)
    assert all(link.startswith(("#", "data:")) for link in page.links)
    assert "a&amp;b: &lt;script&gt;" in report.read_text("utf-8")


def test_the_plotted_curves_flatten():
    x, ids = corpus(400)
    data = ReportData(vx.fit_atlas(x, ids, config=TAME))
    data.add(Batch(x, ids, None, None, None, None))
    for means in (data.helix, data.trend):
        _, before, after = means.result()
        assert after.std(0).max() < 0.1 * before.std(0).min()


def data_of(monkeypatch, atlas, inputs):
    found = []
    monkeypatch.setattr(_page, "write", lambda data, *_: found.append(data))
    shards.report(atlas, inputs, "unused.html")
    return found[0]


def test_a_sample_for_the_report_has_every_position(tmp_path, monkeypatch):
    x, ids = corpus(32, 256)
    save_corpus(tmp_path / "in", count=32, x=x, token_ids=ids)
    monkeypatch.setattr(run, "_SAMPLE", x.size // 4)
    monkeypatch.setattr(_shard, "PIECE_ROWS", 64)
    data = data_of(monkeypatch, shards.fit(tmp_path / "in"), tmp_path / "in")
    assert data.helix.result()[0].tolist() == list(range(256))
    assert 7 * 256 <= data.n_rows <= 9 * 256


def test_the_report_plots_the_rows_of_the_fit(tmp_path, monkeypatch):
    x, ids = corpus()
    x[[1, 5, 9], [7, 2, 33]] *= 1000
    path = save(tmp_path / "a.npz", {"x": x, "token_ids": ids})
    atlas = shards.fit(path, max_norm=10, exclude_tokens=[199, 2])
    data = data_of(monkeypatch, atlas, path)
    assert data.n_rows == atlas.n_rows < (ids != 2).sum()
    assert data.norms.result()[1].max() < 50


def test_the_report_says_which_rows_were_outliers(tmp_path, monkeypatch):
    monkeypatch.setattr(_page, "_section", lambda *_: "")
    path, page = save(tmp_path / "a.npz", {"x": corpus()[0]}), tmp_path / "page.html"
    shards.report(shards.fit(path, max_norm=None), path, page)
    assert "outliers" not in page.read_text("utf-8")
    shards.report(atlas := shards.fit(path, max_norm=10), path, page)
    assert f"norm over {atlas.outlier_threshold:.3g}" in page.read_text("utf-8")


def test_shards_use_the_atlas_through_its_interface():
    package = Path(shards.__file__).parent
    source = "".join(path.read_text("utf-8") for path in package.rglob("*.py"))
    assert set(re.findall(r"vortex_rs\.atlas[\w.]*", source)) == {"vortex_rs.atlas._distributed"}
    assert not re.findall(r"(?:atlas|fitter|fitted)\._(?!distributed)\w+", source)
