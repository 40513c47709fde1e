"""What packing and padding need in attention that is not plain: sliding, indexed or biased.

A sliding window, a bias by distance and an n-gram all count padding among the tokens that they
span. The cache keeps no way to undo that, so such models refuse padding within a document.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers.masking_utils import create_compression_mask

from vortex_rs._transformers.boundaries import document_bounds, first_real
from vortex_rs.mamba._interface import SequenceMasks, require

GAPS = (
    "this model counts padding among a document's tokens, in its sliding window, its bias by "
    "distance or its n-grams, so no real token may follow padding in one document; pad on the left"
)


@dataclass(frozen=True)
class AttentionKind:
    """What a family's attention does, beyond what its config's `layer_types` say.

    Attributes:
        has_distance_bias: Whether it adds a bias that depends on how far apart two keys are stored.
        scales_by_index: Whether it scales a query by where that is stored, from the index
            `log_scaling_n_floor` on, and ignores `position_ids`.
    """

    has_distance_bias: bool = False
    scales_by_index: bool = False

    def skips_gaps(self, config: Any) -> bool:
        has_ngrams = getattr(config, "ple_layer_ids", None)
        return not (self.has_distance_bias or is_sliding(config) or has_ngrams)


def is_sliding(config: Any) -> bool:
    return "sliding_attention" in _layer_types(config) or "hybrid_sliding" in _layer_types(config)


def is_indexed(config: Any) -> bool:
    """Whether each query picks its keys from groups of adjacent ones."""
    return "indexed_attention" in _layer_types(config)


def has_absolute_positions(config: Any) -> bool:
    """Whether shifting all of a document's positions can change its results."""
    return getattr(config, "log_scaling_n_floor", None) is not None


def _layer_types(config: Any) -> Any:
    return getattr(config, "layer_types", None) or ()


def refuse_gaps(visible: Tensor, steps: Tensor, reset: Tensor | None) -> None:
    """`visible` is (batch, keys), and `steps` are the indices of this call's tokens in it."""
    follows_padding = visible[:, steps] & ~visible[:, (steps - 1).clamp(min=0)]
    is_gap = follows_padding & (visible.cumsum(1)[:, steps] > 1)
    require(~is_gap if reset is None else ~is_gap | reset, GAPS)


def refuse_shifted(config: Any, steps: Tensor, is_shifted: Tensor) -> None:
    """For a family that `scales_by_index`. `is_shifted` is True on each real token that has padding
    or another document before it.
    """
    if has_absolute_positions(config):
        require(
            ~is_shifted | (steps < config.log_scaling_n_floor),
            "past log_scaling_n_floor, this model scales attention by a token's index in its row, "
            "so give each long document its own row, with no padding before it",
        )


def indexed_arguments(
    config: Any, tokens: Tensor, steps: Tensor, masks: SequenceMasks, reset: Tensor
) -> dict[str, Any]:
    """The arguments that keep documents apart in indexed attention.

    transformers can do so only in one row, and knows no padding there. So padding joins the end of
    the document before it, where no real token sees it.
    """
    require(
        (steps[0] == 0) & (tokens.shape[0] == 1),
        "indexed attention takes packed documents only in a batch of one row, with an empty cache",
    )
    if masks.mask is not None:
        refuse_gaps(masks.mask, steps, reset)
    bounds: Any = document_bounds(reset | first_real(tokens, masks.mask))
    embeds = tokens.new_empty((*tokens.shape[:2], 0), dtype=torch.float32)
    counts = create_compression_mask(config, embeds, None, cu_seq_lens_q=bounds)
    return {"attention_mask": {"indexed_attention": counts, "linear_attention": masks.mask}}
