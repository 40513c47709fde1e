"""States that are updated in place. A *slot* is one sequence's row in a pool of states."""

import torch
from torch import Tensor


def count_slots(pool: Tensor, name: str, indices: Tensor | None) -> int:
    """Also raises for an index past the pool, except on a GPU, where that would synchronise."""
    slots = pool.shape[0]
    if indices is not None and indices.is_cpu and (indices >= slots).any():
        raise ValueError(f"{name} reaches {int(indices.max())}, but there are {slots} states")
    return slots


class Slots:
    """The rows of `pool` that `indices` name, or all of them. A negative index marks padding."""

    def __init__(self, pool: Tensor, name: str, indices: Tensor | None) -> None:
        count_slots(pool, name, indices)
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
            # Filtering out padding would synchronise, so padded rows repeat a real row's write.
            rows = torch.arange(len(states), device=states.device)
            rows = torch.where(self.real, rows, self.real.int().argmax())
            states = torch.where(self.real.any(), states[rows].to(self._pool), self._pool[:1])
            self._pool[self._indices[rows]] = states

    def mask(self, length: int) -> Tensor | None:
        return None if self.real is None else self.real[:, None].expand(-1, length)
