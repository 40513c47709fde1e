"""Makes the attention layers of a hybrid model follow the same documents and padding as its mixers.

transformers separates packed documents in attention only if it has `position_ids`, no mask and no
cache. It also counts padding in its default positions, and in Bamba those positions ignore the
cached tokens. So the attention masks and positions are made here, and given to the model as if by
its caller. `backbone.py` describes the `notes`.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from transformers.masking_utils import (
    create_causal_mask,
    create_sliding_window_causal_mask,
    find_first_full_attention_index,
)

from vortex_rs._transformers import attention_kinds as kinds
from vortex_rs._transformers.boundaries import document_bounds, positions_in
from vortex_rs.mamba._interface import (
    SequenceMasks,
    is_symbolic,
    last_real,
    may_be_true,
    previous_real,
    require,
)


class AttentionKeys(NamedTuple):
    """What the caller's attention mask says of the keys: the cached tokens, then the new ones."""

    # (length,): the index of each of this call's tokens among all the keys.
    steps: Tensor
    # (batch, keys): False for padding. It is None if there is no mask.
    visible: Tensor | None = None
    # The padding and documents among this call's tokens.
    masks: SequenceMasks = SequenceMasks()

    def has_earlier_tokens(self) -> Tensor | bool:
        """For each row, whether the cache holds more than padding."""
        if self.visible is None:
            return True
        keys = torch.arange(self.visible.shape[1], device=self.steps.device)
        return (self.visible & (keys < self.steps[0])).any(1, keepdim=True)


def read_mask(mask: Any, tokens: Tensor, cache: Any, notes: dict[str, Tensor]) -> AttentionKeys:
    """Reads an attention mask of any form that the model takes. `cache` is None if it is empty."""
    (batch, length), device = tokens.shape[:2], tokens.device
    past = 0 if cache is None else cache.get_query_offset(find_first_full_attention_index(cache))
    past = past.to(device) if isinstance(past, Tensor) else past
    steps = torch.arange(length, device=device) + past
    if mask is None and "has_padding" in notes:
        require(
            ~notes["has_padding"],
            "the cache holds padding, which attention would see; "
            "pass an attention_mask that covers the cached tokens and the new ones",
        )
    if isinstance(mask, dict):
        full, linear = mask.get("full_attention"), mask.get("linear_attention", mask.get("conv"))
        mask = full if isinstance(full, Tensor) else None
        if mask is None and linear is not None:
            return AttentionKeys(
                steps, None, SequenceMasks(None, (linear[:, -length:] != 0).to(device))
            )
    if not isinstance(mask, Tensor):
        return AttentionKeys(steps)
    require(
        past + length <= mask.shape[-1],
        "attention_mask is too short; it must cover the cached tokens and the new ones",
    )
    if mask.ndim == 4:
        return _read_pairs(_allowed(mask.to(device))[:, 0].expand(batch, length, -1), steps)
    visible = (mask != 0).to(device).expand(batch, -1)
    return AttentionKeys(steps, visible, SequenceMasks(None, visible[:, steps]))


def _allowed(mask: Tensor) -> Tensor:
    """The mask as bools. A float mask is added to the scores, so a very negative value hides."""
    return mask > -1e3 if mask.is_floating_point() else mask != 0


def _read_pairs(allowed: Tensor, steps: Tensor) -> AttentionKeys:
    """Finds padding and documents in a (batch, queries, keys) mask.

    A token is padding if it does not attend to itself. It starts a document if it does not attend
    to the real token before it.
    """
    own = allowed[:, :, steps]
    real = own.diagonal(dim1=1, dim2=2)
    if steps.shape[0] == 1:
        return AttentionKeys(steps, allowed[:, 0], SequenceMasks(None, real))
    previous = previous_real(real)
    reset = real & (previous >= 0) & ~own.gather(2, previous.clamp(min=0)[..., None])[..., 0]
    earlier = torch.arange(allowed.shape[2], device=steps.device) < steps[:, None]
    require(
        ~(reset & (allowed & earlier).any(2)),
        "attention_mask lets a token skip the one before it and see earlier ones, which a "
        "state-space layer cannot do; give each branch its own row",
    )
    return AttentionKeys(
        steps, allowed.any(1), SequenceMasks(reset if may_be_true(reset) else None, real)
    )


