"""The states that layers keep from one call to the next."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from vortex_rs.mamba._documents import Flags


@dataclass
class InferenceParams:
    """Carries every layer's states from one call of a model to the next.

    Attributes:
        seqlen_offset: How many tokens came before this call; the caller advances it. At 0 a layer
            starts afresh, and otherwise it goes on from its states.
        key_value_memory_dict: For each `layer_idx`, its `(conv_state, ssm_state)`.
        batch_size_offset: Must stay 0.
        max_seqlen, max_batch_size, lengths_per_sample: Only attention layers would need these.
    """

    max_seqlen: int
    max_batch_size: int
    seqlen_offset: int = 0
    batch_size_offset: int = 0
    key_value_memory_dict: dict[Any, Any] = field(default_factory=dict)
    lengths_per_sample: Tensor | None = None

    def reset(self, max_seqlen: int, max_batch_size: int) -> None:
        """Makes the next call start afresh, in the same memory."""
        self.max_seqlen, self.max_batch_size, self.seqlen_offset = max_seqlen, max_batch_size, 0
        if self.lengths_per_sample is not None:
            self.lengths_per_sample.zero_()


class Cache(NamedTuple):
    """One layer's states. They hold no graph, so a gradient stops at the start of each call."""

    conv_state: Tensor
    ssm_state: Tensor
    # Whether their old values are to be ignored.
    is_fresh: bool = False

    def can_step(self, x: Tensor, flags: Flags) -> bool:
        """Whether the operators that work in place can take this call."""
        is_plain = not self.is_fresh and flags.are_absent()
        return is_plain and x.shape[1] == 1 and not torch.is_grad_enabled()

    def read(self, state: Tensor) -> Tensor | None:
        if self.is_fresh:
            return None
        # The backward pass needs the values that this call is about to overwrite.
        return state.clone() if torch.is_grad_enabled() else state
