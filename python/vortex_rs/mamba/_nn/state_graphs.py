"""Lets gradients pass from one call of a layer to the call before, through states in buffers.

Writing a state with its autograd graph would make the caller's buffers part of that graph. They
could then not be copied, and a loop that calls `backward` after each chunk would fail on the
second. So the buffers hold plain values, and the graph of each row is kept here beside them.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary


class _Written(NamedTuple):
    value: Tensor
    # Gains an entry when a backward pass runs through the call, which frees the call's graph.
    backward_passes: list[None]


# {buffer: {a row's offset in the storage: _Written}}. Slices of a buffer share its entry.
_ROWS = WeakTensorKeyDictionary()


def _owner(buffer: Tensor) -> Tensor:
    return buffer if buffer._base is None else buffer._base


def remember(buffer: Tensor, value: Tensor, y: Tensor) -> None:
    """Keeps the graph of `value`, which `buffer` now holds.

    `y` is the other result of the same operator, and shows when a backward pass has freed that
    graph.
    """
    passes: list[None] = []
    if y.requires_grad:
        y.register_hook(lambda _: passes.append(None))
    rows = _ROWS.setdefault(_owner(buffer), {})
    for row, new in zip(
        buffer.unbind(), value.to(buffer.dtype).expand_as(buffer).unbind(), strict=True
    ):
        rows[row.storage_offset()] = _Written(new, passes)


def recall(buffer: Tensor) -> Tensor:
    """A copy of `buffer`, in which each row that has not been overwritten has its graph again."""
    written, rows = _ROWS.get(_owner(buffer), {}), []
    for row in buffer.unbind():
        found = written.get(row.storage_offset())
        if found is not None and not found.backward_passes and found.value.shape == row.shape:
            row = torch.where((row == found.value).all(), found.value, row)
        rows.append(row)
    return torch.stack(rows) if rows else buffer.clone()
