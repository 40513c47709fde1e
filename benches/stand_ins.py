"""mamba_ssm's layer against mambapy's, and the time to import the stand-ins."""

import statistics
import subprocess
import sys
from collections.abc import Iterator

import torch

from benches.harness import Call, Result, race, times
from vortex_rs.mamba import Mamba

SMALL = (32, 256, 64)
IMPORT = """
import sys, time, torch
start = time.perf_counter()
import vortex_rs.mamba
vortex_rs.mamba.install()
import mamba_ssm
print(time.perf_counter() - start, len({"transformers", "triton"} & sys.modules.keys()))
"""


def training_step(layer: torch.nn.Module) -> Call:
    x, optimiser = torch.randn(SMALL, requires_grad=True), torch.optim.SGD(layer.parameters(), 1e-3)

    def step() -> None:
        optimiser.zero_grad()
        layer(x).square().mean().backward()
        optimiser.step()

    return step


def training() -> Result:
    from mambapy.mamba import MambaBlock, MambaConfig

    ours, theirs = Mamba(SMALL[2]), MambaBlock(MambaConfig(SMALL[2], n_layers=1))
    theirs.load_state_dict(ours.state_dict())
    x = torch.randn(SMALL)
    torch.testing.assert_close(ours(x), theirs(x))
    took = race({"ours": training_step(ours), "mambapy": training_step(theirs)}, 7, 0.4)
    work = "mambapy / ours, training `Mamba(64)` on (32, 256)"
    return times(work, took["mambapy"], took["ours"], at_least=15)


def imports() -> Iterator[Result]:
    runs = [subprocess.check_output([sys.executable, "-c", IMPORT]).split() for _ in range(5)]
    seconds = statistics.median(float(each[0]) for each in runs)
    yield Result(
        "`install()` and `import mamba_ssm` after torch, seconds", seconds, "", at_most=0.3
    )
    count = max(int(each[1]) for each in runs)
    yield Result("how many of transformers and Triton that imports", count, "", at_most=0)


def run() -> Iterator[Result]:
    yield training()
    yield from imports()
