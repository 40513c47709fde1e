"""Where the stand-ins for mamba_ssm are found. The command reads this without importing torch."""

from pathlib import Path

# It has a small file for each package, and nothing else, since it goes on the path.
STUBS = Path(__file__).parent / "stubs"
PACKAGES = (
    "mamba_ssm",
    "causal_conv1d",
    "selective_scan_cuda",
    "selective_scan_cuda_core",
    "selective_scan_cuda_oflex",
)
