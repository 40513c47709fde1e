"""The convolution and the scans, continued from a transformers cache and left in it."""

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from vortex_rs.mamba._documents import Flags
from vortex_rs.mamba._parts import taps_of
from vortex_rs.torch._ops import CONV, CONV_STEP, ConvInputs, ConvStepInputs


def can_step(x: Tensor, flags: Flags, cache: Any, layer: int) -> bool:
    """Whether this is one more token, for a cache whose old states nobody will want."""
    if cache is None or x.shape[1] != 1 or flags.mask is not None or torch.is_grad_enabled():
        return False
    if cache.is_recording_past(layer):
        return False
    history, state = cache.get_conv_state(layer), cache.get_recurrent_state(layer)
    if history is None or state is None:
        return False
    return bool(history.shape[0] == x.shape[0] and history.device == state.device == x.device)


def convolve(
    conv1d: Any, x: Tensor, silu: bool, flags: Flags, cache: Any, layer: int, in_place: bool
) -> Tensor:
    """`x` is (batch, length, dim), and `in_place` is what `can_step` says."""
    taps, bias = taps_of(conv1d)
    state = cache.get_conv_state(layer) if in_place else None
    if state is not None and state.shape[1] == x.shape[2] and state.shape[2] >= taps.shape[1] - 1:
        u = CONV_STEP(ConvStepInputs(x, state, taps, bias, silu=silu))
        cache.increase_count(layer, state_idx=0)
    else:
        history = None
        if cache is not None:
            history = _exchange_history(_last_document(x, flags), taps.shape[1], cache, layer)
        u = CONV(ConvInputs(x, taps, bias, history, flags.reset, flags.mask, silu=silu)).y
    return u


def _last_document(x: Tensor, flags: Flags) -> Tensor:
    """Later tokens are to see none of the earlier documents."""
    if flags.reset is None:
        return x
    documents = flags.reset.cumsum(1)
    return torch.where((documents == documents[:, -1:])[..., None], x, 0)


def _exchange_history(x: Tensor, width: int, cache: Any, layer: int) -> Tensor | None:
    """Puts `x` in the cache, and gives the inputs before it."""
    seen = cache.update_conv_state(x.mT, layer, conv_kernel_size=width)
    before = seen.shape[2] - x.shape[1]
    if not before:
        return None
    history: Tensor = seen[..., max(0, before - width + 1) : before]
    return functional.pad(history, (width - 1 - before, 0)) if before < width - 1 else history


Scan = Callable[[slice, Tensor | None, bool], tuple[Tensor, Tensor]]


def continue_scan(scan: Scan, length: int, cache: Any, layer: int) -> Tensor:
    """`scan` takes some steps, the state before them, and whether transformers would take them with
    its decoding step. It gives their y and the state after them.
    """
    if cache is None:
        return scan(slice(None), None, False)[0]
    state = cache.get_recurrent_state(layer, state_idx=0)
    if state is not None and torch.is_grad_enabled():
        state = state.clone()  # The cache is about to overwrite it.
    # Assisted generation may take back the last few tokens, and so wants the state before each.
    single = min(cache.get_recurrent_states_to_keep(layer), length)
    if not single or length == 1:
        y, state = scan(slice(None), state, length == 1 and state is not None)
        cache.update_recurrent_state(state, layer)
        return y
    ys, states = [], []
    for start, end in itertools.pairwise(sorted({0, *range(length - single, length + 1)})):
        y, state = scan(slice(start, end), state, start >= length - single)
        ys.append(y)
        states.append(state)
    cache.update_recurrent_state(states, layer)
    return torch.cat(ys, 1)
