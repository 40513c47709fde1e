"""`install` and `vortex-rs run`."""

import importlib
import json
import os
import pickle
import sys
from pathlib import Path
from types import ModuleType

import pytest
import torch

from tests.stand_ins.processes import python
from tests.transformers.families import FAMILIES, build
from vortex_rs import mamba
from vortex_rs._stand_ins import PACKAGES, STUBS
from vortex_rs.mamba._interface import is_original_imported

PROMISED = {
    "": "Mamba Mamba2 Mamba3 MambaLMHeadModel selective_scan_fn mamba_inner_fn",
    ".modules.mamba_simple": "Mamba Block",
    ".modules.mamba2": "Mamba2",
    ".modules.mamba2_simple": "Mamba2Simple",
    ".modules.mamba3": "Mamba3",
    ".modules.mha": "MHA",
    ".modules.ssd_minimal": "ssd_minimal_discrete segsum segsum_unstable",
    ".utils.torch": "custom_fwd custom_bwd",
    "causal_conv1d_cuda": "causal_conv1d_fwd causal_conv1d_bwd causal_conv1d_update",
    "causal_conv1d.cpp_functions": "causal_conv1d_fwd_function causal_conv1d_bwd_function",
    ".modules.block": "Block",
    ".modules.mlp": "GatedMLP",
    ".models.config_mamba": "MambaConfig",
    ".models.mixer_seq_simple": "MambaLMHeadModel MixerModel create_block _init_weights",
    ".ops.selective_scan_interface": "selective_scan_fn selective_scan_ref mamba_inner_fn "
    "mamba_inner_ref",
    ".ops.triton.layer_norm": "RMSNorm layer_norm_fn rms_norm_fn layer_norm_ref rms_norm_ref",
    ".ops.triton.layernorm": "RMSNorm layer_norm_fn rms_norm_fn layer_norm_ref rms_norm_ref",
    ".ops.triton.layernorm_gated": "RMSNorm LayerNorm rmsnorm_fn layernorm_fn",
    ".ops.triton.ssd_combined": "mamba_chunk_scan_combined mamba_split_conv1d_scan_combined",
    ".ops.triton.selective_state_update": "selective_state_update",
    ".utils.generation": "InferenceParams GenerationMixin",
    ".utils.hf": "load_config_hf load_state_dict_hf",
    "causal_conv1d": "causal_conv1d_fn causal_conv1d_update",
    "causal_conv1d.causal_conv1d_varlen": "causal_conv1d_varlen_states",
    "selective_scan_cuda": "fwd bwd",
    "selective_scan_cuda_core": "fwd bwd",
    "selective_scan_cuda_oflex": "fwd bwd",
}
ROOT = Path(__file__).parents[2]


def test_every_promised_name_imports_and_pickles(undone):
    mamba.install()
    for name, members in PROMISED.items():
        module = importlib.import_module(name if name[:1].isalpha() else f"mamba_ssm{name}")
        for member in (getattr(module, each) for each in members.split()):
            assert pickle.loads(pickle.dumps(member)) is member
            assert member.__module__.startswith("vortex_rs.")
    package = sys.modules["mamba_ssm"]
    assert (package.Mamba, package.modules.block.Block) == (mamba.Mamba, mamba.Block)
    assert package.ops.triton.layer_norm.RMSNorm is mamba.RMSNorm
    assert package.ops.triton.layernorm_gated.RMSNorm is not mamba.RMSNorm
    assert not is_original_imported("mamba_ssm.ops.triton.ssd_combined")


def test_a_second_call_changes_nothing(undone, recwarn):
    first = sys.path[0]
    mamba.install()
    assert sys.path[0] == first
    module, before = importlib.import_module("mamba_ssm"), (sys.path[:], sys.meta_path[:])
    mamba.install()
    assert (sys.path, sys.meta_path) == before and sys.modules["mamba_ssm"] is module
    assert not recwarn


@pytest.mark.parametrize("name", ["mamba_ssm", "causal_conv1d"])
def test_after_the_real_package_it_changes_nothing(undone, name):
    real = sys.modules[name] = ModuleType(name)
    before = sys.path[:], sys.meta_path[:]
    with pytest.warns(UserWarning, match=f"changed nothing.*{name}"):
        mamba.install()
    assert (sys.path, sys.meta_path) == before and sys.modules[name] is real


@pytest.mark.parametrize("name", PACKAGES)
def test_each_stub_gives_its_stand_in(undone, name):
    sys.path.insert(0, str(STUBS))
    module = importlib.import_module(name)
    assert any(
        hasattr(module, each) for each in ("Mamba", "causal_conv1d_fn", "fwd", "causal_conv1d_fwd")
    )
    assert importlib.import_module("mamba_ssm.modules.mamba2").Mamba2 is mamba.Mamba2


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("from mamba_ssm.distributed.tensor_parallel import ParallelEmbeddings", "tensor parallel"),
        ("from mamba_ssm.ops.tilelang.mamba3.mamba3_mimo import mamba3_mimo", "ops.tilelang"),
        ("from mamba_ssm.ops.selective_scan_interface import bimamba_inner_fn", "Vim"),
        ("from mamba_ssm.utils.generation import anything", "provide mamba_ssm.*anything"),
    ],
)
def test_a_name_that_is_lacking_says_so(undone, line, message):
    mamba.install()
    with pytest.raises(ImportError, match=f"vortex-rs.*{message}"):
        exec(line)


