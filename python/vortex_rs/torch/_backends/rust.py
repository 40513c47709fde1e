"""The CPU kernels. They read and write the tensors' own memory."""

from typing import Any

from torch import Tensor

from vortex_rs import _native
from vortex_rs._threads import threads_for
from vortex_rs.torch._tensors import ConvInputs, Gradients, ScanInputs


def scan_forward(x: ScanInputs, y: Tensor, state: Tensor, checkpoints: Tensor | None) -> None:
    _native.scan_forward(_scan_inputs(x), y, state, checkpoints, threads_for(True))


def scan_backward(
    x: ScanInputs, checkpoints: Tensor, grad_y: Tensor, grad_state: Tensor | None, out: Gradients
) -> None:
    _native.scan_backward(_scan_inputs(x), checkpoints, grad_y, grad_state, out, threads_for(True))


def conv_forward(x: ConvInputs, y: Tensor, state: Tensor) -> None:
    _native.conv_forward(_conv_inputs(x), y, state, threads_for(True))


def conv_backward(x: ConvInputs, grad_y: Tensor, grad_state: Tensor | None, out: Gradients) -> None:
    _native.conv_backward(_conv_inputs(x), grad_y, grad_state, out, threads_for(True))


def _scan_inputs(x: ScanInputs) -> tuple[Any, ...]:
    return x[:9], _bytes(x.reset), _bytes(x.mask), x.delta_softplus, x.scale_input


def _conv_inputs(x: ConvInputs) -> tuple[Any, ...]:
    return *x[:4], _bytes(x.reset), _bytes(x.mask), x.silu


def _bytes(flags: Tensor | None) -> Any:
    return None if flags is None else flags.contiguous().numpy().view("uint8")
