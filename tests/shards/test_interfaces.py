"""Packages use each other only through their declared interfaces."""

import re
from pathlib import Path

import pytest

import vortex_rs

ATLAS, SHARDS = "vortex_rs.atlas._distributed", "vortex_rs.shards._interface"


@pytest.mark.parametrize(
    ("package", "allowed"),
    [
        ("shards", {ATLAS}),
        ("_harvest", {ATLAS, SHARDS, "vortex_rs.atlas.torch.interface"}),
        ("_report", {ATLAS, SHARDS}),
        ("cli", {ATLAS, SHARDS}),
    ],
)
def test_no_package_reaches_into_another(package, allowed):
    files = (Path(vortex_rs.__file__).parent / package).rglob("*.py")
    source = "".join(path.read_text("utf-8") for path in files)
    used = re.findall(r"vortex_rs\.(?:atlas|shards|_harvest|_report)\.[\w.]+", source)
    assert {name for name in used if name.split(".")[1] != package} == allowed
    assert not re.findall(r"(?<!vortex_rs\.)(?:atlas|fitter|fitted)\._\w+", source)
