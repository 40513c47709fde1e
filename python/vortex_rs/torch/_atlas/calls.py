"""Works out each row's token, position and padding from a call of a transformers model."""

import inspect
import weakref
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import Cache

# What models call the argument that carries their past.
_PASTS = ("cache", "past_key_values", "cache_params", "state", "mems")


@dataclass(frozen=True)
class Call:
    """Each is (batch, length)."""

    token_ids: Tensor | None
    positions: Tensor
    real: Tensor
    # (batch, 1): each sequence's rows of padding, in this call and those before it.
    padding: Tensor


class Reader:
    def __init__(self, model: Any) -> None:
        self._names = list(inspect.signature(model.forward).parameters)
        # A recurrent model gets no mask after its first call, though its cache counts the padding.
        self._padding: weakref.WeakKeyDictionary[Cache, Tensor] = weakref.WeakKeyDictionary()

    def read(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call | None:
        """None if the call has no input, which the model will refuse."""
        given = dict(zip(self._names, args, strict=False)) | kwargs
        ids, embeddings = given.get("input_ids"), given.get("inputs_embeds")
        if (some := embeddings if ids is None else ids[..., None]) is None:
            return None
        (batch, length), device = some.flatten(0, -3).shape[:2], some.device
        cache = next((given[name] for name in _PASTS if given.get(name) is not None), None)
        mask, positions = given.get("attention_mask"), given.get("position_ids")
        if isinstance(mask, dict):
            mask = mask.get("full_attention", next(iter(mask.values()), None))
        mask = mask.to(device) if isinstance(mask, Tensor) else None

        past = _past(cache, mask, length, positions)
        real, padding = torch.ones(batch, length, dtype=torch.bool, device=device), None
        if mask is not None and mask.ndim == 4:
            # A real row may attend to itself. A sliding window has dropped the oldest keys.
            own = mask[:, 0].diagonal(min(past, mask.shape[-1] - length), -2, -1)
            real &= own if own.dtype == torch.bool else own > torch.finfo(own.dtype).min / 2
        elif mask is not None:
            mask = mask.reshape(batch, -1) != 0
            start = min(past, mask.shape[1] - length)
            real = mask[:, start : start + length]
            padding = (~mask[:, :past]).sum(1, keepdim=True) if start == past else None
        if padding is None:
            padding = self._earlier_padding(cache if past else None, batch).to(device)
        if positions is None or positions.ndim > 2:
            positions = past - padding + real.cumsum(1) - 1
        return Call(
            None if ids is None else ids.reshape(batch, length),
            torch.where(real, positions.to(device), 0),
            real,
            padding + (~real).sum(1, keepdim=True),
        )

    def remember(self, call: Call, output: Any) -> None:
        for value in output.values() if isinstance(output, dict) else output:
            if isinstance(value, Cache):
                self._padding[value] = call.padding

    def _earlier_padding(self, cache: Any, batch: int) -> Tensor:
        known = self._padding.get(cache) if isinstance(cache, Cache) else None
        if known is None or not known.any():
            return torch.zeros(batch, 1, dtype=torch.long)
        if len(known) != batch:
            raise ValueError(
                "the cache's batch has changed, so splice cannot tell each sequence's padding; "
                "pass the whole attention_mask"
            )
        return known


def _past(cache: Any, mask: Tensor | None, length: int, positions: Tensor | None) -> int:
    """The rows of each sequence before this call, padding included."""
    if cache is None:
        return 0
    if isinstance(cache, Cache):
        # In some hybrids, the first layers keep their state elsewhere and count nothing.
        return next(filter(None, (int(cache.get_seq_length(i)) for i in range(len(cache)))), 0)
    if mask is not None and mask.shape[-1] > length:
        return mask.shape[-1] - length
    if positions is None:
        raise ValueError(
            f"splice cannot tell how many tokens a {type(cache).__name__} holds; pass "
            "use_cache=False, or an attention_mask of all tokens so far"
        )
    return 0
