"""The convolution's CUDA kernels. Nothing here waits for the device."""

from vortex_rs.torch._ops.conv.triton.decode import step
from vortex_rs.torch._ops.conv.triton.sequence import backward, forward

__all__ = ["backward", "forward", "step"]
