"""`install` and `run`, which make a script's imports of `mamba_ssm` give the stand-ins.

The command line reads this file, so it must not import torch.
"""

import os
from pathlib import Path

# This folder goes on the import path, so it holds only `sitecustomize` and a file for each package.
STUBS = Path(__file__).parent / "stubs"
# These are written in Python, so a copy of one can run here. The others are compiled for a GPU.
PYTHON_PACKAGES = ("mamba_ssm", "causal_conv1d")
PACKAGES = (
    *PYTHON_PACKAGES,
    "causal_conv1d_cuda",
    "selective_scan_cuda",
    "selective_scan_cuda_core",
    "selective_scan_cuda_oflex",
)
# If this variable is set, a process with no GPU sends its CUDA to the CPU. It is "auto" until a
# process has said that it does so, and then "cpu".
REDIRECT = "VORTEX_RS_CUDA"


def prepare_children(*, redirects: bool) -> None:
    """Sets the variables by which every Python that starts from here on runs `sitecustomize`."""
    path = [each for each in os.environ.get("PYTHONPATH", "").split(os.pathsep) if each]
    os.environ["PYTHONPATH"] = os.pathsep.join(dict.fromkeys([str(STUBS), *path]))
    if redirects:
        os.environ.setdefault(REDIRECT, "auto")
    else:
        os.environ.pop(REDIRECT, None)