def separate_documents(
    model: Any,
    kind: kinds.AttentionKind,
    kwargs: dict[str, Any],
    tokens: Tensor,
    cache: Any,
    keys: AttentionKeys,
    masks: SequenceMasks,
    notes: dict[str, Tensor],
) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The arguments to change, and the notes to leave in the cache for the next call."""
    changes: dict[str, Any] = {}
    left = {} if masks.mask is None else {"has_padding": _has_padding(masks.mask, notes)}
    positions = positions_in(kwargs, tokens)
    config = model.config
    _check_kind(kind, config, keys, masks, notes)
    if masks.reset is None and "start" not in notes:
        if positions is None:
            changes["position_ids"] = _count_positions(config, keys, masks)
        return changes, left

    # For each token, the step at which its document starts, or −1 if it began in an earlier call.
    shape = tokens.shape[:2]
    local = keys.steps.new_full(shape, -1) if masks.reset is None else last_real(masks.reset)
    start, offset = _last_document(keys, notes, needs_offset=positions is None)
    starts = torch.where(local < 0, start, local + keys.steps[0])
    counted = _count_positions(config, keys, masks).expand(shape)
    if positions is None:
        at_start = counted.gather(1, local.clamp(min=0))
        positions = torch.where(local < 0, counted + offset, counted - at_start)
        changes["position_ids"] = positions
    changes |= _attention_arguments(model, kwargs, tokens, cache, keys, masks, starts)
    if masks.reset is not None:
        offsets = positions - counted
        if masks.mask is not None:
            last = last_real(masks.mask)[:, -1:]
            offsets = torch.where(last < 0, offset, offsets.gather(1, last.clamp(min=0)))
        left |= {"start": starts[:, -1], "offset": offsets[:, -1]}
    return changes, left


def _has_padding(real: Tensor, notes: dict[str, Tensor]) -> Tensor:
    return (~real).any() | notes.get("has_padding", False)


def _check_kind(
    kind: kinds.AttentionKind,
    config: Any,
    keys: AttentionKeys,
    masks: SequenceMasks,
    notes: dict[str, Tensor],
) -> None:
    """Refuses the padding and packing that this kind of attention would get wrong."""
    if kind.skips_gaps(config):
        return
    visible, steps = keys.visible, keys.steps
    if visible is not None:
        visible = visible if masks.mask is None else visible.index_copy(1, steps, masks.mask)
        kinds.refuse_gaps(visible, steps, masks.reset)
    elif masks.mask is not None:
        kinds.refuse_gaps(masks.mask, steps - steps[0], masks.reset)
    if kind.scales_by_index:
        is_shifted = torch.zeros_like(steps, dtype=torch.bool) | ("start" in notes)
        if masks.reset is not None:
            is_shifted = is_shifted | ((masks.reset & (steps > 0)).cumsum(1) > 0)
        if visible is not None:
            is_shifted = is_shifted | (visible.cumsum(1)[:, steps] <= steps)
        elif masks.mask is not None:
            is_shifted = is_shifted | ((~masks.mask).cumsum(1) > 0)
        kinds.refuse_shifted(
            config, steps, is_shifted & (True if masks.mask is None else masks.mask)
        )


def _count_positions(config: Any, keys: AttentionKeys, masks: SequenceMasks) -> Tensor:
    """Positions that pause at padding. Padding on the left counts, as in transformers, unless that
    would change the results.
    """
    visible = _visible(keys, masks)
    if visible is None:
        return keys.steps[None]
    if kinds.has_absolute_positions(config):
        return (visible.cumsum(1)[:, keys.steps] - 1).clamp(min=0)
    skipped = (~visible & (visible.cumsum(1) > 0)).cumsum(1)
    return keys.steps - skipped[:, keys.steps]


def _visible(keys: AttentionKeys, masks: SequenceMasks) -> Tensor | None:
    """(batch, keys): the caller's mask, which also hides the padding that only `seq_idx` marks."""
    if masks.mask is None:
        return keys.visible
    if keys.visible is None:
        past = 0 if is_symbolic(keys.steps) else int(keys.steps[0])
        require(keys.steps[0] == past, "a compiled call with a cache needs an attention_mask")
        return functional.pad(masks.mask, (past, 0), value=True)
    return keys.visible.index_copy(1, keys.steps, masks.mask)


