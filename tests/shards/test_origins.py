"""An atlas knows what it was fitted on, and refuses anything else."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

from tests.atlas.corpus import corpus
from tests.shards.files import command, contents, refusal, save, skip_plots
from vortex_rs import Atlas, shards

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
X, IDS = corpus()
USES = {
    "fit": lambda path, **options: shards.fit(["own.safetensors", path], **options),
    "apply": lambda path, **options: shards.apply("atlas", path, f"{path}.out", **options),
    "score": lambda path, **options: shards.score("atlas", path, **options),
    "report": lambda path, **options: shards.report("atlas", path, "report.html", **options),
}


@pytest.fixture(autouse=True)
def _in_a_folder_with_an_atlas(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shards.fit(harvested("own"), max_norm=10).save("atlas")


def harvested(name, **changes):
    """A change to None leaves that key out."""
    origin = {
        "model": "small",
        "layer": "2",
        "digest": json.dumps({"float32": "a1", "signs": "s1"}),
        "dtype": "float32",
        "weights": "w1",
    } | changes
    metadata = {key: value for key, value in origin.items() if value is not None}
    safetensors.numpy.save_file({"x": X, "token_ids": IDS}, f"{name}.safetensors", metadata)
    return f"{name}.safetensors"


def test_info_shows_the_origin():
    found = command("info", "atlas")
    assert (found["model"], found["layer"]) == ("small", 2)
    assert found["digest"] == {"float32": "a1", "signs": "s1", "harvest-float32": "w1"}
    assert found["outlier_threshold"] > 0


@pytest.mark.parametrize("use", USES)
def test_other_shards_are_refused_unless_that_is_intended(tmp_path, monkeypatch, use):
    skip_plots(monkeypatch)
    [clean] = shards.apply("atlas", harvested("own"), "clean").written
    retrained = json.dumps({"float32": "a2", "signs": "s1"})
    for path, found in [
        (harvested("deeper", layer="5"), "raw activations of small, layer 5"),
        (harvested("named", model="large", digest=None, weights=None), "of large, layer 2"),
        (harvested("retrained", digest=retrained), "other weights"),
        (harvested("old-retrained", digest=None, weights="w2"), "other weights"),
        (clean, "cleaned activations of small, layer 2"),
    ]:
        before = contents(tmp_path)
        with pytest.raises(ValueError, match=f"raw activations of small, layer 2.*{found}.*origin"):
            USES[use](path)
        assert contents(tmp_path) == before
        USES[use](path, check_origin=False)


@pytest.mark.parametrize("use", ["fit", "score"])
def test_the_same_weights_or_an_unknown_origin_are_accepted(tmp_path, use):
    for path in [
        harvested("renamed", model="org/copy"),
        harvested("half", digest=json.dumps({"signs": "s1"}), dtype="bfloat16", weights="w9"),
        harvested("old", model="/home/ada/models/small/", digest=None, weights=None),
        harvested("foreign", digest="0123abc", weights=None),
        save(tmp_path / "unknown.npz", {"x": X, "token_ids": IDS}),
    ]:
        found = USES[use](path)
        assert (found.model, found.layer) == ("small", 2) if use == "fit" else found.absorbed > 0


def test_an_atlas_of_cleaned_shards_is_for_cleaned_shards():
    shards.apply("atlas", harvested("own"), "clean")
    shards.fit("clean").save("again")
    shards.score("again", "clean")
    with pytest.raises(ValueError, match=r"fitted on cleaned .* has raw"):
        shards.score(Atlas.load("again"), harvested("own"))


@pytest.mark.parametrize("suffix", [".safetensors", ".npz", ".pt", ".arrow", ".npy"])
def test_a_copy_of_a_cleaned_shard_is_known_as_cleaned(tmp_path, suffix):
    raw = save(tmp_path / f"raw{suffix}", {"x": X})
    shards.fit(raw).save("atlas")
    [clean] = shards.apply("atlas", raw, "clean").written
    # A .npy has no room for a mark, so it needs the record in its folder.
    if suffix == ".npy":
        copy = shutil.copytree("clean", "copy", copy_function=shutil.copy)
    else:
        copy = shutil.copy(clean, f"copy{suffix}")
    assert "has cleaned activations" in refusal("apply", "atlas", copy, "--out=twice")


def test_first_rows_unlike_the_sink_are_no_slice_if_their_origin_is_known(tmp_path):
    x = X + 100 * (np.arange(48) == 0)[:, None]
    atlas = shards.fit(save(tmp_path / "sink.npz", {"x": x, "token_ids": IDS}))
    with pytest.raises(ValueError, match="does not look like the sink"):
        shards.score(atlas, save(tmp_path / "slice.npz", {"x": X, "token_ids": IDS}))
    want = atlas.evaluate(X, IDS, positions=np.arange(48))
    assert shards.score(atlas, harvested("windows", context="48")).absorbed == want.absorbed
    shards.apply(atlas, "sink.npz", "clean")
    assert shards.score(atlas, "clean", check_origin=False).before["position"] < 0.1


def test_an_atlas_of_mixed_shards_records_only_what_they_agree_on(monkeypatch):
    skip_plots(monkeypatch)
    words = ["fit", harvested("own"), harvested("deeper", layer="5"), "--out=mixed"]
    assert all(side in refusal(*words) for side in ("layer 2 in", "layer 5 in"))
    found = command(*words, "--no-check-origin", "--report=page.html")
    assert (found["model"], found["digest"]["float32"], found.get("layer")) == ("small", "a1", None)

    other = harvested("other", digest=json.dumps({"float32": "a2", "signs": "s1"}))
    found = command("fit", harvested("own"), other, "--out=mixed", "--no-check-origin")
    assert (found.get("model"), found.get("digest"), found["layer"]) == (None, None, 2)


@pytest.mark.parametrize("hook", ["blocks.{}.hook_resid_post", "model.layers.{}", "layer_{}"])
def test_arrays_named_after_other_places_in_the_model(tmp_path, hook):
    first, second = (save(tmp_path / f"{n}.arrow", {hook.format(n): X}) for n in (1, 2))
    assert hook.format(2) in refusal("fit", first, second, "--out=a")
    command("fit", first, "--out=a")
    assert hook.format(1) in refusal("score", "a", second)


@pytest.mark.slow
def test_nothing_that_is_written_holds_an_absolute_path(tmp_path):
    old = Path(harvested("old", model="/home/ada/models/small", digest=None)).absolute()
    ids = save(tmp_path / "ids.npy", {"x": IDS})
    empty = {"x": X[:0], "token_ids": IDS[:0]}
    safetensors.numpy.save_file(empty, "empty.safetensors", {"model": "/home/ada/models/small"})
    command("fit", old, "--out=new/atlas", "--report=new/report.html")
    command("apply", "new/atlas", old, "empty.safetensors", "--out=new/clean", "--token-ids", ids)
    assert Atlas.load("new/atlas").model == "small"
    for name, content in contents(tmp_path / "new").items():
        assert b"/home/ada" not in content and tmp_path.name.encode() not in content, name
