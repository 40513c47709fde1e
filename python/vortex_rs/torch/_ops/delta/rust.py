"""The CPU kernels of the gated delta rule. They read and write the tensors' own memory."""

from torch import Tensor

from vortex_rs import _native
from vortex_rs._core.threads import threads_for
from vortex_rs.torch._ops.delta.inputs import DeltaInputs, DeltaResults, DeltaStepInputs
from vortex_rs.torch._ops.scan.rust import count_checkpoints, interval_for


def _interval(x: DeltaInputs) -> int:
    return interval_for(x.q.shape[3])


def checkpoint_shape(x: DeltaInputs) -> tuple[int, ...]:
    (batch, length, heads, value_dim), key_dim = x.v.shape, x.q.shape[3]
    return batch, count_checkpoints(length, key_dim), heads, key_dim, value_dim


def forward(x: DeltaInputs, results: DeltaResults, checkpoints: Tensor | None) -> None:
    saved = None if checkpoints is None else checkpoints.flatten(0, 1)
    threads = threads_for(is_torch=True)
    _native.delta_forward(x, results.y, results.final_state, saved, _interval(x), threads)


def backward(
    x: DeltaInputs, checkpoints: Tensor, grad: DeltaResults, gradients: DeltaInputs
) -> None:
    saved, threads = checkpoints.flatten(0, 1), threads_for(is_torch=True)
    _native.delta_backward(x, saved, _interval(x), grad.y, grad.final_state, gradients, threads)


def step(x: DeltaStepInputs, y: Tensor) -> None:
    _native.delta_step(x, y, threads_for(is_torch=True))
