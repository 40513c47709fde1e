"""Our function for the kernel hook of transformers' short convolution."""

from typing import Any

from torch import Tensor, nn
from transformers.activations import ACT2FN

from vortex_rs._transformers.cache import can_step, continue_conv
from vortex_rs._transformers.hooks import Replacement
from vortex_rs._transformers.packing import masks_for_mixer
from vortex_rs.mamba._interface import SILU
from vortex_rs.torch._submodules import is_plain_conv

# The keyword under which a mixer passes an activation that the kernel cannot apply itself.
ACTIVATION_KWARG = "vortex_rs_act"


def convolution(
    conv1d: nn.Conv1d,
    hidden_states: Tensor,
    cache: Any,
    layer_idx: int,
    activation: str | None = None,
    state_idx: int = 0,
    **kwargs: Any,
) -> Tensor:
    if state_idx:
        raise ValueError(f"state_idx is {state_idx}, but a Mamba-2 mixer has one convolution")
    x, act = hidden_states.mT, kwargs.get(ACTIVATION_KWARG)
    masks, silu = masks_for_mixer(kwargs, x), act is None and activation in SILU
    in_place = can_step(x, masks, cache, layer_idx)
    u = continue_conv(conv1d, x, silu, masks, cache, layer_idx, in_place)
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
