"""One call of an accelerated model's backbone, the module that holds its layers.

The documents and the padding are worked out once here, for the mixers and the attention layers
alike. A *real* token is one that is not padding. What the next call must know is left on
transformers' cache, in a dict of tensors called the *notes*:

    seq_idx      (batch,): the document index of each row's last real token, or −1 if unknown
    has_padding  whether any cached token is padding
    start        (batch,): the index of the token at which each row's last document starts
    offset       (batch,): that document's positions, less the default positions
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import Cache

from vortex_rs._transformers import attention
from vortex_rs._transformers.attention_kinds import AttentionKind
from vortex_rs._transformers.boundaries import (
    first_real,
    positions_in,
    read_masks,
    real_tokens,
    union,
)
from vortex_rs._transformers.packing import MASKS_KWARG, pack, unpack
from vortex_rs.mamba._interface import SequenceMasks, is_symbolic, last_real, may_be_true, require

_NOTES = "_vortex_rs_notes"
# If `accelerate` has left a mixer alone, this attribute of the backbone holds its class's name.
UNACCELERATED = "_unaccelerated_mixer"
_CACHE_NAMES = ("cache", "cache_params", "past_key_values")


def run(
    forward: Callable[..., Any],
    model: Any,
    kwargs: dict[str, Any],
    *,
    attention_kind: AttentionKind | None = None,
    drops_kwargs: bool = False,
) -> Any:
    """Calls transformers' `forward` so that each document gives what it would give alone.

    `attention_kind` is None for a model with no attention layers.
    """
    mask, kwargs = unpack(kwargs.get("attention_mask"), kwargs)
    kwargs = kwargs | {"attention_mask": mask}
    tokens = kwargs.get("input_ids")
    tokens = kwargs.get("inputs_embeds") if tokens is None else tokens
    if not isinstance(tokens, Tensor) or tokens.ndim < 2 or not tokens.shape[1]:
        return forward(model, **kwargs)
    cache = _cache_among([kwargs.get(name) for name in _CACHE_NAMES])
    kwargs, masks, notes = _prepare(model, kwargs, tokens, cache, attention_kind)
    output = forward(model, **pack(kwargs) if drops_kwargs else kwargs)

    values = output if isinstance(output, tuple) else output.to_tuple()
    cache = _cache_among(values) if cache is None else cache
    if cache is not None and (notes or hasattr(cache, _NOTES)):
        setattr(cache, _NOTES, notes)
    if masks.mask is None or not may_be_true(~masks.mask[:, -1]):
        return output
    hidden = _end_with_last_real(values[0], masks.mask)
    if isinstance(output, tuple):
        return hidden, *output[1:]
    output["last_hidden_state"] = hidden
    return output


def _prepare(
    model: Any, kwargs: dict[str, Any], tokens: Tensor, cache: Any, kind: AttentionKind | None
) -> tuple[dict[str, Any], SequenceMasks, dict[str, Tensor]]:
    """The arguments for transformers' `forward`, the call's masks, and the notes to leave."""
    is_continued = cache is not None and _holds_tokens(cache)
    notes = getattr(cache, _NOTES, {}) if is_continued else {}
    mask, seq_idx, keys = kwargs["attention_mask"], kwargs.get("seq_idx"), None
    if kind is not None:
        keys = attention.read_mask(mask, tokens, cache if is_continued else None, notes)
    of_mask = SequenceMasks(None, real_tokens(mask, tokens)) if keys is None else keys.masks
    reset, real = read_masks(kwargs, tokens, of_mask.mask)
    reset = union(reset, of_mask.reset)
    if is_continued:
        reset = union(reset, _reset_after_cache(kwargs, tokens, real, keys, notes))
    masks = SequenceMasks(reset, real)
    # `generate` compiles such calls into CUDA graphs. A replay overwrites the results of the one
    # before, so none of them can be kept as a note.
    is_replayed = cache is not None and is_symbolic(tokens) and seq_idx is None
    if is_replayed:
        masks = _simplify_for_compiler(masks, tokens, kind is not None)

    changes, new_notes = {"attention_mask": masks.mask}, _seq_idx_note(seq_idx, masks, notes)
    if kind is not None and keys is not None:
        changes, more = attention.separate_documents(
            model, kind, kwargs, tokens, cache, keys, masks, notes
        )
        new_notes |= more
        if is_continued and not is_replayed:
            masks = _forget_hidden_past(masks, tokens, keys)
    if (mixer := vars(model).get(UNACCELERATED)) is not None:
        _check_unaccelerated(mixer, masks, is_continued)
    kwargs = kwargs | changes | {MASKS_KWARG: masks if mixer is None else None}
    return kwargs, masks, notes if is_replayed else _drop_trivial_notes(notes | new_notes)


def _cache_among(values: Any) -> Any:
    for value in values:
        if isinstance(value, Cache):
            return value
    return None


def _holds_tokens(cache: Any) -> bool:
    """Whether the cache is not empty.

    This reads the layers' Python flags. The cache's length may be a tensor, on which torch.compile
    cannot branch.
    """
    return any(getattr(layer, "has_previous_state", {0: False})[0] for layer in cache.layers)


def _reset_after_cache(
    kwargs: dict[str, Any],
    tokens: Tensor,
    real: Tensor | None,
    keys: attention.AttentionKeys | None,
    notes: dict[str, Tensor],
) -> Tensor | None:
    """True at a row's first real token, if that token does not continue the cached document."""
    positions, seq_idx = positions_in(kwargs, tokens), kwargs.get("seq_idx")
    is_new = None if positions is None else positions == 0
    if seq_idx is not None and (last := notes.get("seq_idx")) is not None:
        if last.shape[0] != tokens.shape[0]:
            require(
                last == last[0], "the cache's rows changed, so seq_idx cannot be matched to them"
            )
            last = last[:1]
        rise = seq_idx.to(last.device) - last[:, None]
        if positions is None:
            require(
                ~first_real(tokens, real) | (rise >= 0),
                "seq_idx starts below that of the cache's last document, which it may or may not "
                "continue; number the documents on from one call to the next",
            )
        is_new = union(is_new, (rise > 0) & (last[:, None] >= 0))
    if is_new is None or not may_be_true(is_new):
        return None
    is_new = is_new & first_real(tokens, real) & (keys is None or keys.has_earlier_tokens())
    return is_new if may_be_true(is_new) else None


