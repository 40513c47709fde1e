"""An atlas knows what it was fitted on, and says so when given something else."""

import pytest
import safetensors.numpy

from tests.atlas.corpus import corpus
from tests.shards.files import command, save
from vortex_rs import Atlas, shards

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
X, IDS = corpus()
USES = {
    "apply": lambda path: shards.apply("atlas", path, "out"),
    "score": lambda path: shards.score("atlas", path),
    "report": lambda path: shards.report("atlas", path, "report.html"),
}


@pytest.fixture(autouse=True)
def _in_a_folder_with_an_atlas(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shards.fit(harvested("small", 2), max_norm=10).save("atlas")


def harvested(model, layer):
    path, origin = f"{model}-{layer}.safetensors", {"model": model, "layer": str(layer)}
    safetensors.numpy.save_file({"x": X, "token_ids": IDS}, path, origin)
    return path


def test_info_shows_the_origin():
    found = command("info", "atlas")
    assert (found["model"], found["layer"]) == ("small", 2)
    assert found["outlier_threshold"] > 0


@pytest.mark.parametrize("use", USES)
def test_other_shards_get_a_warning_that_names_both_sides(tmp_path, use):
    USES[use](harvested("small", 2))
    USES[use](save(tmp_path / "unknown.npz", {"x": X, "token_ids": IDS}))
    [clean] = shards.apply("atlas", harvested("small", 2), "clean").written
    for path, found in [
        (harvested("small", 5), "raw activations of small, layer 5"),
        (harvested("large", 2), "raw activations of large, layer 2"),
        (clean, "cleaned activations of small, layer 2"),
    ]:
        with pytest.warns(UserWarning, match=f"raw activations of small, layer 2, but .* {found}"):
            USES[use](path)


def test_an_atlas_of_cleaned_shards_is_for_cleaned_shards():
    shards.apply("atlas", harvested("small", 2), "clean")
    shards.fit("clean").save("again")
    shards.score("again", "clean")
    with pytest.warns(UserWarning, match="fitted on cleaned .* has raw"):
        shards.score(Atlas.load("again"), harvested("small", 2))


def test_layers_mixed_in_one_fit(tmp_path):
    found = command("fit", harvested("small", 2), harvested("small", 5), "--out=mixed")
    [warning] = found["warnings"]
    assert all(side in warning for side in ("layer 2 in", "layer 5 in"))
    assert (found["model"], found.get("layer")) == ("small", None)

    hooks = [f"blocks.{n}.hook_resid_post" for n in (1, 2)]
    with pytest.warns(UserWarning, match=".*".join(hooks)):
        shards.fit([save(tmp_path / f"{hook}.arrow", {hook: X}) for hook in hooks])
