"""The manual's examples run, its links lead somewhere, and public names are documented."""

import importlib
import inspect
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.M | re.S)


@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "python")], ids=lambda p: p.name)
def test_python_examples(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(compile("\n".join(blocks(page, "python")), page, "exec"), {"__name__": "example"})


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", [p for p in PAGES if p.stem in ("README", "corpus", "harvest")], ids=lambda p: p.name
)
def test_command_examples(page, tmp_path, tiny_model):
    """With a small local model in place of the download."""
    lines = [line for block in blocks(page, "sh") for line in block.splitlines()]
    script = "\n".join(line for line in lines if line.startswith("vortex-rs "))
    script = script.replace("distilbert/distilgpt2", str(tiny_model))
    text = (ROOT / "README.md").read_text("utf-8")
    (tmp_path / "book.txt").write_text(text, "utf-8")
    records = (json.dumps({"text": part}) for part in text.split("\n## "))
    (tmp_path / "corpus.jsonl").write_text("\n".join(records))
    path = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    subprocess.run(["sh", "-ec", script], cwd=tmp_path, env=os.environ | path, check=True)
    assert list((tmp_path / "clean").glob("*.safetensors"))


def test_links():
    for page in PAGES:
        for target in re.findall(r"\]\(([^):#]+)[)#]", page.read_text("utf-8")):
            assert (page.parent / target).exists(), (page.name, target)


@pytest.mark.parametrize("name", ["", ".torch", ".mamba", ".shards", ".testing"])
def test_public_names_have_docstrings(name):
    module = importlib.import_module(f"vortex_rs{name}")
    for public in filter(callable, (getattr(module, each) for each in module.__all__)):
        members = [x for key, x in vars(public).items() if not key.startswith("_")]
        for each in [
            public,
            *(x for x in members if inspect.isfunction(x) or isinstance(x, property)),
        ]:
            # A dataclass or named tuple with no docstring is given its signature for one.
            text = each.__doc__ if each is public else inspect.getdoc(each)
            assert text and not text.startswith(f"{public.__name__}("), each
