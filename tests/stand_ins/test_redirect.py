"""Under `run`, a script's CUDA goes to the CPU. That lasts, so each test starts a process."""

import os
from pathlib import Path

import pytest
import torch

from tests.stand_ins.processes import python, run, write

pytestmark = pytest.mark.slow
no_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="nothing is redirected with a GPU")
NOTICE = "there is no CUDA device"
IS_PATCHED = "import inspect, torch; print(not inspect.isbuiltin(torch.zeros))"


@no_gpu
def test_everything_that_a_script_asks_of_cuda():
    script = Path(__file__).with_name("cuda_script.py")
    words = "-m", "pytest", "-q", "-p", "no:cacheprovider", "--noconftest", script
    done = run(*words, env=os.environ | {"TRITON_INTERPRET": ""})
    assert " passed" in done.stdout


CHILDREN = """
    import subprocess, sys, torch

    def collate(batch):
        return torch.ones(2, device="cuda").sum().item()

    if __name__ == "__main__":
        if "--install" in sys.argv:
            import vortex_rs.mamba
            vortex_rs.mamba.install(cuda="cpu")
        options = {"num_workers": 1, "multiprocessing_context": "spawn", "collate_fn": collate}
        print(*torch.utils.data.DataLoader([0], **options), flush=True)
        subprocess.check_call([sys.executable, "-c", "import torch; print(torch.ones(1).cuda())"])
    """


@no_gpu
@pytest.mark.parametrize("way", ["run", "install"])
def test_child_processes_are_redirected_and_one_line_says_so(tmp_path, way):
    write(tmp_path, {"a.py": CHILDREN})
    done = run(tmp_path / "a.py") if way == "run" else python(tmp_path / "a.py", "--install")
    assert (done.stdout, done.stderr.count(NOTICE)) == ("2.0\ntensor([1.])\n", 1), done.stderr


def test_nothing_is_patched_unless_it_is_asked_for_and_needed(tmp_path):
    with_gpu = "import torch, vortex_rs.mamba as m; torch.cuda.device_count = lambda: 1"
    write(tmp_path, {"a.py": IS_PATCHED})
    for done in (
        python("-c", f"import vortex_rs.mamba as m; m.install(); import mamba_ssm; {IS_PATCHED}"),
        python("-c", f"{with_gpu}; m.install(cuda='cpu'); {IS_PATCHED}"),
        run("--keep-cuda", tmp_path / "a.py"),
    ):
        assert (done.stdout, done.stderr) == ("False\n", "")


def test_another_sitecustomize_still_runs(tmp_path):
    write(tmp_path, {"own/sitecustomize.py": "print('own')", "a.py": "print('script')"})
    path = os.pathsep.join([str(tmp_path / "own"), os.environ.get("PYTHONPATH", "")])
    done = run(tmp_path / "a.py", env=os.environ | {"PYTHONPATH": path})
    # The first line is that of the command's own Python.
    assert done.stdout.split()[-2:] == ["own", "script"]
