"""The scan's CUDA kernels. Nothing here waits for the device."""

from vortex_rs.torch._ops.scan.triton.decode import step
from vortex_rs.torch._ops.scan.triton.slices import backward, checkpoint_shape, forward

__all__ = ["backward", "checkpoint_shape", "forward", "step"]
