"""Reads which rows are padding from each kind of attention mask that transformers passes around."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, create_mask

# With a static cache, `generate` makes one mask for each kind of layer. The masks of `_MARKING`
# layers flag the real tokens, and those of `_COUNTING` layers hold a running count of them. In
# transformers 5.23, they are ordinary masks of pairs.
_MARKING = ("full_attention", "sliding_attention", "chunked_attention", "linear_attention", "conv")
_COUNTING = ("indexed_attention", "compression")
# An additive mask hides a key with a number like -1e4 or -inf. Any bias is far smaller.
_HIDDEN = -1e3


class Padding(NamedTuple):
    """The padding of one call, as its attention mask describes it."""

    # (batch, length): False on padding.
    real: Tensor
    # (batch, 1): each sequence's rows of padding in the cache, if the mask tells.
    earlier: Tensor | None = None
    # Whether a real row cannot see the real row before it, as where packed documents meet.
    has_boundary: bool = False


def read_mask(mask: Any, batch: int, length: int, past: int) -> Padding:
    """Reads any kind of mask. `past` is the number of rows in the cache, padding included."""
    if isinstance(mask, Mapping):
        masks = {kind: each for kind, each in mask.items() if each is not None}
        kind = next((kind for kind in (*_COUNTING, *_MARKING) if kind in masks), None)
        if masks and kind is None:
            raise ValueError(
                f"attention_mask has masks for {', '.join(masks)}, which the atlas cannot read; "
                "pass one of shape (batch, length), and do not use a static cache"
            )
        if kind in _COUNTING and getattr(masks[kind], "ndim", None) == 2:
            return _from_counts(masks[kind], batch, length, past)
        mask = masks.get(kind)
    if mask is None:
        return Padding(torch.ones(batch, length, dtype=torch.bool))
    if isinstance(mask, BlockMask):
        mask = create_mask(mask.mask_mod, batch, 1, *mask.seq_lengths, mask.kv_indices.device)
    if not isinstance(mask, Tensor):
        raise TypeError(f"attention_mask is a {type(mask).__name__}; expected a tensor")
    if mask.ndim == 4:
        return _from_pairs(mask[:, 0], batch, length, past)
    if mask.ndim == 3 and mask.numel() != batch * length:
        return _from_pairs(mask, batch, length, past)
    # A multiple-choice model takes (questions, choices, length).
    real = mask.reshape(-1, mask.shape[-1]).expand(batch, -1) != 0
    start = min(past, real.shape[1] - length)
    earlier = (~real[:, :past]).sum(1, keepdim=True) if start == past else None
    return Padding(real[:, start : start + length], earlier)


def _from_pairs(mask: Tensor, batch: int, length: int, past: int) -> Padding:
    """Reads a (batch, queries, keys) mask. A row is real if it may attend to itself."""
    mask = mask.expand(batch, length, -1)
    # A sliding window has dropped the oldest keys.
    start = min(past, mask.shape[-1] - length)
    real, sees_previous = (
        each > _HIDDEN if each.is_floating_point() else each != 0
        for each in (mask.diagonal(start, 1, 2), mask[:, 1:].diagonal(start, 1, 2))
    )
    has_boundary = (real[:, 1:] & real[:, :-1] & ~sees_previous).any()
    return Padding(real, has_boundary=bool(has_boundary))


def _from_counts(counts: Tensor, batch: int, length: int, past: int) -> Padding:
    """The last `length + 1` columns count the real tokens before and after each row of the call."""
    counts = counts[:, -length - 1 :].expand(batch, -1)
    return Padding(counts.diff(dim=1) > 0, past - counts[:, :1])
