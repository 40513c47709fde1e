"""Forward hooks that replace the activations going into or coming out of a module."""

import inspect
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, Literal, NamedTuple, Protocol

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from vortex_rs.atlas.torch.eager import uncompiled

Change = Callable[[Tensor], Tensor]
# Where activations are taken: a module's input, its output, or the "result". That is the first
# field of a whole model's output, which the output's `hidden_states` may repeat.
Side = Literal["input", "output", "result"]


class Site(NamedTuple):
    """A place in a model's forward pass."""

    # The module's name within the model.
    module: str
    side: Side
    # Which of the module's calls in one pass, from 0. Some models loop over their blocks.
    call: int


class Handle(Protocol):
    """Undoes one change to a model."""

    def remove(self) -> None: ...


class SiteHook:
    """Passes the activations at `site` through `change`, once in each call of a model.

    Args:
        runs_once: Makes it an error if the site's module runs again in the same call.
        is_needed: While this returns False, the activations pass unchanged and nothing is an error.
    """

    def __init__(
        self,
        site: Site,
        change: Change,
        runs_once: bool,
        is_needed: Callable[[], bool] = lambda: True,
    ) -> None:
        self._site, self._change = site, change
        self._runs_once, self._is_needed = runs_once, is_needed
        # Each thread's count of the module's calls, while that thread is in a call of the model.
        self._calls: dict[int, int] = {}

    def register(self, model: nn.Module) -> list[Handle]:
        module = model.get_submodule(self._site.module)
        return [
            model.register_forward_pre_hook(self._begin),
            model.register_forward_hook(self._end, always_call=True),
            register(module, self._site.side, self._counted),
        ]

    @uncompiled
    def _begin(self, *_: Any) -> None:
        self._calls[threading.get_ident()] = 0

    @uncompiled
    def _end(self, *_: Any) -> None:
        self._calls.pop(threading.get_ident(), None)

    def _counted(self, tensor: Tensor) -> Tensor:
        if (earlier := self._calls.get(thread := threading.get_ident())) is not None:
            self._calls[thread] += 1
        if not self._is_needed():
            return tensor
        if earlier is None:
            raise RuntimeError(
                "the atlas's layer ran outside a call of its model, so its tokens are unknown. "
                "Call model(…), and not model.forward(…) or one block"
            )
        if self._runs_once and earlier:
            raise ValueError(
                f"the module {self._site.module} ran twice in a forward pass; expected once"
            )
        return self._change(tensor) if earlier == self._site.call else tensor


@contextmanager
def hooked(model: nn.Module, site: Site, change: Change, *, runs_once: bool) -> Iterator[None]:
    """A `SiteHook` that lasts for a `with` block."""
    handles = SiteHook(site, change, runs_once).register(model)
    try:
        yield
    finally:
        for handle in handles:
            handle.remove()


def register(module: nn.Module, side: Side, change: Change) -> RemovableHandle:
    """Hooks `change` onto a module's first argument or first result, if that is a tensor."""
    if side == "input":
        return module.register_forward_pre_hook(partial(_on_input, change), with_kwargs=True)
    # This hook runs first, so that transformers' own hooks record the changed values.
    hook = _on_output if side == "output" else _on_result
    return module.register_forward_hook(partial(hook, change), prepend=True)


@uncompiled
def _on_input(
    change: Change, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    if args and isinstance(args[0], Tensor):
        return (change(args[0]), *args[1:]), kwargs
    if not args and isinstance(kwargs.get(name := _first_keyword(module, kwargs)), Tensor):
        return args, kwargs | {name: change(kwargs[name])}
    return None


@uncompiled
def _on_output(change: Change, _: nn.Module, args: tuple[Any, ...], output: Any) -> Any:
    if isinstance(output, Tensor):
        return change(output)
    if type(output) in (tuple, list) and output and isinstance(output[0], Tensor):
        return type(output)([change(output[0]), *output[1:]])
    return None


@uncompiled
def _on_result(change: Change, _: nn.Module, args: tuple[Any, ...], output: Any) -> Any:
    if not isinstance(old := output[0], Tensor):
        return None
    new = change(old)

    def swapped(value: Any) -> Any:
        if type(value) is tuple:
            return tuple(map(swapped, value))
        return new if value is old else value

    if isinstance(output, tuple):
        return swapped(output)
    for name in list(output):
        output[name] = swapped(output[name])
    return output


def _first_keyword(module: nn.Module, kwargs: dict[str, Any]) -> str:
    """The name of the main input in a call that passes everything by keyword."""
    if "hidden_states" in kwargs:
        return "hidden_states"
    return next(iter(inspect.signature(module.forward).parameters), "")
