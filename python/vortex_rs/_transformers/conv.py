"""The short convolution of transformers' mixers, and the mixers that have nothing else."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers.activations import ACT2FN

from vortex_rs._transformers.cache import can_step_conv, continue_conv
from vortex_rs._transformers.hooks import Replacement
from vortex_rs._transformers.packing import MASKS_KWARG, masks_for_mixer, unpack
from vortex_rs.mamba._interface import SILU, SequenceMasks
from vortex_rs.torch._submodules import is_plain_conv

# The keyword under which a mixer passes an activation that the kernel cannot apply itself.
ACTIVATION_KWARG = "vortex_rs_act"


def add_masks(kwargs: dict[str, Any], x: Tensor, attention_mask: Tensor | None) -> SequenceMasks:
    """Adds to a mixer's arguments the masks that its hooks need, and returns them."""
    masks = kwargs[MASKS_KWARG] = masks_for_mixer(kwargs, x, attention_mask)
    # Other libraries' kernels know documents only by this argument.
    kwargs["seq_idx"] = None if masks.reset is None else masks.reset.cumsum(1, dtype=torch.int32)
    return masks


def call_mixer(forward: Callable[..., Any], mixer: Any, kwargs: dict[str, Any]) -> Any:
    """Calls the `forward` of a mixer that has only a convolution."""
    name = "conv_mask" if "conv_mask" in kwargs else "attention_mask"
    mask, kwargs = unpack(kwargs.get(name), kwargs)
    if mask is not kwargs.get(name):
        kwargs[name] = mask
    add_masks(kwargs, kwargs["hidden_states"], mask)
    return forward(mixer, **kwargs)


def convolution(
    conv1d: nn.Conv1d,
    hidden_states: Tensor,
    cache: Any,
    layer_idx: int,
    activation: str | None = None,
    state_idx: int = 0,
    **kwargs: Any,
) -> Tensor:
    x, act = hidden_states.mT, kwargs.get(ACTIVATION_KWARG)
    masks, silu = masks_for_mixer(kwargs, x), act is None and activation in SILU
    in_place = can_step_conv(x, masks, cache, layer_idx, state_idx)
    u = continue_conv(conv1d, x, silu, masks, cache, layer_idx, in_place, state_idx)
    if act is not None:
        u = act(u)
    elif not silu and activation is not None:
        u = ACT2FN[activation](u)
    return u.mT


def _convolution_needs_ours(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    conv1d, hidden_states, cache = args[:3]
    if would_drop_masks(hidden_states.mT, cache, kwargs):
        return True
    return ACTIVATION_KWARG in kwargs or not is_plain_conv(conv1d)


def would_drop_masks(series: Tensor, cache: Any, kwargs: dict[str, Any]) -> bool:
    """With other libraries' kernels, transformers ignores padding, and documents given a cache."""
    masks = masks_for_mixer(kwargs, series)
    return masks.mask is not None or (masks.reset is not None and cache is not None)


HOOKS = {
    "causal_conv1d_forward": Replacement(
        convolution,
        _convolution_needs_ours,
        package="causal_conv1d",
        inner_hooks=("causal_conv1d_fn", "causal_conv1d_update"),
    ),
}
