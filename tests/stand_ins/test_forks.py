"""A changed copy of `mamba_ssm` runs its own Python on our kernels, and a release is replaced."""

import base64
import hashlib
import importlib
import json
import shutil
import sys
from importlib.machinery import PathFinder

import pytest
import torch

from tests.stand_ins.processes import run, write
from vortex_rs import mamba
from vortex_rs._stand_ins import STUBS

FORK = {
    "mamba_ssm/__init__.py": "from mamba_ssm.modules.both_ways import Mamba",
    "mamba_ssm/modules/__init__.py": "",
    "mamba_ssm/modules/both_ways.py": """
        import causal_conv1d_cuda, selective_scan_cuda
        from mamba_ssm.ops.triton.layernorm import RMSNorm
        from mamba_ssm.ops.triton.own_kernel import own_kernel

        class Mamba:
            is_fork = True
        """,
    "mamba_ssm/ops/__init__.py": "",
    "mamba_ssm/ops/triton/__init__.py": "raise SystemExit('this needs a GPU')",
    "mamba_ssm/utils/__init__.py": "",
    "mamba_ssm/utils/generation.py": """
        from transformers.generation import GreedySearchDecoderOnlyOutput, SampleDecoderOnlyOutput

        def decode(input_ids, top_k=1, cg=False):
            return top_k, cg
        """,
}


def imported(folder):
    mamba.install()
    sys.path.append(str(folder))
    return importlib.import_module("mamba_ssm")


def record(folder, url=None):
    """Lists the files as an installer would have."""
    lines = []
    for name in FORK:
        digest = hashlib.sha256((folder / name).read_bytes()).digest()
        lines.append(f"{name},sha256={base64.urlsafe_b64encode(digest).rstrip(b'=').decode()},1")
    files = {"METADATA": "Name: mamba_ssm\nVersion: 2.2.4", "RECORD": "\n".join(lines)}
    files |= {"direct_url.json": json.dumps({"url": url})} if url else {}
    write(folder / "mamba_ssm-2.2.4.dist-info", files)


def test_a_fork_runs_on_our_kernels_and_says_so(undone, tmp_path, capsys):
    write(tmp_path, FORK)
    package = imported(tmp_path)
    assert package.Mamba.is_fork and package.modules.both_ways.RMSNorm is mamba.RMSNorm
    assert f"running the mamba_ssm in {tmp_path / 'mamba_ssm'}" in capsys.readouterr().err
    with pytest.raises(NotImplementedError, match=r"does not provide .*own_kernel"):
        package.modules.both_ways.own_kernel()
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module("mamba_ssm.modules.mamba2")


def test_a_forks_generation_gets_its_old_classes_and_no_cuda_graphs(undone, tmp_path):
    write(tmp_path, FORK)
    imported(tmp_path)
    generation = importlib.import_module("mamba_ssm.utils.generation")
    assert generation.SampleDecoderOnlyOutput(sequences=torch.ones(1))["sequences"] == 1
    assert generation.decode(torch.ones(1), top_k=3, cg=True) == (3, False)


@pytest.mark.parametrize(
    ("url", "change", "is_fork"),
    [
        (None, {}, False),
        ("https://github.com/state-spaces/mamba/releases/download/v2.2.4/a.whl", {}, False),
        ("file:///home/Vim/mamba", {}, True),
        (None, {"mamba_ssm/modules/__init__.py": "# changed"}, True),
        (None, {"mamba_ssm/modules/added.py": ""}, True),
    ],
)
def test_only_an_unchanged_release_is_replaced(undone, tmp_path, url, change, is_fork):
    write(tmp_path, FORK)
    record(tmp_path, url)
    write(tmp_path, change)
    assert (imported(tmp_path).Mamba is not mamba.Mamba) == is_fork


def test_a_fork_that_is_installed_as_editable(undone, tmp_path):
    class Editable:
        def find_spec(self, name, path=None, target=None):
            return PathFinder.find_spec(name, [str(tmp_path / "clone")]) if not path else None

    write(tmp_path / "clone", FORK)
    sys.meta_path.append(Editable())
    assert imported(tmp_path).Mamba.is_fork


def test_the_stubs_of_another_environment_are_no_fork(undone, tmp_path):
    assert imported(shutil.copytree(STUBS, tmp_path / "_stand_ins" / "stubs")).Mamba is mamba.Mamba


def test_a_folder_that_only_has_the_name_is_no_fork(undone, tmp_path):
    write(tmp_path, {"mamba_ssm/results.txt": ""})
    assert imported(tmp_path).Mamba is mamba.Mamba


@pytest.mark.slow
def test_run_takes_a_fork_beside_the_script(tmp_path):
    write(tmp_path, FORK | {"train.py": "from mamba_ssm import Mamba; print(Mamba.is_fork)"})
    assert run(tmp_path / "train.py").stdout == "True\n"
