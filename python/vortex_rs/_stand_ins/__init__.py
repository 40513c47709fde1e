"""`install` and `run`, which make a script's imports of `mamba_ssm` give the stand-ins.

The command line reads this file, so it must not import torch.
"""

from pathlib import Path

# This folder goes on the import path, so it holds one small file for each package and no others.
STUBS = Path(__file__).parent / "stubs"
PACKAGES = (
    "mamba_ssm",
    "causal_conv1d",
    "selective_scan_cuda",
    "selective_scan_cuda_core",
    "selective_scan_cuda_oflex",
)
