"""The states that layers keep from one call to the next."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from vortex_rs.mamba._documents import SequenceMasks
from vortex_rs.mamba._nn import state_graphs


@dataclass
class InferenceParams:
    """Carries every layer's states from one call of a model to the next.

    Attributes:
        seqlen_offset: How many tokens came before this call; the caller advances it. At 0 a layer
            starts afresh, and otherwise it continues from its states.
        key_value_memory_dict: For each `layer_idx`, its `(conv_state, ssm_state)`.
        batch_size_offset: Must stay 0.
        max_batch_size: A first call with one prompt fills existing states of up to this many rows.
        max_seqlen, lengths_per_sample: Only attention layers would need these.
    """

    max_seqlen: int
    max_batch_size: int
    seqlen_offset: int = 0
    batch_size_offset: int = 0
    key_value_memory_dict: dict[Any, Any] = field(default_factory=dict)
    lengths_per_sample: Tensor | None = None

    def reset(self, max_seqlen: int, max_batch_size: int) -> None:
        """Makes the next call start afresh, in the same memory if its batch has the same size."""
        self.max_seqlen, self.max_batch_size, self.seqlen_offset = max_seqlen, max_batch_size, 0
        if self.lengths_per_sample is not None:
            self.lengths_per_sample.zero_()


class LayerCache(NamedTuple):
    """One layer's states, in buffers that are updated in place."""

    conv_state: Tensor
    ssm_state: Tensor
    # Whether the call starts a new sequence, and so ignores the states' old values.
    is_fresh: bool = False

    def can_step(self, x: Tensor, masks: SequenceMasks) -> bool:
        """Whether the step operators, which work in place, can take this call."""
        is_plain = not self.is_fresh and masks.are_absent()
        return is_plain and x.shape[1] == 1 and not torch.is_grad_enabled()

    def read(self, state: Tensor) -> Tensor | None:
        if self.is_fresh:
            return None
        # `recall` copies, since the backward pass needs values that this call will overwrite.
        return _uncompiled(state_graphs.recall)(state) if torch.is_grad_enabled() else state

    def write(self, state: Tensor, value: Tensor, y: Tensor) -> None:
        """Stores `value` in `state`. `y` is the other result of the operator that gave `value`."""
        state.copy_(value.detach())
        if value.requires_grad:
            _uncompiled(state_graphs.remember)(state, value, y)


def _uncompiled(function: Any) -> Any:
    return torch.compiler.disable(function) if torch.compiler.is_compiling() else function
