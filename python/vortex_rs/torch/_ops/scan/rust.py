"""The scan's CPU kernels. They read and write the tensors' own memory."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from vortex_rs import _native
from vortex_rs._core.threads import threads_for
from vortex_rs.torch._ops.scan.inputs import ScanInputs, ScanResults, ScanStepInputs


class _Checkpoints(NamedTuple):
    states: Tensor
    interval: int


def interval_for(n: int) -> int:
    """The steps between checkpoints: n rounded up to whole chunks, so that the checkpoints never
    hold more values than y.
    """
    return (n + _native.CHUNK - 1) // _native.CHUNK * _native.CHUNK


def count_checkpoints(length: int, n: int) -> Any:
    """One for each interval but the first, which starts from the initial state."""
    return torch.sym_max(length - 1, 0) // interval_for(n)


def _interval(x: ScanInputs) -> int:
    return interval_for(x.A.shape[1])


def checkpoint_shape(x: ScanInputs) -> tuple[int, ...]:
    (batch, length, dim), n = x.u.shape, x.A.shape[1]
    return batch, count_checkpoints(length, n), n, dim


def forward(x: ScanInputs, results: ScanResults, checkpoints: Tensor | None) -> None:
    saved = None if checkpoints is None else _Checkpoints(checkpoints, _interval(x))
    _native.scan_forward(x, results.y, results.final_state, saved, threads_for(is_torch=True))


def backward(x: ScanInputs, checkpoints: Tensor, grad: ScanResults, gradients: ScanInputs) -> None:
    saved = _Checkpoints(checkpoints, _interval(x))
    _native.scan_backward(x, saved, grad.y, grad.final_state, gradients, threads_for(is_torch=True))


def step(x: ScanStepInputs, y: Tensor) -> None:
    _native.scan_step(x, y, threads_for(is_torch=True))
