"""Recovers the token ids of embeddings that were made just before a call."""

import threading
from typing import Any

from torch import Tensor, nn

from vortex_rs.atlas.torch.eager import uncompiled
from vortex_rs.atlas.torch.hooks import Handle
from vortex_rs.atlas.torch.text_model import embedding


class EmbeddingTracker:
    """Keeps each thread's latest lookup in the model's token embeddings.

    The `generate` of BLIP-2, InstructBLIP and Florence-2 embeds the prompt itself, so no call of a
    model has its ids.
    """

    def __init__(self) -> None:
        # The ids whose rows a model replaces with the features of an image or a video.
        self._placeholders: set[Any] = set()
        self._latest: dict[int, tuple[Tensor, Tensor]] = {}

    def register(self, model: Any) -> list[Handle]:
        names = ("image_token_id", "video_token_id")
        self._placeholders = {getattr(model.config, name, None) for name in names} - {None}
        table = embedding(model)
        return [] if table is None else [table.register_forward_hook(self._keep)]

    @uncompiled
    def _keep(self, _: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        if args and isinstance(output, Tensor) and output.ndim == 3:
            self._latest[threading.get_ident()] = args[0], output.detach()

    def ids_of(self, embeddings: Tensor) -> Tensor | None:
        """The ids of this thread's latest lookup, if that lookup gave `embeddings`, or else None.

        Rows of a placeholder id may differ, since the model replaces them with image features.
        """
        if (latest := self._latest.get(threading.get_ident())) is None:
            return None
        # Beam search repeats each prompt.
        copies = len(embeddings) // len(latest[1])
        ids, rows = (each.to(embeddings.device).repeat_interleave(copies, 0) for each in latest)
        if rows.shape != embeddings.shape:
            return None
        others = ids[(rows != embeddings).any(-1)]
        return ids if set(others.tolist()) <= self._placeholders else None
