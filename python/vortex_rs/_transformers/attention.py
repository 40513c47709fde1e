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
from transformers.masking_utils import create_causal_mask, find_first_full_attention_index

from vortex_rs._transformers.boundaries import positions_in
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
        full, linear = mask.get("full_attention"), mask.get("linear_attention")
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
    if masks.reset is None and "start" not in notes:
        if positions is None:
            changes["position_ids"] = _count_positions(keys, masks)
        return changes, left

    # For each token, the step at which its document starts, or −1 if it began in an earlier call.
    shape = tokens.shape[:2]
    local = keys.steps.new_full(shape, -1) if masks.reset is None else last_real(masks.reset)
    start, offset = _last_document(keys, notes, needs_offset=positions is None)
    starts = torch.where(local < 0, start, local + keys.steps[0])
    counted = _count_positions(keys, masks).expand(shape)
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


def _count_positions(keys: AttentionKeys, masks: SequenceMasks) -> Tensor:
    """Positions that pause at padding, except on the left, which counts as in transformers."""
    visible = _visible(keys, masks)
    if visible is None:
        return keys.steps[None]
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
    given, kind = kwargs.get("attention_mask"), model.config._attn_implementation
    full = given.get("full_attention") if isinstance(given, dict) else given
    if full is None or (isinstance(full, Tensor) and full.ndim == 2):
        dtype = tokens.dtype if tokens.is_floating_point() else model.dtype
        embeds = tokens.new_empty((*tokens.shape[:2], 0), dtype=dtype)
        common = (model.config, embeds, _visible(keys, masks), cache)
        if kind == "flex_attention":
            first = keys.steps[0]
            full = create_causal_mask(
                *common, and_mask_function=lambda b, h, q, k: k >= starts[b, q - first]
            )
            return {"attention_mask": {"full_attention": full, "linear_attention": masks.mask}}
        if kind in ("sdpa", "eager"):
            full = create_causal_mask(*common, allow_is_causal_skip=False)
    if not isinstance(full, Tensor) or full.ndim != 4:
        return _flash_attention_arguments(kind, keys, masks, starts)
    hidden = torch.arange(full.shape[3], device=starts.device) < starts[:, None, :, None]
    if masks.mask is not None:
        unseen = hidden.new_zeros((starts.shape[0], full.shape[3]))
        hidden = hidden | unseen.index_copy(1, keys.steps, ~masks.mask)[:, None, None]
    lowest = torch.finfo(full.dtype).min if full.is_floating_point() else False
    full = torch.where(hidden, lowest, full)
    return {"attention_mask": {"full_attention": full, "linear_attention": masks.mask}}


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
    firsts = (starts == keys.steps).flatten().nonzero()[:, 0]
    bounds = functional.pad(firsts, (0, 1), value=starts.numel()).int()
    longest = int(bounds.diff().max())
    return {
        "attention_mask": None,
        "cu_seq_lens_q": bounds,
        "cu_seq_lens_k": bounds,
        "max_length_q": longest,
        "max_length_k": longest,
    }
