"""Works out each row's token, position and padding from a call of a transformers model."""

import inspect
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from vortex_rs.atlas.torch import caches
from vortex_rs.atlas.torch.eager import uncompiled
from vortex_rs.atlas.torch.embedded import EmbeddingTracker
from vortex_rs.atlas.torch.hooks import Handle
from vortex_rs.atlas.torch.masks import read_mask
from vortex_rs.atlas.torch.positions import first_position, positions_of

Arguments = dict[str, Any]


@dataclass
class Call:
    """One call of the text model. Each tensor is (batch, length)."""

    token_ids: Tensor | None
    positions: Tensor
    real: Tensor
    # Totals over this call and the cached ones before it: the number of rows in each sequence, and
    # how many of them are padding, as (batch, 1).
    rows: int
    padding: Tensor
    is_read: bool = False


class CallTracker:
    """Uses hooks to track the calls of a text model, and of the models that contain it.

    A model with a vision tower builds new embeddings and masks for its text model. So the token ids
    and the mask are read from the outermost call that has the same batch and length.

    Args:
        is_needed: While this returns False, no call is an error. Calls are still followed, since a
            later one may continue from their cache.
    """

    def __init__(self, is_needed: Callable[[], bool]) -> None:
        self._is_needed, self._caches = is_needed, caches.CacheTracker()
        self._embedded, self._first_position = EmbeddingTracker(), 0
        # The argument names of each model, from the outermost in. The last is the text model.
        self._names: list[list[str]] = []
        # For each thread, the arguments of each model's call in progress.
        self._open: dict[int, list[Arguments]] = {}
        # For each thread, the text model's call in progress, or the reason that it cannot be read.
        self._calls: dict[int, Call | Exception] = {}

    def register(self, root: nn.Module, text: nn.Module) -> list[Handle]:
        self._first_position = first_position(root, text)
        models = [
            each
            for each in root.modules()
            if each is text or (isinstance(each, PreTrainedModel) and text in each.modules())
        ]
        self._names = [list(inspect.signature(each.forward).parameters) for each in models]
        handles = self._embedded.register(root)
        # A model is identified by its depth and not by the hooks' first argument, which under
        # `DataParallel` is a replica.
        for depth, model in enumerate(models):
            first, last, end = (partial(f, depth) for f in (self._first, self._last, self._end))
            handles += [
                model.register_forward_pre_hook(first, with_kwargs=True, prepend=True),
                model.register_forward_pre_hook(last, with_kwargs=True),
                model.register_forward_hook(end, always_call=True),
            ]
        return handles

    def current(self) -> Call:
        """Returns this thread's call in progress, and marks it as read.

        If a call ends unread, the model skipped the atlas's layer, which is an error.
        """
        if (call := self._calls.get(threading.get_ident())) is None:
            raise ValueError("the atlas needs input_ids or inputs_embeds, and the call has neither")
        if isinstance(call, Exception):
            raise call
        call.is_read = True
        return call

    def _named(self, depth: int, args: tuple[Any, ...], kwargs: Arguments) -> Arguments:
        given = dict(zip(self._names[depth], args, strict=False)) | kwargs
        # `accelerate` replaces the mask with a tuple of the mask and other arguments. So `_first`
        # reads the arguments before that happens, and `_last` reads them again after the user's
        # hooks.
        if isinstance(given.get("attention_mask"), tuple):
            del given["attention_mask"]
        return given

    @uncompiled
    def _first(self, depth: int, _: nn.Module, args: tuple[Any, ...], kwargs: Arguments) -> None:
        calls = self._open.setdefault(threading.get_ident(), [{} for _ in self._names])
        calls[depth] = self._named(depth, args, kwargs)

    @uncompiled
    def _last(self, depth: int, _: nn.Module, args: tuple[Any, ...], kwargs: Arguments) -> None:
        calls = self._open[thread := threading.get_ident()]
        calls[depth] |= self._named(depth, args, kwargs)
        if depth == len(calls) - 1 and _shape(calls[depth]):
            try:
                self._calls[thread] = self._read(calls)
            except Exception as error:
                if self._is_needed():
                    raise
                self._calls[thread] = error

    @uncompiled
    def _end(self, depth: int, _: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        thread = threading.get_ident()
        calls = self._open.get(thread, [{} for _ in self._names])
        given, calls[depth] = calls[depth], {}
        if not any(calls):
            self._open.pop(thread, None)
        call = self._calls.pop(thread, None) if depth == len(calls) - 1 else None
        # torch passes no output if the call raised.
        if isinstance(call, Call) and output is not None:
            self._finish(call, given, output)

    def _read(self, calls: list[Arguments]) -> Call:
        own = calls[-1]
        batch, length = _shape(own) or (0, 0)
        alike = [each for each in calls if _is_alike(each, own)]
        ids, mask = (
            next((each[name] for each in alike if _has(each, name)), None)
            for name in ("input_ids", "attention_mask")
        )
        if ids is None:
            ids = self._embedded.ids_of(own["inputs_embeds"])
        if _has(own, "cu_seq_lens_q") and getattr(mask, "ndim", None) != 2:
            # Continuous batching has no padding, and its mask does not show the order of its keys.
            mask = None

        cache = _cache(own)
        if (past := self._caches.rows(cache)) is None:
            past = _past_without_count(cache, mask, length, alike[0].get("position_ids"))
        padding = read_mask(mask, batch, length, past)
        real, earlier = padding.real, padding.earlier
        if earlier is None:
            earlier = self._caches.padding(cache if past else None, batch).to(real.device)
        return Call(
            None if ids is None else ids.reshape(batch, length),
            positions_of(alike[0], padding, past - earlier, self._first_position),
            real,
            past + length,
            earlier + (~real).sum(1, keepdim=True),
        )

    def _finish(self, call: Call, given: Arguments, output: Any) -> None:
        if not call.is_read and self._is_needed():
            raise RuntimeError(
                "the model skipped the atlas's layer, so no edit or hook ran there. If it drops "
                "layers in training, call model.eval() or set layerdrop to 0"
            )
        if isinstance(output, Mapping):
            # Looking up a name that a `ModelOutput` has deprecated would warn.
            cache = _cache(dict(output.items()))
        else:
            cache = next(filter(caches.counts_rows, output), _cache(given))
        self._caches.remember(cache, call.rows, call.padding)


def _has(given: Mapping[str, Any], name: str) -> bool:
    return given.get(name) is not None


def _cache(given: Mapping[str, Any]) -> Any:
    return next((given[name] for name in caches.NAMES if _has(given, name)), None)


def _shape(given: Arguments) -> tuple[int, int] | None:
    """The call's batch and length."""
    if isinstance(ids := given.get("input_ids"), Tensor):
        shape = ids.shape
    elif isinstance(embeddings := given.get("inputs_embeds"), Tensor):
        shape = embeddings.shape[:-1]
    else:
        return None
    return (shape[:-1].numel(), shape[-1]) if shape else None


def _is_alike(outer: Arguments, own: Arguments) -> bool:
    """Whether an outer model's call is for the same rows as the text model's.

    After a `KeyboardInterrupt`, torch runs no hook, so the outer call may be one that is long over.
    """
    if _shape(outer) != _shape(own):
        return False
    ids, own_ids = outer.get("input_ids"), own.get("input_ids")
    if ids is None or own_ids is None or ids is own_ids:
        return True
    return torch.equal(ids.flatten().to(own_ids.device), own_ids.flatten())


def _past_without_count(cache: Any, mask: Any, length: int, positions: Tensor | None) -> int:
    """Infers the length of a cache that does not record it, from the mask or the positions."""
    if isinstance(mask, Tensor) and mask.shape[-1] > length:
        return mask.shape[-1] - length
    if positions is None:
        raise ValueError(
            f"the atlas cannot tell how many tokens this {type(cache).__name__} holds; make it "
            "after attach or within splice, or pass use_cache=False or an attention_mask of all "
            "tokens so far"
        )
    return int(positions[..., 0].max())