@pytest.mark.parametrize(
    ("module", "name"),
    [
        ("ops.triton.layernorm_gated", "_layer_norm_fwd"),
        ("ops.triton.ssd_chunk_state", "_chunk_cumsum_fwd"),
        ("distributed.tensor_parallel", "RowParallelLinear"),
    ],
)
def test_a_name_that_is_seldom_called_raises_only_then(undone, module, name):
    mamba.install()
    exec(f"from mamba_ssm.{module} import {name}", found := {})
    with pytest.raises(NotImplementedError, match=f"does not provide mamba_ssm.{module}.{name}"):
        found[name](1)


def test_a_bad_choice_for_cuda(undone):
    with pytest.raises(ValueError, match="cuda is 'mps'; expected 'cpu' or None"):
        mamba.install(cuda="mps")


WORKERS = """
import importlib.util, sys, torch

def collate(batch):
    from mamba_ssm import Mamba
    return Mamba.__module__, Mamba(4)(torch.ones(1, 3, 4)).shape[1]

if __name__ == "__main__":
    if "--install" in sys.argv:
        import vortex_rs.mamba
        assert "vortex_rs" not in str(importlib.util.find_spec("mamba_ssm"))
        vortex_rs.mamba.install()
    import mamba_ssm
    assert not {"transformers", "triton"} & sys.modules.keys()
    options = {"num_workers": 1, "multiprocessing_context": "spawn", "collate_fn": collate}
    print(*torch.utils.data.DataLoader([0], **options))
"""


@pytest.mark.slow
def test_install_reaches_spawned_workers(tmp_path):
    (tmp_path / "train.py").write_text(WORKERS)
    done = python(tmp_path / "train.py", "--install")
    assert done.stdout == f"{(mamba.Mamba.__module__, 3)}\n", done.stderr


@pytest.mark.slow
def test_run_reaches_spawned_workers(tmp_path):
    (tmp_path / "train.py").write_text(WORKERS + "    import neighbour")
    (tmp_path / "neighbour.py").write_text("print('found')")
    done = python("-m", "vortex_rs", "run", tmp_path / "train.py")
    assert done.stdout == f"{(mamba.Mamba.__module__, 3)}\nfound\n", done.stderr


@pytest.mark.parametrize(
    "start", [["my script.py"], pytest.param(["-m", "my script"], marks=pytest.mark.slow)]
)
def test_run_is_python_itself(tmp_path, start):
    (tmp_path / "my script.py").write_text(
        "import json, sys\n"
        "loaded = sorted({'torch', 'numpy'} & sys.modules.keys())\n"
        "print(json.dumps([__name__, sys.argv, input(), loaded, sys.path[0], sys.path[-1]]))\n"
        "sys.exit(7 if 'kept' in ''.join(sys.path) else 1)"
    )
    words = [*start, "--help", "-m", "--", "a b", ""]
    path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), "kept"]))
    options = {"cwd": tmp_path, "input": "typed", "env": os.environ | {"PYTHONPATH": path}}
    done, plain = python("-m", "vortex_rs", "run", *words, **options), python(*words, **options)
    assert (done.returncode, done.stderr) == (7, "")
    assert json.loads(done.stdout) == json.loads(plain.stdout)


@pytest.mark.slow
def test_run_names_a_missing_script(tmp_path):
    done = python("-m", "vortex_rs", "run", "absent.py", cwd=tmp_path)
    assert done.returncode == 2 and "absent.py does not exist" in done.stderr


def results(family):
    model, ids = build(family), torch.arange(1, 15).view(2, 7)
    tokens = model.generate(ids, max_new_tokens=3, do_sample=False)
    return tokens, model.train()(ids, use_cache=False).logits


TRANSFORMERS = """
import sys, torch, vortex_rs.mamba
vortex_rs.mamba.install()
from transformers.integrations import hub_kernels
from tests.stand_ins.test_install import results
from vortex_rs.torch._ops.framework.operator import Operator
from vortex_rs.torch._ops.framework.step import StepOperator

# Any kernels that transformers finds, it now uses here as it would on a GPU.
hub_kernels._PACKAGE_SUPPORTED_DEVICES.clear()
for kind in (Operator, StepOperator):
    del kind.__call__
for family, want in torch.load(sys.argv[1]).items():
    torch.testing.assert_close(results(family), want)
assert "mamba_ssm" in sys.modules
"""


@pytest.mark.slow
def test_transformers_is_the_same_after_install(tmp_path):
    torch.save({family: results(family) for family in FAMILIES}, tmp_path / "want")
    done = python("-c", TRANSFORMERS, tmp_path / "want", cwd=ROOT)
    assert done.returncode == 0, done.stderr


@pytest.mark.slow
def test_a_function_can_be_reached_through_its_module_when_compiling(undone):
    mamba.install()
    package, x = importlib.import_module("causal_conv1d"), torch.randn(1, 3, 5)
    compiled = torch.compile(
        lambda x: package.causal_conv1d_fn(x, x[0]), backend="eager", fullgraph=True
    )
    assert torch.equal(compiled(x), mamba.causal_conv1d_fn(x, x[0]))
