"""`accelerate` needs a newer transformers than the `hf` extra does."""

import pickle
import tomllib
from pathlib import Path

import pytest

from tests.transformers.families import build
from vortex_rs import accelerate
from vortex_rs._transformers.version import OLDEST


def test_the_check_agrees_with_the_extra():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text("utf-8"))
    assert f"transformers>={OLDEST}" in project["project"]["optional-dependencies"]["accelerate"]


@pytest.mark.parametrize("version", ["5.9.0", "5.27.0"])
def test_an_older_release_is_refused(monkeypatch, version):
    model, stored = build("mamba"), pickle.dumps(accelerate(build("mamba")))
    classes = list(map(type, model.modules()))
    monkeypatch.setattr("transformers.__version__", version)
    for call in (lambda: accelerate(model), lambda: pickle.loads(stored)):
        with pytest.raises(ImportError, match=f"transformers {OLDEST} or later, but {version} is"):
            call()
    assert list(map(type, model.modules())) == classes
