"""States that are updated in place, perhaps in some slots of a larger pool."""

import torch
from torch import Tensor

from vortex_rs._scan_shapes import expect_shape


def check_integers(name: str, tensor: Tensor | None, like: Tensor, axes: str, *sizes: int) -> None:
    if tensor is None:
        return
    if not isinstance(tensor, Tensor) or tensor.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"{name} is not a tensor of int32 or int64")
    if tensor.device != like.device:
        raise ValueError(f"{name} is on device {tensor.device}, but x is on {like.device}")
    expect_shape(name, tensor, axes, *sizes)


class Slots:
    """The rows of `pool` that `indices` name, or all of them. A negative index marks padding."""

    def __init__(self, pool: Tensor, name: str, indices: Tensor | None, batch: int) -> None:
        check_integers(name, indices, pool, "batch", batch)
        # On a GPU this check would wait for the device, and torch's own indexing asserts.
        if indices is not None and indices.is_cpu and (indices >= len(pool)).any():
            raise ValueError(
                f"{name} reaches {int(indices.max())}, but there are {len(pool)} states"
            )
        self._pool = pool
        self._indices = None if indices is None else indices.clamp(min=0).long()
        # (batch,): false for padding.
        self.real = None if indices is None else indices >= 0

    def read(self) -> Tensor:
        return self._pool if self._indices is None else self._pool[self._indices]

    def write(self, states: Tensor) -> None:
        if self._indices is None or self.real is None:
            self._pool.copy_(states)
        elif len(states):
            # Dropping the padding would wait for the device, so it repeats a real row's write.
            rows = torch.arange(len(states), device=states.device)
            rows = torch.where(self.real, rows, self.real.int().argmax())
            states = torch.where(self.real.any(), states[rows].to(self._pool), self._pool[:1])
            self._pool[self._indices[rows]] = states

    def mask(self, length: int) -> Tensor | None:
        return None if self.real is None else self.real[:, None].expand(-1, length)
