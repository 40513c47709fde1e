"""Carries the arguments that mark documents and padding from a model's caller to its mixers.

Most families pass keyword arguments down. Those that drop them still pass the attention mask down,
so there the arguments are packed together with the mask. Storing them on the mixers would not do:
activation checkpointing runs a layer again later, with only its arguments.
"""

import inspect
from typing import Any, NamedTuple

from torch import Tensor, nn

from vortex_rs._transformers.boundaries import MARKERS, read_masks, real_tokens
from vortex_rs.mamba._interface import SequenceMasks

# The keyword under which a model gives its mixers the `SequenceMasks` of a call.
MASKS_KWARG = "vortex_rs_masks"


class _Packed(NamedTuple):
    attention_mask: Tensor | None
    arguments: dict[str, Any]


def pack_call(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """`pack` as a forward pre-hook, whose call may give the attention mask by position."""
    if not _to_carry(kwargs):
        return None
    if len(args) > 1:
        names = list(inspect.signature(module.forward).parameters)
        args, kwargs = args[:1], dict(zip(names[1:], args[1:], strict=False)) | kwargs
    return args, pack(kwargs)


def _to_carry(kwargs: dict[str, Any]) -> dict[str, Any]:
    if MASKS_KWARG not in kwargs:
        return {name: kwargs[name] for name in MARKERS if kwargs.get(name) is not None}
    masks = kwargs[MASKS_KWARG]
    return {} if masks is None or masks.are_absent() else {MASKS_KWARG: masks}


def pack(kwargs: dict[str, Any]) -> dict[str, Any]:
    """Moves the arguments that would be dropped into the attention mask."""
    if not (carried := _to_carry(kwargs)):
        return kwargs
    others = {name: value for name, value in kwargs.items() if name not in carried}
    # Inkling's layers have a mask of their own for the convolutions.
    name = "conv_mask" if "conv_mask" in kwargs else "attention_mask"
    return others | {name: _Packed(kwargs.get(name), carried)}


def unpack(attention_mask: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Undoes `pack`: gives the caller's own mask and keyword arguments."""
    if not isinstance(attention_mask, _Packed):
        return attention_mask, kwargs
    return attention_mask.attention_mask, kwargs | attention_mask.arguments


def masks_for_mixer(
    kwargs: dict[str, Any], series: Tensor, attention_mask: Tensor | None = None
) -> SequenceMasks:
    """The masks that the backbone passed down, or else those that the arguments describe."""
    masks: SequenceMasks | None = kwargs.get(MASKS_KWARG)
    if masks is not None:
        return masks
    if attention_mask is None and not kwargs:
        return SequenceMasks()
    return read_masks(kwargs, series, real_tokens(attention_mask, series))
