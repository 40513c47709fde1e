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
        key_value_memory_dict: For each `layer_idx`, the layer's states.
        batch_size_offset: An attention layer's first row of the states. The others need 0.
        max_batch_size: A first call with one prompt fills existing states of up to this many rows.
        max_seqlen: How many tokens an attention layer has room for.
        lengths_per_sample: If given, attention takes each row's offset from it, after the prompt.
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
        return None if self.is_fresh else read_state(state)


def read_state(state: Tensor) -> Tensor:
    # `recall` copies, since the backward pass needs values that this call will overwrite.
    return _uncompiled(state_graphs.recall)(state) if torch.is_grad_enabled() else state


def write_state(state: Tensor, value: Tensor, y: Tensor) -> None:
    """Stores `value` in `state`. `y` is the other result of the operator that gave `value`."""
    state.copy_(value.detach())
    if value.requires_grad:
        _uncompiled(state_graphs.remember)(state, value, y)


def states_in(inference_params: Any, layer_idx: int | None) -> Any:
    """Every layer's states, for a layer that has a key among them."""
    if layer_idx is None:
        raise ValueError("layer_idx is None, but a layer needs one to use inference_params")
    return inference_params.key_value_memory_dict


def states_for(layer: Any, inference_params: Any, batch: int) -> Any:
    """A recurrent layer's states, which are made or resized if need be."""
    states = states_in(inference_params, layer.layer_idx)
    if offset := getattr(inference_params, "batch_size_offset", 0):
        raise NotImplementedError(
            f"inference_params.batch_size_offset is {offset}, which only attention layers "
            "have a use for; pass slices of the states in key_value_memory_dict"
        )
    if layer.layer_idx not in states:
        states[layer.layer_idx] = layer.allocate_inference_cache(batch, 0)
    if states[layer.layer_idx][0].shape[:1] != (batch,):
        states[layer.layer_idx] = _resized(states[layer.layer_idx], batch, inference_params)
    return states[layer.layer_idx]


def _resized(states: tuple[Tensor, ...], batch: int, inference_params: Any) -> Any:
    """States for a batch of another size, or the same states if resizing would lose values."""
    if inference_params.seqlen_offset > 0:
        # One prompt may have filled every row, and then continue alone.
        is_one_prompt = batch == 1 and all(bool((each == each[:1]).all()) for each in states)
        return tuple(each[:1] for each in states) if is_one_prompt else states
    rows = len(states[0])
    if batch == 1 and 0 < rows <= getattr(inference_params, "max_batch_size", rows):
        return states
    return tuple(each.new_zeros((batch, *each.shape[1:])) for each in states)


def _uncompiled(function: Any) -> Any:
    return torch.compiler.disable(function) if torch.compiler.is_compiling() else function
