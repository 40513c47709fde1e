"""Qwen4's per-layer embeddings: of each token's n-grams, followed by a dilated convolution."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from vortex_rs._transformers import conv
from vortex_rs._transformers.cache import exchange_history
from vortex_rs._transformers.packing import masks_for_mixer
from vortex_rs.torch._ops import CONV, ConvInputs
from vortex_rs.torch._submodules import call_causal, is_plain

# Which of the cache layer's convolution states is this one's.
_STATE = 1


def call_layer(forward: Callable[..., Any], layer: Any, kwargs: dict[str, Any]) -> Any:
    """Calls transformers' `forward`. No n-gram reaches across an end token or a new `seq_idx`."""
    masks = conv.add_masks(kwargs, kwargs["hidden_states"], kwargs.get("conv_mask"))
    if masks.mask is not None:
        ids, end = kwargs["input_ids"], layer.ple_embedding.eos_token_id
        kwargs["input_ids"] = torch.where(masks.mask.to(ids.device), ids, end)
    return forward(layer, **kwargs)


def short_conv(layer: Any, hidden_states: Tensor, cache: Any, **kwargs: Any) -> Tensor:
    """Replaces the layer's `_short_conv`, whose hook would get the cached inputs and no mask."""
    x, conv1d, reach = hidden_states, layer.conv1d, layer.short_conv_state_len
    masks = masks_for_mixer(kwargs, x)
    history = exchange_history(x, masks, reach + 1, cache, layer.layer_idx, _STATE, kept=reach)
    if is_plain(conv1d, torch.nn.Conv1d):
        # The kernel takes adjacent taps, so the dilation becomes taps of 0.
        spaced = functional.pad(conv1d.weight.mT, (conv1d.dilation[0] - 1, 0)).flatten(1)
        taps = spaced[:, -reach - 1 :]
        return CONV(ConvInputs(x, taps, conv1d.bias, history, *masks, silu=True)).y

    def convolve(series: Tensor) -> Any:
        return conv1d(functional.pad(series.mT, (reach, 0))).mT

    return functional.silu(call_causal(convolve, (x,), reach, history, *masks))
