"""The CPU kernels of Mamba-2's scan. They read and write the tensors' own memory."""

from torch import Tensor

from vortex_rs import _native
from vortex_rs._core.threads import threads_for
from vortex_rs.torch._ops.scan.rust import count_checkpoints, interval_for
from vortex_rs.torch._ops.ssd.inputs import SsdInputs, SsdResults, SsdStepInputs


def _interval(x: SsdInputs) -> int:
    return interval_for(x.B.shape[3])


def checkpoint_shape(x: SsdInputs) -> tuple[int, ...]:
    (batch, length, heads, head_dim), n = x.x.shape, x.B.shape[3]
    return batch, count_checkpoints(length, n), heads, n, head_dim


def forward(x: SsdInputs, results: SsdResults, checkpoints: Tensor | None) -> None:
    saved = None if checkpoints is None else checkpoints.flatten(0, 1)
    threads = threads_for(is_torch=True)
    _native.ssd_forward(x, results.y, results.final_state, saved, _interval(x), threads)


def backward(x: SsdInputs, checkpoints: Tensor, grad: SsdResults, gradients: SsdInputs) -> None:
    saved, threads = checkpoints.flatten(0, 1), threads_for(is_torch=True)
    _native.ssd_backward(x, saved, _interval(x), grad.y, grad.final_state, gradients, threads)


def step(x: SsdStepInputs, y: Tensor) -> None:
    _native.ssd_step(x, y, threads_for(is_torch=True))
