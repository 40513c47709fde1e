"""Gets `seq_idx` from a transformers model's caller to its mixers.

Most families pass it down. Mamba, FalconMamba and Jamba drop it on the way, but pass down the
attention mask, so there it travels with that. Being an argument, it is still there when activation
checkpointing runs a layer again.
"""

import inspect
from typing import Any, NamedTuple

from torch import Tensor, nn

from vortex_rs.mamba._documents import Flags, flags_of

DROPPING = (
    "MambaForCausalLM",
    "MambaModel",
    "FalconMambaForCausalLM",
    "FalconMambaModel",
    "JambaMambaDecoderLayer",
)


class _Packed(NamedTuple):
    attention_mask: Tensor | None
    seq_idx: Tensor


def carry_seq_idx(module: nn.Module) -> None:
    if _pack not in module._forward_pre_hooks.values():
        module.register_forward_pre_hook(_pack, with_kwargs=True)


# Pickles of accelerated models name this.
def _pack(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if kwargs.get("seq_idx") is None:
        return None
    if len(args) > 1:
        names = list(inspect.signature(module.forward).parameters)
        args, kwargs = args[:1], dict(zip(names[1:], args[1:], strict=False)) | kwargs
    kwargs = dict(kwargs)
    packed = _Packed(kwargs.get("attention_mask"), kwargs.pop("seq_idx"))
    return args, kwargs | {"attention_mask": packed}


def unpack(attention_mask: Any, kwargs: dict[str, Any]) -> tuple[Tensor | None, dict[str, Any]]:
    """A mixer's own mask and keyword arguments."""
    if not isinstance(attention_mask, _Packed):
        return attention_mask, kwargs
    return attention_mask.attention_mask, kwargs | {"seq_idx": attention_mask.seq_idx}


def flags_in(kwargs: dict[str, Any], series: Tensor) -> Flags:
    seq_idx = kwargs.get("seq_idx")
    if seq_idx is None and kwargs.get("cu_seqlens") is not None:
        raise ValueError("cu_seqlens does not keep a model's documents apart; pass seq_idx")
    return flags_of(seq_idx, series)
