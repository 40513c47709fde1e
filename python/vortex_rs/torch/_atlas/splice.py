"""Runs a function on a layer's cleaned activations, inside a transformers model."""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from vortex_rs import _checks
from vortex_rs._warn import warn
from vortex_rs.atlas._model import Model
from vortex_rs.atlas._source import Source
from vortex_rs.torch._atlas.calls import Call, Reader
from vortex_rs.torch._atlas.nuisance import Nuisance
from vortex_rs.torch._atlas.site import Stack

Edit = Callable[[Tensor], Tensor]


def splice(
    atlas: Model,
    source: Source,
    model: Any,
    edit: Edit,
    layer: int | None,
    beyond: str,
    check_origin: bool,
) -> AbstractContextManager[None]:
    """Checks everything at once, and changes the model only when the block is entered."""
    if not callable(edit):
        raise TypeError(f"edit is a {type(edit).__name__}; expected a function or a module")
    frequency = atlas.blocks.frequency
    if atlas.blocks.covariates.width or (frequency.width and frequency.vocabulary is None):
        raise ValueError(
            "this atlas needs covariates or log_frequency, which a model's call does not give. "
            "Hook the layer yourself, with atlas.to_torch()"
        )
    stack = Stack.of(model)
    if stack.width != len(atlas.constant):
        raise ValueError(
            f"model has a width of {stack.width}; the fit had {len(atlas.constant)} dims"
        )
    layer = _checked_layer(layer, source.layer, len(stack.blocks))
    state = _Splice(atlas, source, edit, beyond, stack.owner)
    return _hooked(stack.owner, state, stack.hook(layer, state.change))


def _checked_layer(layer: int | None, recorded: int | None, last: int) -> int:
    if layer is None and recorded is None:
        raise ValueError("layer is missing, and this atlas does not record one")
    chosen = _checks.integer("layer", recorded if layer is None else layer, 0)
    if chosen > last:
        raise ValueError(f"layer is {chosen}, but the model has hidden states 0 to {last}")
    if recorded not in (None, chosen):
        warn(f"layer is {chosen}, but this atlas was fitted on layer {recorded}")
    return chosen


@contextmanager
def _hooked(owner: nn.Module, state: "_Splice", start: Callable[[], Any]) -> Iterator[None]:
    with (
        _UNCOMPILED,
        owner.register_forward_pre_hook(state.begin, with_kwargs=True),
        owner.register_forward_hook(state.end, always_call=True),
        start(),
    ):
        yield


class _Uncompiled:
    """Code that was compiled earlier would skip new hooks, and leave the layer as it is.

    torch's switch is one for the process, so the last block to end sets it back.
    """

    def __init__(self) -> None:
        self._lock, self._users, self._switch = threading.Lock(), 0, ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                self._switch.enter_context(torch.compiler.set_stance("force_eager"))
            self._users += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._switch.close()


_UNCOMPILED = _Uncompiled()


class _Splice:
    def __init__(self, atlas: Model, source: Source, edit: Edit, beyond: str, owner: Any) -> None:
        self._atlas, self._edit, self._beyond, self._reader = atlas, edit, beyond, Reader(owner)
        self._sinks, self._threshold = len(atlas.blocks.sinks.counts), source.outlier_threshold
        self._tables: dict[torch.device, Nuisance] = {}
        self._tables_on(owner.device)
        # Each thread's call in progress.
        self._calls: dict[int, Call | None] = {}

    def begin(self, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        call = self._reader.read(args, kwargs)
        if call is not None and call.token_ids is None and self._atlas.uses_tokens:
            raise ValueError("this atlas needs token ids, so call the model with input_ids")
        self._calls[threading.get_ident()] = call

    def end(self, _: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        call = self._calls.pop(threading.get_ident(), None)
        if call is not None and output is not None:
            self._reader.remember(call, output)

    def change(self, h: Tensor) -> Tensor:
        if (call := self._calls.get(threading.get_ident())) is None:
            raise RuntimeError(
                "the spliced layer ran outside a call of its model, so its tokens are unknown. "
                "Call model(…), and not model.forward(…) or one block"
            )
        if h.shape != (expected := (*call.real.shape, len(self._atlas.constant))):
            raise ValueError(
                f"the layer's activations have shape {tuple(h.shape)}; expected {expected}"
            )
        wide = torch.promote_types(h.dtype, torch.float32)
        chosen = (call.real & (call.positions >= self._sinks)).to(h.device)
        if self._threshold is not None:
            norms = torch.linalg.vector_norm(h.detach(), dim=-1, dtype=wide)
            chosen &= ~(norms > self._threshold)
        where = chosen.nonzero(as_tuple=True)
        if not len(where[0]):
            return h

        ids = None if call.token_ids is None else call.token_ids.to(h.device)[where]
        nuisance = self._tables_on(h.device)(ids, call.positions.to(h.device)[where])
        rows = h[where].to(wide)
        clean = (rows - nuisance).to(h.dtype)
        # A copy, since `edit` may work in place.
        edited = self._edit(clean.clone())
        if not isinstance(edited, Tensor):
            raise TypeError(f"edit returned a {type(edited).__name__}; expected a tensor")
        if edited.shape != clean.shape:
            raise ValueError(
                f"edit returned shape {tuple(edited.shape)}; expected {tuple(clean.shape)}"
            )
        # This is `edited + nuisance`, but the identity gives back the very bits of `h`.
        return h.index_put(where, (rows + (edited.to(wide) - clean.to(wide))).to(h.dtype))

    def _tables_on(self, device: torch.device) -> Nuisance:
        if device not in self._tables:
            self._tables[device] = Nuisance(self._atlas, self._beyond).to(device)
        return self._tables[device]
