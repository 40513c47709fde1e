"""The convolution and the scans, continued from a transformers cache and left in it."""

from typing import Any

from torch import Tensor
from torch.nn import functional


def _exchange_history(x: Tensor, width: int, cache: Any, layer: int) -> Tensor | None:
    """Puts `x` in the cache, and gives the inputs before it."""
    seen = cache.update_conv_state(x.mT, layer, conv_kernel_size=width)
    before = seen.shape[2] - x.shape[1]
    if not before:
        return None
    history: Tensor = seen[..., max(0, before - width + 1) : before]
    return functional.pad(history, (width - 1 - before, 0)) if before < width - 1 else history
