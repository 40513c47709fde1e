"""Reads where documents start, and which tokens are padding, from a transformers call's arguments.

transformers has several arguments that say so, and each kind of layer there heeds only some. Here
they all become one `SequenceMasks`, which every layer then follows. Throughout, `series` is any
tensor whose first two axes are batch and length, and `real` is False on padding.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from vortex_rs._core.shapes import expect_shape
from vortex_rs.mamba._interface import (
    SequenceMasks,
    index_changes,
    may_be_true,
    previous_real,
    require,
    sequence_masks,
)
from vortex_rs.torch._ops import check_integers

_CU_SEQLENS = ("cu_seq_lens_q", "cu_seqlens")
# The arguments that can mark documents.
MARKERS = ("seq_idx", "position_ids", *_CU_SEQLENS)
# Qwen's `position_ids` may have a first axis, of an image's time, height and width. These do not
# rise steadily, but all three are 0 only where a document starts. With any other size, the first
# entry is the position in the text.
_IMAGE_AXES = 3


def real_tokens(attention_mask: Tensor | None, series: Tensor) -> Tensor | None:
    """The last columns of a (batch, tokens) mask, which cover `series`, as bools."""
    if attention_mask is None:
        return None
    (batch, length), shape = series.shape[:2], attention_mask.shape
    if len(shape) != 2 or shape[0] not in (1, batch) or shape[1] < length:
        raise ValueError(
            f"attention_mask has shape {tuple(shape)}; expected (batch={batch}, length={length}), "
            "after any cached tokens"
        )
    return (attention_mask[:, shape[1] - length :] != 0).to(series.device).expand(batch, -1)


def read_masks(arguments: Mapping[str, Any], series: Tensor, real: Tensor | None) -> SequenceMasks:
    """The padding, and the documents that start in this call by any of the `MARKERS`."""
    starts, seq_idx = [], arguments.get("seq_idx")
    if seq_idx is not None:
        seq_idx = seq_idx.to(series.device) if isinstance(seq_idx, Tensor) else seq_idx
        check_integers("seq_idx", seq_idx, series, "batch length", *series.shape[:2])
        reset, real = sequence_masks(seq_idx if real is None else seq_idx.where(real, -1), series)
        starts.append(reset)
    if real is not None and not may_be_true(~real):
        real = None
    for name in _CU_SEQLENS:
        if arguments.get(name) is not None:
            starts.append(_starts_at_bounds(name, arguments[name], series, real))
    positions = positions_in(arguments, series)
    if positions is not None and series.shape[1] > 1:
        if arguments["position_ids"].shape[:-2] == (_IMAGE_AXES,):
            restarts = (positions == 0) & ~first_real(series, real)
            restarts = restarts if real is None else restarts & real
        else:
            # torch 2.11 cannot compile `bool(starts)`.
            restarts = _restarts(positions, real, allow_jumps=len(starts) > 0)
        starts += [restarts] if may_be_true(restarts) else []
    reset = None
    for each in starts:
        reset = union(reset, each)
    return SequenceMasks(reset, real)


def union(first: Tensor | None, second: Tensor | None) -> Tensor | None:
    """The union of two boolean masks, where None is False everywhere."""
    if first is None or second is None:
        return second if first is None else first
    return first | second


def positions_in(arguments: Mapping[str, Any], series: Tensor) -> Tensor | None:
    """`position_ids`, with a row for each sequence."""
    positions: Tensor | None = arguments.get("position_ids")
    if positions is None:
        return None
    if positions.ndim == 3:
        positions = positions.amax(0) if len(positions) == _IMAGE_AXES else positions[0]
    if positions.shape[:-1] in ((), (1,)):
        positions = positions.expand(series.shape[0], -1)
    expect_shape("position_ids", positions, "batch length", *series.shape[:2])
    return positions.to(series.device)


def first_real(series: Tensor, real: Tensor | None) -> Tensor:
    """True at each row's first real token."""
    if real is None:
        return (torch.arange(series.shape[1], device=series.device) == 0).expand(series.shape[:2])
    return real & (real.cumsum(1) == 1)


def document_bounds(starts: Tensor) -> Tensor:
    """The index at which each document starts, counted across rows, and then the total length."""
    is_first = starts.flatten()[1:]
    inner = functional.pad(is_first.nonzero()[:, 0] + 1, (1, 0))
    return functional.pad(inner, (0, 1), value=starts.numel()).int()


def _restarts(positions: Tensor, real: Tensor | None, allow_jumps: bool) -> Tensor:
    """True where the positions do not rise. Across padding they may pause or keep rising."""
    real = torch.ones_like(positions, dtype=torch.bool) if real is None else real
    previous = previous_real(real)
    has_previous = real & (previous >= 0)
    rise = positions - positions.gather(1, previous.clamp(min=0))
    if not allow_jumps:
        distance = torch.arange(positions.shape[1], device=positions.device) - previous
        require(
            ~has_previous | (rise <= distance),
            "position_ids jump ahead, which may or may not start a document; pass seq_idx, "
            "with each token's document, or with zeros if there is only one",
        )
    return has_previous & (rise <= 0)


def _starts_at_bounds(name: str, given: Any, series: Tensor, real: Tensor | None) -> Tensor:
    """True where a bound starts a document. As in FlashAttention, bounds count across rows."""
    (batch, length), bounds = series.shape[:2], torch.as_tensor(given, device=series.device)
    check_integers(name, bounds, series, "documents+1", bounds.numel())
    message = f"{name} is expected to rise from 0 to the number of tokens, or less"
    require(bounds.numel() > 1, message)
    require((bounds.diff() >= 0) & (bounds[0] == 0) & (bounds[-1] <= batch * length), message)
    if real is not None:
        require(
            real.flatten().int().diff() <= 0,
            f"{name} may or may not count the padding before a real token; pass seq_idx instead",
        )
    steps = torch.arange(batch * length, device=series.device).view(batch, length)
    return index_changes(torch.bucketize(steps, bounds, right=True), real)
