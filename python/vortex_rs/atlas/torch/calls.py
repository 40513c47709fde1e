"""Works out each row's token, position and padding from a call of a transformers model."""

import inspect
import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedModel

from vortex_rs.atlas.torch import caches
from vortex_rs.atlas.torch.embedded import EmbeddingTracker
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
    """

    def __init__(self, root: nn.Module, text: nn.Module) -> None:
        self._text, self._caches = text, caches.CacheTracker()
        self._models = [
            each
            for each in root.modules()
            if each is text or (isinstance(each, PreTrainedModel) and text in each.modules())
        ]
        self._embedded, self._first_position = EmbeddingTracker(root), first_position(root, text)
        # For each thread, the arguments of the calls in progress from the outermost in.
        self._open: dict[int, list[Arguments]] = {}
        self._calls: dict[int, Call] = {}

    @contextmanager
    def tracking(self) -> Iterator[None]:
        with ExitStack() as hooks:
            hooks.enter_context(self._embedded.tracking())
            for model in self._models:
                self._track(model, hooks)
            yield

    def current(self) -> Call:
        """Returns this thread's call in progress, and marks it as read.

        If a call ends unread, the model skipped the spliced layer, which is an error.
        """
        if (call := self._calls.get(threading.get_ident())) is None:
            raise ValueError("splice needs input_ids or inputs_embeds, and the call has neither")
        call.is_read = True
        return call

    def _track(self, model: nn.Module, hooks: ExitStack) -> None:
        # The model is identified here and not by the hooks' first argument, which under
        # `DataParallel` is a replica.
        depth, names = self._models.index(model), list(inspect.signature(model.forward).parameters)

        def named(args: tuple[Any, ...], kwargs: Arguments) -> Arguments:
            given = dict(zip(names, args, strict=False)) | kwargs
            # `accelerate` replaces the mask with a tuple of the mask and other arguments. So
            # `first` reads the arguments before that happens, and `last` reads them again after the
            # user's hooks.
            if isinstance(given.get("attention_mask"), tuple):
                del given["attention_mask"]
            return given

        def first(_: nn.Module, args: tuple[Any, ...], kwargs: Arguments) -> None:
            calls = self._open.setdefault(threading.get_ident(), [{} for _ in self._models])
            calls[depth] = named(args, kwargs)

        def last(_: nn.Module, args: tuple[Any, ...], kwargs: Arguments) -> None:
            calls = self._open[threading.get_ident()]
            calls[depth] |= named(args, kwargs)
            if model is self._text and _shape(calls[depth]):
                self._calls[threading.get_ident()] = self._read(calls)

        def end(_: nn.Module, args: tuple[Any, ...], output: Any) -> None:
            thread = threading.get_ident()
            calls = self._open.get(thread, [{} for _ in self._models])
            given, calls[depth] = calls[depth], {}
            if not any(calls):
                self._open.pop(thread, None)
            call = self._calls.pop(thread, None) if model is self._text else None
            # torch passes no output if the call raised.
            if call is not None and output is not None:
                self._finish(call, given, output)

        hooks.enter_context(model.register_forward_pre_hook(first, with_kwargs=True, prepend=True))
        hooks.enter_context(model.register_forward_pre_hook(last, with_kwargs=True))
        hooks.enter_context(model.register_forward_hook(end, always_call=True))

    def _read(self, calls: list[Arguments]) -> Call:
        own = calls[-1]
        batch, length = _shape(own) or (0, 0)
        alike = [each for each in calls if _shape(each) == (batch, length)]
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
        if not call.is_read:
            raise RuntimeError(
                "the model skipped the spliced layer, so edit was not applied. If it drops layers "
                "in training, call model.eval() or set layerdrop to 0"
            )
        if isinstance(output, Mapping):
            cache = _cache(output)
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


def _past_without_count(cache: Any, mask: Any, length: int, positions: Tensor | None) -> int:
    """Infers the length of a cache that does not record it, from the mask or the positions."""
    if isinstance(mask, Tensor) and mask.shape[-1] > length:
        return mask.shape[-1] - length
    if positions is None:
        raise ValueError(
            f"splice cannot tell how many tokens this {type(cache).__name__} holds; make it in the "
            "same with block, or pass use_cache=False or an attention_mask of all tokens so far"
        )
    return int(positions[..., 0].max())