def _last_document(
    keys: AttentionKeys, notes: dict[str, Tensor], needs_offset: bool
) -> tuple[Tensor, Tensor]:
    """The `start` and `offset` notes, as one value each.

    Beam search and users reorder a cache's rows but not its notes, so all rows must agree.
    """
    if "start" not in notes:
        return keys.steps.new_zeros(()), keys.steps.new_zeros(())
    start, offset = notes["start"], notes["offset"]
    require(
        (start == start[0]) & ((offset == offset[0]) | (not needs_offset)),
        "the cache's rows hold differently packed documents, and so cannot be continued; "
        "give each prompt its own row, with padding",
    )
    require(start < keys.steps[0], "the cache was cropped past its last document; start a new one")
    return start[0], offset[0]


def _attention_arguments(
    model: Any,
    kwargs: dict[str, Any],
    tokens: Tensor,
    cache: Any,
    keys: AttentionKeys,
    masks: SequenceMasks,
    starts: Tensor,
) -> dict[str, Any]:
    """The arguments that hide from each token the keys before its entry in `starts`."""
    config, given = model.config, kwargs.get("attention_mask")
    if kinds.is_indexed(config):
        if masks.reset is not None and may_be_true(starts > 0):
            return kinds.indexed_arguments(config, tokens, keys.steps, masks, masks.reset)
        require(starts <= 0, "indexed attention cannot continue a cache of packed documents")
        return {"attention_mask": _visible(keys, masks), "cu_seq_lens_q": None}
    found = {"linear_attention": masks.mask, "conv": masks.mask}
    for name in ("full_attention", "sliding_attention")[: 1 + kinds.is_sliding(config)]:
        own = given.get(name) if isinstance(given, dict) else given
        if (mask := _document_mask(model, name, own, tokens, cache, keys, masks, starts)) is None:
            return _flash_attention_arguments(config._attn_implementation, keys, masks, starts)
        found[name] = mask
    return {"attention_mask": found}


def _document_mask(
    model: Any,
    name: str,
    given: Any,
    tokens: Tensor,
    cache: Any,
    keys: AttentionKeys,
    masks: SequenceMasks,
    starts: Tensor,
) -> Any:
    """The mask of one kind of attention layer, or None if its implementation takes no such mask."""
    mask, kind, is_sliding = given, model.config._attn_implementation, name != "full_attention"
    if given is None or (isinstance(given, Tensor) and given.ndim == 2):
        create = create_sliding_window_causal_mask if is_sliding else create_causal_mask
        dtype = tokens.dtype if tokens.is_floating_point() else model.dtype
        embeds = tokens.new_empty((*tokens.shape[:2], 0), dtype=dtype)
        common = (model.config, embeds, _visible(keys, masks), cache)
        if kind == "flex_attention":
            first = keys.steps[0]
            return create(*common, and_mask_function=lambda b, h, q, k: k >= starts[b, q - first])
        if kind in ("sdpa", "eager"):
            mask = create(*common, allow_is_causal_skip=False)
    if not isinstance(mask, Tensor) or mask.ndim != 4:
        return None
    indices = torch.arange(mask.shape[3], device=starts.device)
    if is_sliding and cache is not None and True in cache.is_sliding:
        # The cache has dropped the keys before the window.
        indices = indices + cache.get_mask_sizes(tokens.shape[1], cache.is_sliding.index(True))[1]
    hidden = indices < starts[:, None, :, None]
    if masks.mask is not None:
        own = (indices - keys.steps[0]).clamp(-1, tokens.shape[1]) + 1
        hidden = hidden | functional.pad(~masks.mask, (1, 1))[:, None, None, own]
    lowest = torch.finfo(mask.dtype).min if mask.is_floating_point() else False
    return torch.where(hidden, lowest, mask)


def _flash_attention_arguments(
    kind: str, keys: AttentionKeys, masks: SequenceMasks, starts: Tensor
) -> dict[str, Any]:
    """The same for an implementation that takes no mask over pairs of tokens.

    FlashAttention takes the documents' bounds instead, but not together with padding or cached
    keys.
    """
    visible = _visible(keys, masks)
    if not starts.any():
        return {} if masks.mask is None else {"attention_mask": visible}
    if "flash" not in kind or keys.steps[0] > 0 or (visible is not None and not visible.all()):
        raise ValueError(
            f"attn_implementation={kind!r} cannot keep these packed documents apart; "
            "use 'sdpa', or FlashAttention with no padding and an empty cache"
        )
    bounds = document_bounds(starts == keys.steps)
    longest = int(bounds.diff().max())
    return {
        "attention_mask": None,
        "cu_seq_lens_q": bounds,
        "cu_seq_lens_k": bounds,
        "max_length_q": longest,
        "max_length_k": longest,
    }
