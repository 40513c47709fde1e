"""Makes Inkling2's dynamic convolution keep documents apart, and skip padding.

Its taps differ from step to step, so our kernel does not apply, and transformers' function runs.
"""

from typing import Any

from torch import Tensor

from vortex_rs._transformers.cache import exchange_history
from vortex_rs._transformers.hooks import Replacement
from vortex_rs._transformers.packing import masks_for_mixer
from vortex_rs.torch._submodules import call_causal


def convolution(
    original: Any,
    hidden_states: Tensor,
    static_weight: Tensor,
    dynamic_weights: Tensor,
    cache: Any,
    layer_idx: int,
    state_idx: int = 0,
    **kwargs: Any,
) -> Any:
    masks, width = masks_for_mixer(kwargs, hidden_states), dynamic_weights.shape[-1]
    if masks.are_absent():
        return original(hidden_states, static_weight, dynamic_weights, cache, layer_idx, state_idx)

    def convolve(x: Tensor, taps: Tensor) -> Any:
        return original(x, static_weight, taps.unflatten(2, (-1, width)), None, layer_idx)

    history = exchange_history(hidden_states, masks, width, cache, layer_idx, state_idx)
    series = (hidden_states, dynamic_weights.flatten(2))
    return call_causal(convolve, series, width - 1, history, *masks)


HOOKS = {"dynamic_causal_conv1d_forward": Replacement(convolution, takes_original=True)}
