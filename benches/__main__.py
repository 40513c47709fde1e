"""`python -m benches [NAME]...` prints the results as a Markdown table."""

import importlib
import os
import platform
import re
from pathlib import Path

import click

from benches.harness import HEADER, THREADS

CPU_SUITES = (
    "scan",
    "mixers",
    "atlas",
    "effects",
    "echoes",
    "sae",
    "attach",
    "shards",
    "harvest",
    "cluster",
    "mamba",
    "ssd",
    "mamba2",
    "delta",
    "qwen",
    "stand_ins",
    "redirect",
)
GPU_SUITES = ("gpu", "gpu_peers")


def processor() -> str:
    info = Path("/proc/cpuinfo")
    fields = dict(re.findall(r"^(.*?)\s*: (.*)$", info.read_text(), re.M)) if info.exists() else {}
    if "model name" not in fields:
        return platform.processor() or platform.machine()
    return f"{fields['model name']} (family {fields['cpu family']}, model {fields['model']})"


@click.command()
@click.argument("suites", nargs=-1, type=click.Choice([*CPU_SUITES, *GPU_SUITES]))
def main(suites: tuple[str, ...]) -> None:
    # BLAS and OpenMP read these when they load.
    for variable in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "NUMBA_NUM_THREADS"):
        os.environ[variable] = str(THREADS)
    import torch

    from vortex_rs import _native

    print(f"{processor()}, {_native.isa()}, {THREADS} threads, torch {torch.__version__}\n")
    if set(GPU_SUITES) & set(suites):
        print(f"{torch.cuda.get_device_name()}\n")
    print(HEADER)
    for suite in suites or CPU_SUITES:
        for result in importlib.import_module(f"benches.{suite}").run():
            print(result.row(), flush=True)


if __name__ == "__main__":
    main()
