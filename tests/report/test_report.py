import html.parser

import numpy as np
import pytest
import safetensors.numpy

import vortex_rs as vx
from tests.atlas.corpus import TAME, chat, corpus
from tests.shards.files import command, save, save_corpus, skip_plots
from tests.shards.marks import slow
from vortex_rs import shards
from vortex_rs._report import page, run
from vortex_rs._report.data import ReportData
from vortex_rs.atlas._rows import Batch
from vortex_rs.shards import _shard


class Page(html.parser.HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links = [], []
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name.endswith(("href", "src"))]


@pytest.mark.parametrize(
    ("flags", "figures"),
    [([], 5), slow(["--positional-harmonics=0", "--token-frequency-degree=0"], 3)],
)
def test_the_report_stands_alone_and_keeps_text_as_text(tmp_path, flags, figures):
    x, ids = corpus()
    folder, report = tmp_path / "a&b", tmp_path / "report.html"
    folder.mkdir()

    metadata = {"model": "<script>alert(1)</script>", "layer": "3"}
    safetensors.numpy.save_file({"x": x, "token_ids": ids}, folder / "a.safetensors", metadata)
    command("fit", folder, "--out", tmp_path / "atlas", "--report", report, *flags)
    parsed = Page(report)
    assert (parsed.tags.count("svg"), parsed.tags.count("script")) == (figures, 0)
    assert all(link.startswith(("#", "data:")) for link in parsed.links)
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
    monkeypatch.setattr(page, "write", lambda data, *_: found.append(data))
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
    skip_plots(monkeypatch)
    path, out = save(tmp_path / "a.npz", {"x": corpus()[0]}), tmp_path / "page.html"
    shards.report(shards.fit(path, max_norm=None), path, out)
    assert "outliers" not in out.read_text("utf-8")
    shards.report(atlas := shards.fit(path, max_norm=10), path, out)
    assert f"norm over {atlas.outlier_threshold:.3g}" in out.read_text("utf-8")


def test_the_report_and_fit_count_the_tokens_of_shared_prefixes(tmp_path):
    x, ids, _ = chat()
    path, out = save(tmp_path / "a.npz", {"x": x, "token_ids": ids}), tmp_path / "page.html"
    printed = command("fit", path, "--out", tmp_path / "atlas", "--report", out)
    count = len(vx.Atlas.load(tmp_path / "atlas").prefix_pairs)
    assert count >= 12 and printed["n_prefix_pairs"] == count
    assert f"shared prefixes</dt><dd>{count}<" in out.read_text("utf-8")


def test_the_report_leads_with_held_out_figures(tmp_path, monkeypatch):
    skip_plots(monkeypatch)
    x, ids = corpus(40)
    x = x + np.random.default_rng(1).normal(size=(200, 19))[ids]
    save_corpus(tmp_path / "in", x=x, token_ids=ids)
    words = ["fit", tmp_path / "in", "--out", tmp_path / "atlas", "--report", tmp_path / "page"]

    def lead(*flags):
        found = command(*words, *flags).get("held_out")
        return found, (tmp_path / "page").read_text("utf-8").partition("<h2>The fit")[0]

    found, text = lead("--holdout=0.1")
    assert f"{found['before']['frequency']:.2%} → {found['after']['frequency']:.2%}" in text
    assert "192 held-out rows" in text and "--token-effects" not in text
    text = lead()[1]
    assert "1,920 rows of these files" in text and "--holdout" in text
