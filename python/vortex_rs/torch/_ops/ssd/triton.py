"""On CUDA, Mamba-2's decoding step runs the selective scan's kernel."""

from torch import Tensor

from vortex_rs.torch._ops.scan import triton as scan
from vortex_rs.torch._ops.ssd.inputs import SsdStepInputs, as_scan_step


def step(x: SsdStepInputs, y: Tensor) -> None:
    scan.step(as_scan_step(x), y)
