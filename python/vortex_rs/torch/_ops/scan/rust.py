"""The scan's CPU kernels. They read and write the tensors' own memory."""

from typing import NamedTuple

from torch import Tensor

from vortex_rs import _native
from vortex_rs._core.threads import threads_for
from vortex_rs.torch._ops.scan.inputs import ScanInputs, ScanResults, ScanStepInputs


class _Checkpoints(NamedTuple):
    states: Tensor
    interval: int


def interval_for(n: int) -> int:
    """Whole chunks, and at least n steps, so that checkpoints never hold more values than y."""
    return (n + _native.CHUNK - 1) // _native.CHUNK * _native.CHUNK


def _interval(x: ScanInputs) -> int:
    return interval_for(x.A.shape[1])


def checkpoint_shape(x: ScanInputs) -> tuple[int, ...]:
    """A last, partial interval needs no checkpoint. With few states it has one all the same, since
    compiled programs in torch's cache expect that size.
    """
    (batch, length, dim), n, interval = x.u.shape, x.A.shape[1], _interval(x)
    rounding = interval - 1 if interval == _native.CHUNK else 0
    return batch, (length + rounding) // interval, n, dim


def forward(x: ScanInputs, results: ScanResults, checkpoints: Tensor | None) -> None:
    saved = None if checkpoints is None else _Checkpoints(checkpoints, _interval(x))
    _native.scan_forward(x, results.y, results.final_state, saved, threads_for(is_torch=True))


def backward(x: ScanInputs, checkpoints: Tensor, grad: ScanResults, gradients: ScanInputs) -> None:
    saved = _Checkpoints(checkpoints, _interval(x))
    _native.scan_backward(x, saved, grad.y, grad.final_state, gradients, threads_for(is_torch=True))


def step(x: ScanStepInputs, y: Tensor) -> None:
    _native.scan_step(x, y, threads_for(is_torch=True))
