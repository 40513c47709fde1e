"""Gives each row of a call its position in its document, counted from 0 as an atlas counts."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from vortex_rs.atlas.torch.masks import Padding


def first_position(root: nn.Module, text: nn.Module) -> int:
    """The value of `position_ids` that the model gives to a text's first token."""
    if any(type(each).__name__ == "PaliGemmaModel" for each in root.modules()):
        return 1
    # RoBERTa and its kin start after the pad token's id.
    embeddings = getattr(text, "embeddings", None)
    pad = getattr(getattr(embeddings, "position_embeddings", None), "padding_idx", None)
    return 0 if pad is None or not hasattr(embeddings, "padding_idx") else int(pad) + 1


def positions_of(given: Mapping[str, Any], padding: Padding, before: Tensor, first: int) -> Tensor:
    """The position of each row of a call, as (batch, length), with 0 on padding.

    Args:
        given: The call's arguments.
        before: (batch, 1): the number of each sequence's real tokens in the cache.
        first: The result of `first_position`.
    """
    real, ids = padding.real, given.get("position_ids")
    positions: Tensor = before + real.cumsum(1) - 1
    if ids is None:
        _refuse_packing(given, padding)
    elif ids.ndim > 2 and ids.numel() != real.numel():
        # Qwen2-VL and its kin have axes for time, height and width, which do not count tokens.
        # All are 0 only where a document starts.
        starts = (ids.to(real.device) == 0).all(0) & real
        positions = positions - torch.where(starts, positions, 0).cummax(1).values
    else:
        positions = ids.to(real.device).reshape(-1, ids.shape[-1]) - first
    positions = torch.where(real, positions, 0)
    if (positions < 0).any():
        raise ValueError(
            f"position_ids has {int(positions.min()) + first} for a real token, but this model "
            f"numbers its positions from {first}"
        )
    return positions


def _refuse_packing(given: Mapping[str, Any], padding: Padding) -> None:
    """Raises if a call without `position_ids` packs several documents into one sequence.

    Positions would be ambiguous: some models restart each document at 0, and others do not.
    """
    starts, documents = given.get("cu_seq_lens_q"), given.get("seq_idx")
    marks = {
        "cu_seq_lens_q": starts is not None and len(starts) > len(padding.real) + 1,
        "seq_idx": documents is not None and bool(documents.diff().any()),
        "attention_mask": padding.has_boundary,
    }
    if name := next((name for name, is_packed in marks.items() if is_packed), None):
        raise ValueError(
            f"{name} packs several documents into a row, so the atlas needs their position_ids"
        )
