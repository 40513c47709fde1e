"""Decides whether a kernel may replace a layer's submodule, and calls the submodule if not.

The kernels read the weights of `conv1d` and `dt_proj`, and apply the activation themselves. That
would skip an adapter, a pruning mask or a hook, so a submodule that has one is called instead.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.prune import BasePruningMethod

from vortex_rs.torch._ops import CONV, ConvInputs, ConvResults, has_hooks, real_resets, unmasked


def is_plain(module: Any, kind: type[nn.Module]) -> bool:
    """Whether calling `module` would do just what `kind.forward` does."""
    if type(module) is not kind or has_hooks(module):
        return False
    return "forward" not in vars(module) or _has_only_device_hook(module)


def _has_only_device_hook(module: Any) -> bool:
    """Whether `forward` is wrapped only by the hook of a `device_map`, which has no effect on the
    result once the weights are loaded.
    """
    own = vars(module)
    return (
        type(own.get("_hf_hook")).__name__ == "AlignDevicesHook"
        and isinstance(own["forward"], functools.partial)
        and getattr(own["_old_forward"], "__func__", None) is type(module).forward
        and not any(parameter.is_meta for parameter in module.parameters())
    )


def weights_of(module: Any) -> tuple[Tensor, Tensor | None]:
    """The weight and the bias. torch's lookup of a parameter is slow enough to show in decoding."""
    parameters = module._parameters
    if "weight" in parameters and "bias" in parameters:
        return parameters["weight"], parameters["bias"]
    return module.weight, module.bias


def is_plain_conv(conv1d: Any) -> bool:
    """Whether the convolution's kernels compute what this module does."""
    return is_plain(conv1d, nn.Conv1d) and conv1d.dilation == conv1d.stride == (1,)


def is_plain_silu(act: Any) -> bool:
    """transformers has a SiLU of its own, which is recognised by name to avoid importing it."""
    kind = type(act)
    is_theirs = kind.__name__ == "SiLUActivation" and kind.__module__ == "transformers.activations"
    return is_plain(act, kind if is_theirs else nn.SiLU)


def refresh_pruned(layer: nn.Module) -> None:
    """torch recomputes a pruned parameter in a hook of `forward`, which a call of `step` skips."""
    for hook in layer._forward_pre_hooks.values():
        if isinstance(hook, BasePruningMethod):
            hook(layer, ())


def convolve(
    conv1d: Any,
    x: Tensor,
    history: Tensor | None = None,
    reset: Tensor | None = None,
    mask: Tensor | None = None,
    *,
    silu: bool = False,
    backend: str = "auto",
) -> ConvResults:
    """The causal convolution of `x`, (batch, length, dim), by a depthwise module.

    `history` is (batch, dim, steps), and may hold more steps than the convolution reaches. The
    final state then holds as many.
    """
    taps = conv1d.weight.squeeze(1)
    width = taps.shape[-1]
    if history is not None and history.shape[2] >= width:
        taps = functional.pad(taps, (history.shape[2] + 1 - width, 0))
    if is_plain_conv(conv1d):
        return CONV(ConvInputs(x, taps, conv1d.bias, history, reset, mask, silu), backend)
    y = _call_module(conv1d, width, x, history, reset, mask)
    # The final state is only a selection of the inputs, so any taps will give it.
    only_state = ConvInputs(x, x.new_zeros(x.shape[2], taps.shape[-1]), None, history, reset, mask)
    return ConvResults(functional.silu(y) if silu else y, CONV(only_state, backend).final_state)


def _call_module(
    conv1d: Any,
    width: int,
    x: Tensor,
    history: Tensor | None,
    reset: Tensor | None,
    mask: Tensor | None,
) -> Tensor:
    """Calls `conv1d` itself, so that its adapters and hooks run."""
    _check_dilation_and_stride(conv1d)

    def convolve(series: Tensor) -> Tensor:
        length = series.shape[1]
        y: Tensor = conv1d(series.mT.to(conv1d.weight.dtype))
        if y.shape[2] not in (length, length + width - 1):
            raise ValueError(
                f"conv1d gave {y.shape[2]} steps for {length}, so it is not causal; "
                f"expected a convolution with padding={width - 1}"
            )
        return y.mT[:, :length]

    return call_causal(convolve, (x,), width - 1, history, reset, mask)


def call_causal(
    function: Callable[..., Tensor],
    series: tuple[Tensor, ...],
    reach: int,
    history: Tensor | None,
    reset: Tensor | None,
    mask: Tensor | None,
) -> Tensor:
    """Calls a causal function that knows nothing of states, padding or documents.

    So each sequence is given its history in front, no padding, and enough zeros between documents
    to separate them.

    Args:
        function: Takes the series, and gives a result for each step.
        series: Each is (batch, length, channels). The function looks `reach` steps back in the
            first, whose earlier steps are in `history`, and at the current step of the others.
    """
    x, places = series[0], None
    if not x.numel():
        return x
    if reset is not None or mask is not None:
        places, length = _separate_documents(x, reach, reset, mask)
        series = tuple(
            each.new_zeros(len(x), length, each.shape[2]).scatter_add(
                1, places.expand_as(each), unmasked(each, mask)
            )
            for each in series
        )
    if history is not None:
        earlier = history[..., history.shape[2] - reach :].mT.to(x.dtype)
        others = (functional.pad(each, (0, 0, reach, 0)) for each in series[1:])
        series = (torch.cat([earlier, series[0]], 1), *others)
    y = function(*series)[:, 0 if history is None else reach :].to(x.dtype)
    return y.contiguous() if places is None else unmasked(y.gather(1, places.expand_as(x)), mask)


def _check_dilation_and_stride(conv1d: nn.Module) -> None:
    for each in conv1d.modules():
        if isinstance(each, nn.Conv1d) and not each.dilation == each.stride == (1,):
            raise ValueError(
                f"conv1d has dilation={each.dilation} and stride={each.stride}, but the layer's "
                "state holds only adjacent steps; expected 1 for both"
            )


def _separate_documents(
    x: Tensor, gap: int, reset: Tensor | None, mask: Tensor | None
) -> tuple[Tensor, int]:
    """The index of each step, as (batch, length, 1), in a series that has no padding and `gap`
    zeros before each reset, and the length of that series.
    """
    (batch, length, _), resets = x.shape, real_resets(reset, mask)
    steps = x.new_ones((batch, length), dtype=torch.int64) if mask is None else mask.long()
    if resets is not None:
        steps = steps + gap * resets
        # A compiled program cannot count the documents, and so leaves room for the most.
        length += gap * (length if torch.compiler.is_compiling() else int(resets.sum(1).max()))
    # A padded step shares the place of a real one, to which it adds 0.
    return (steps.cumsum(1) - 1).clamp(min=0)[..., None], length
