"""Scans with more states than fit in registers.

States do not interact, so each slice of them is a scan of its own, and the ys add up. A slice has
its own gradients of A, B, C and the initial state, and a share of the others. Sums are in float32.
"""

from typing import Any

import torch
from torch import Tensor

from vortex_rs.torch._ops.scan.inputs import ScanInputs, ScanResults, allocate
from vortex_rs.torch._ops.scan.triton import sequence
from vortex_rs.torch._ops.scan.triton.sequence import BACKWARD_STATES, CHUNK, FORWARD_STATES

_PER_STATE = ("A", "B", "C", "initial_state")
_SHARED = ("u", "delta", "z", "delta_bias")


def checkpoint_shape(x: ScanInputs) -> tuple[int, ...]:
    """With more states than a chunk has steps, checkpoints would outgrow u. The backward pass then
    makes its own, for one slice at a time.
    """
    (batch, length, dim), n = x.u.shape, x.A.shape[1]
    return batch, (length + CHUNK - 1) // CHUNK if n <= CHUNK else 0, n, dim


def forward(x: ScanInputs, results: ScanResults, checkpoints: Tensor | None) -> None:
    n = x.A.shape[1]
    if n <= FORWARD_STATES:
        sequence.forward(x, results.y, results.final_state, checkpoints)
        return
    total, share = (torch.empty_like(x.u, dtype=torch.float32) for _ in range(2))
    for some in _slices(n, FORWARD_STATES):
        saved = None if checkpoints is None or n > CHUNK else checkpoints[:, :, some]
        y = share if some.start else total
        sequence.forward(_with_states(x, some), y, results.final_state[..., some], saved)
        if some.start:
            total += share
    results.y.copy_(total)


def backward(x: ScanInputs, checkpoints: Tensor, grad: ScanResults, gradients: ScanInputs) -> None:
    n = x.A.shape[1]
    if n <= BACKWARD_STATES:
        sequence.backward(x, checkpoints, grad.y, grad.final_state, gradients)
        return
    wholes = {name: getattr(gradients, name) for name in _SHARED if getattr(x, name) is not None}
    totals: dict[str, Tensor] = {}
    for some in reversed(_slices(n, FORWARD_STATES if n > FORWARD_STATES else BACKWARD_STATES)):
        part = _with_states(x, some)
        saved = checkpoints[:, :, some] if n <= CHUNK else _checkpoints(part)
        shares: dict[str, Any] = {
            name: torch.empty_like(whole, dtype=torch.float32) for name, whole in wholes.items()
        }
        grad_part = grad._replace(final_state=_last_axis(grad.final_state, some))
        backward(part, saved, grad_part, _with_states(gradients, some)._replace(**shares))
        for name, share in shares.items():
            totals[name] = totals[name].add_(share) if name in totals else share
    for name, whole in wholes.items():
        whole.copy_(totals[name])


def _checkpoints(x: ScanInputs) -> Tensor:
    checkpoints = x.u.new_empty(checkpoint_shape(x), dtype=torch.float32)
    forward(x, allocate(x), checkpoints)
    return checkpoints


def _slices(n: int, size: int) -> list[slice]:
    return [slice(first, first + size) for first in range(0, n, size)]


def _with_states(x: ScanInputs, some: slice) -> ScanInputs:
    """Only the first slice has the skip term."""
    sliced = {name: _last_axis(getattr(x, name), some) for name in _PER_STATE}
    return x._replace(D=None if some.start else x.D, **sliced)


def _last_axis(tensor: Tensor | None, some: slice) -> Any:
    return None if tensor is None else tensor[..., some]
