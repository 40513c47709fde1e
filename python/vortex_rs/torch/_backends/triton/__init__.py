"""The CUDA kernels. Under `TRITON_INTERPRET=1` they run on CPU tensors too."""

from vortex_rs.torch._ops.conv.triton.sequence import conv_backward, conv_forward
from vortex_rs.torch._ops.scan.triton.sequence import scan_backward, scan_forward

__all__ = ["conv_backward", "conv_forward", "scan_backward", "scan_forward"]
