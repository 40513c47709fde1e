"""The SAELens and sparsify examples, in the environment that `make test` makes for those tools."""

import os
import re
import shutil
import subprocess
from pathlib import Path
from pydoc_data.topics import topics

import pytest
import torch
import transformers

import vortex_rs as vx

ROOT = Path(__file__).parents[1]
PYTHON = ROOT / ".venv-saelens" / "bin" / "python"

pytestmark = [
    pytest.mark.skipif(not PYTHON.exists(), reason="SAELens and sparsify are not installed"),
    pytest.mark.slow,
]


@pytest.fixture(scope="module")
def trained_model(tmp_path_factory, tiny_model):
    """The tiny model after a little training. A random one's loss would not depend on an edit."""
    folder = shutil.copytree(tiny_model, tmp_path_factory.mktemp("trained") / "model")
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    ids = torch.tensor(tokenizer("\n".join(topics.values())).input_ids[: 100 * 8 * 128])
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
    for batch in ids.view(8, 100, 128).transpose(0, 1):
        optimizer.zero_grad()
        model(batch, labels=batch).loss.backward()
        optimizer.step()
    model.save_pretrained(folder)
    return folder


@pytest.fixture
def example(tmp_path):
    """Runs an example in a new process with no network, and gives the figures that it prints."""
    # Only the package under test goes on the path, and not the others that are installed beside it.
    (tmp_path / "path").mkdir()
    (tmp_path / "path" / "vortex_rs").symlink_to(Path(vx.__file__).parent)
    folders = {"PYTHONPATH": str(tmp_path / "path"), "HF_HOME": str(tmp_path / "home")}

    def run(tool, command, *options):
        done = subprocess.run(
            [PYTHON, ROOT / "examples" / f"with_{tool}.py", command, "sae", *options],
            cwd=tmp_path,
            env=os.environ | folders | {"HF_HUB_OFFLINE": "1"},
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stderr
        return {name: float(x) for name, x in re.findall(r"^(with.*): (.*)$", done.stdout, re.M)}

    return run


def assert_the_dictionary_restores_most_of_the_loss(losses):
    plain = losses["without the dictionary"]
    error = abs(losses["with it, by splice"] - plain)
    assert 0 < error < (losses["with zeros in its place"] - plain) / 4


def test_run_evals_of_saelens_gives_the_cross_entropy_of_splice(example, trained_model):
    example("saelens", "train", "--model", trained_model, "--layer=2")
    losses = example("saelens", "evaluate")
    assert losses["with it, by run_evals"] == pytest.approx(losses["with it, by splice"], abs=1e-5)
    assert_the_dictionary_restores_most_of_the_loss(losses)


def test_sparsify_trains_on_an_mlp(example, trained_model, tmp_path):
    example("sparsify", "train", "--model", trained_model, "--layer=model.layers.0.mlp")
    assert (tmp_path / "sae" / "dictionary" / "layers.0.mlp.clean").is_dir()
    assert_the_dictionary_restores_most_of_the_loss(
        example("sparsify", "evaluate", "--model", trained_model)
    )
