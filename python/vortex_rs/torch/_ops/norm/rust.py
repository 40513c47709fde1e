"""The norm's CPU kernels. They read and write the tensors' own memory."""

from vortex_rs import _native
from vortex_rs._core.threads import threads_for
from vortex_rs.torch._ops.norm.inputs import NormInputs, NormResults


def forward(x: NormInputs, results: NormResults, checkpoints: None) -> None:
    _native.norm_forward(x, results.y, results.scale, threads_for(is_torch=True))


def backward(x: NormInputs, checkpoints: None, grad: NormResults, gradients: NormInputs) -> None:
    _native.norm_backward(x, grad.y, grad.scale, gradients, threads_for(is_torch=True))
