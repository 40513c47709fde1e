"""Runs the convolution and the scans from the states in a transformers cache, and updates them."""

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from vortex_rs.mamba._interface import SequenceMasks, step_conv
from vortex_rs.torch import _fused_decode
from vortex_rs.torch._ops import real_resets
from vortex_rs.torch._submodules import convolve


def can_step_conv(x: Tensor, masks: SequenceMasks, cache: Any, layer: int, which: int = 0) -> bool:
    """Whether the convolution's step operator can take this call, and update its state in place.

    That needs one token, no gradient, and a cache that does not record its past states. `which`
    picks one of the layer's convolutions, here and below.
    """
    if cache is None or x.shape[1] != 1 or torch.is_grad_enabled():
        return False
    if not masks.are_absent() or cache.is_recording_past(layer):
        return False
    history = cache.get_conv_state(layer, which)
    return history is not None and history.shape[0] == x.shape[0] and history.device == x.device


def can_step(x: Tensor, masks: SequenceMasks, cache: Any, layer: int) -> bool:
    """The same for a layer's convolution and its scan."""
    if not can_step_conv(x, masks, cache, layer):
        return False
    state = cache.get_recurrent_state(layer)
    return state is not None and state.device == x.device


# Takes a mixer, one token and the states. Gives the output, or None if it has changed nothing.
FusedStep = Callable[[Any, Tensor, _fused_decode.States], Tensor | None]


def decode(
    step: FusedStep, mixer: Any, x: Tensor, masks: SequenceMasks, cache: Any
) -> Tensor | None:
    """One token through the whole mixer in one native call, or None if that does not apply."""
    layer = mixer.layer_idx
    if cache is None or not _fused_decode.is_eligible(x, 3) or not masks.are_absent():
        return None
    history, state = cache.get_conv_state(layer), cache.get_recurrent_state(layer)
    if history is None or state is None or cache.is_recording_past(layer):
        return None
    y = step(mixer, x, _fused_decode.States(history, state))
    if y is not None:
        cache.increase_count(layer, state_idx=0)
    return y


def continue_conv(
    conv1d: Any,
    x: Tensor,
    silu: bool,
    masks: SequenceMasks,
    cache: Any,
    layer: int,
    in_place: bool,
    which: int = 0,
) -> Tensor:
    """Convolves `x`, (batch, length, dim). `in_place` is the result of `can_step_conv`."""
    width = conv1d.weight.shape[-1]
    state = cache.get_conv_state(layer, which) if in_place else None
    if state is not None and state.shape[1] == x.shape[2] and state.shape[2] >= width - 1:
        u = step_conv(conv1d, x, state, silu)
        cache.increase_count(layer, state_idx=which)
        return u
    history = exchange_history(x, masks, width, cache, layer, which)
    return convolve(conv1d, x, history, *masks, silu=silu).y


def exchange_history(
    x: Tensor, masks: SequenceMasks, width: int, cache: Any, layer: int, which: int, kept: int = 0
) -> Tensor | None:
    """Puts `x` in the cache, if there is one, and returns the `width - 1` inputs before it.

    `kept` is the number of inputs that the cache holds, if that is not `width`.
    """
    if cache is None:
        return None
    is_plain = masks.are_absent()
    # A cache that records its past stores the tensor itself, which is overwritten below.
    is_kept = not is_plain and cache.is_recording_past(layer)
    given = (x.clone() if is_kept else x).mT
    seen = cache.update_conv_state(given, layer, which, conv_kernel_size=kept or width)
    before, history = seen.shape[2] - x.shape[1], None
    if before:
        history = seen[..., max(0, before - width + 1) : before]
        history = functional.pad(history, (max(0, width - 1 - before), 0))
    if not is_plain:
        state = cache.get_conv_state(layer, which)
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