def _forget_hidden_past(
    masks: SequenceMasks, tokens: Tensor, keys: attention.AttentionKeys
) -> SequenceMasks:
    """Resets the mixers' state in rows where attention is masked from every cached token."""
    has_earlier = keys.has_earlier_tokens()
    if not isinstance(has_earlier, Tensor) or not may_be_true(~has_earlier):
        return masks
    return SequenceMasks(
        union(masks.reset, first_real(tokens, masks.mask) & ~has_earlier), masks.mask
    )


def _simplify_for_compiler(masks: SequenceMasks, tokens: Tensor, is_hybrid: bool) -> SequenceMasks:
    """Drops the masks that a compiled call with a cache almost never needs.

    A compiler cannot tell that a mask is empty, so decoding would lose its step operators and would
    have to leave notes. The call is compiled for the usual case, which it asserts when it runs.
    """
    reset, mask = masks
    if reset is not None and (is_hybrid or tokens.shape[1] == 1):
        require(~reset, "a compiled call that is given a cache needs seq_idx to start a document")
        reset = None
    if mask is not None and tokens.shape[1] == 1:
        require(mask, "a compiled call of one token needs a negative seq_idx to skip it as padding")
        mask = None
    return SequenceMasks(reset, mask)


def _seq_idx_note(
    seq_idx: Tensor | None, masks: SequenceMasks, notes: dict[str, Tensor]
) -> dict[str, Tensor]:
    """The new `seq_idx` note, in a dict that is empty if the old note still holds."""
    before = notes.get("seq_idx")
    if seq_idx is None:
        is_stale = before is not None and masks.reset is not None
        return {"seq_idx": torch.full_like(before, -1)} if before is not None and is_stale else {}
    if masks.mask is None:
        return {"seq_idx": seq_idx[:, -1].clone()}
    last = last_real(masks.mask)[:, -1]
    found = seq_idx.to(last.device).gather(1, last.clamp(min=0)[:, None])[:, 0]
    return {"seq_idx": torch.where(last >= 0, found, -1 if before is None else before[: len(last)])}


def _drop_trivial_notes(notes: dict[str, Tensor]) -> dict[str, Tensor]:
    """Drops `start` and `offset` if every row is one document, so later calls need no mask."""
    if "start" in notes and not may_be_true(notes["start"] > 0):
        return {name: note for name, note in notes.items() if name not in ("start", "offset")}
    return notes


def _check_unaccelerated(mixer: str, masks: SequenceMasks, is_continued: bool) -> None:
    """Refuses masks that transformers' own mixer would ignore: all but padding on the left."""
    message = (
        f"{mixer} is a subclass that accelerate leaves alone, so it can neither keep documents "
        "apart nor skip padding; give each document its own row, padded on the left"
    )
    if masks.reset is not None:
        require(~masks.reset, message)
    if masks.mask is not None:
        require(masks.mask if is_continued else masks.mask.int().diff() >= 0, message)


def _end_with_last_real(hidden: Tensor, real: Tensor) -> Tensor:
    """Repeats each row's last real output at its last position, from which `generate` draws."""
    last = last_real(real)[:, -1].to(hidden.device)
    rows = torch.arange(hidden.shape[0], device=hidden.device)
    return torch.cat([hidden[:, :-1], hidden[rows, last][:, None]], 1)
