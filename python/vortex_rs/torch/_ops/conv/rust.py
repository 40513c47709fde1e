"""The convolution's CPU kernels. They read and write the tensors' own memory."""

from torch import Tensor

from vortex_rs import _native
from vortex_rs._core.threads import threads_for
from vortex_rs.torch._ops.conv.inputs import ConvInputs, ConvResults, ConvStepInputs


def forward(x: ConvInputs, results: ConvResults, checkpoints: None) -> None:
    _native.conv_forward(x, results.y, results.final_state, threads_for(is_torch=True))


def backward(x: ConvInputs, checkpoints: None, grad: ConvResults, gradients: ConvInputs) -> None:
    _native.conv_backward(x, grad.y, grad.final_state, gradients, threads_for(is_torch=True))


def step(x: ConvStepInputs, y: Tensor) -> None:
    _native.conv_step(x, y, threads_for(is_torch=True))
