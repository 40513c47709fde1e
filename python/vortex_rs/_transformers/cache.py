"""Runs the convolution and the scans from the states in a transformers cache, and updates them."""

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from vortex_rs.mamba._interface import SequenceMasks, step_conv
from vortex_rs.torch._ops import real_resets
from vortex_rs.torch._submodules import convolve


def can_step(x: Tensor, masks: SequenceMasks, cache: Any, layer: int) -> bool:
    """Whether the step operators can take this call, and update the cache's states in place.

    That needs one token, no gradient, and a cache that does not record its past states.
    """
    if cache is None or x.shape[1] != 1 or torch.is_grad_enabled():
        return False
    if not masks.are_absent() or cache.is_recording_past(layer):
        return False
    history, state = cache.get_conv_state(layer), cache.get_recurrent_state(layer)
    if history is None or state is None:
        return False
    return bool(history.shape[0] == x.shape[0] and history.device == state.device == x.device)


def continue_conv(
    conv1d: Any, x: Tensor, silu: bool, masks: SequenceMasks, cache: Any, layer: int, in_place: bool
) -> Tensor:
    """Convolves `x`, (batch, length, dim). `in_place` is the result of `can_step`."""
    width = conv1d.weight.shape[-1]
    state = cache.get_conv_state(layer) if in_place else None
    if state is not None and state.shape[1] == x.shape[2] and state.shape[2] >= width - 1:
        u = step_conv(conv1d, x, state, silu)
        cache.increase_count(layer, state_idx=0)
        return u
    history = None if cache is None else _exchange_history(x, masks, width, cache, layer)
    return convolve(conv1d, x, history, *masks, silu=silu).y


def _exchange_history(
    x: Tensor, masks: SequenceMasks, width: int, cache: Any, layer: int
) -> Tensor | None:
    """Puts `x` in the cache, and returns the cached inputs that came before it."""
    is_plain = masks.are_absent()
    # A cache that records its past stores the tensor itself, which is overwritten below.
    is_kept = not is_plain and cache.is_recording_past(layer)
    seen = cache.update_conv_state((x.clone() if is_kept else x).mT, layer, conv_kernel_size=width)
    before, history = seen.shape[2] - x.shape[1], None
    if before:
        history = seen[..., max(0, before - width + 1) : before]
        history = functional.pad(history, (max(0, width - 1 - before), 0))
    if not is_plain:
        state = cache.get_conv_state(layer)
        state.copy_(_last_inputs(seen.clone() if is_kept else seen, masks, state.shape[2]))
    return history


def _last_inputs(seen: Tensor, masks: SequenceMasks, count: int) -> Tensor:
    """The last `count` inputs of the last document, without padding, and with zeros in front.

    `seen` is (batch, dim, steps), and `masks` covers its last steps.
    """
    keep = seen.new_ones((seen.shape[0], seen.shape[2]), dtype=torch.bool)
    if (mask := masks.mask) is not None:
        keep = functional.pad(mask, (seen.shape[2] - mask.shape[1], 0), value=True)
    if (resets := real_resets(*masks)) is not None:
        documents = functional.pad(resets, (seen.shape[2] - resets.shape[1], 0)).cumsum(1)
        keep = keep & (documents == documents[:, -1:])
    is_real, steps = (each[:, None, -count:] for each in keep.int().sort(dim=1, stable=True))
    return torch.where(is_real > 0, seen.gather(2, steps.expand(-1, seen.shape[1], -1)), 0)


Scan = Callable[[slice, Tensor | None], tuple[Tensor, Tensor]]


def continue_scan(scan: Scan, length: int, cache: Any, layer: int) -> Tensor:
    """Runs `scan` from the cache's state, stores the new state, and returns y.

    `scan` takes a slice of the steps and the state before them, and returns their y and the state
    after them.
    """
    if cache is None:
        return scan(slice(None), None)[0]
    state = cache.get_recurrent_state(layer, state_idx=0)
    if state is not None and torch.is_grad_enabled():
        state = state.clone()  # The cache is about to overwrite it.
    # Assisted generation may reject the last few tokens, and so needs the state before each.
    single = min(cache.get_recurrent_states_to_keep(layer), length)
    if not single or length == 1:
        y, state = scan(slice(None), state)
        cache.update_recurrent_state(state, layer)
        return y
    ys, states = [], []
    for start, end in itertools.pairwise(sorted({0, *range(length - single, length + 1)})):
        y, state = scan(slice(start, end), state)
        ys.append(y)
        states.append(state)
    cache.update_recurrent_state(states, layer)
    return torch.cat(ys, 1)
