"""Forward hooks that replace the activations going into or coming out of a module."""

import inspect
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Literal, NamedTuple

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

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


@contextmanager
def hooked(model: nn.Module, site: Site, change: Change, *, runs_once: bool) -> Iterator[None]:
    """Passes the activations at `site` through `change`, once in each call of `model`.

    With `runs_once`, it is an error if the site's module runs again in the same call.
    """
    # Each thread's count of the module's calls, while that thread is in a call of the model.
    calls: dict[int, int] = {}

    def begin(*_: Any) -> None:
        calls[threading.get_ident()] = 0

    def end(*_: Any) -> None:
        calls.pop(threading.get_ident(), None)

    def counted(tensor: Tensor) -> Tensor:
        if (thread := threading.get_ident()) not in calls:
            raise RuntimeError(
                "the spliced layer ran outside a call of its model, so its tokens are unknown. "
                "Call model(…), and not model.forward(…) or one block"
            )
        calls[thread] += 1
        if runs_once and calls[thread] > 1:
            raise ValueError(f"the module {site.module} ran twice in a forward pass; expected once")
        return change(tensor) if calls[thread] == site.call + 1 else tensor

    with (
        model.register_forward_pre_hook(begin),
        model.register_forward_hook(end, always_call=True),
        register(model.get_submodule(site.module), site.side, counted),
    ):
        yield


def register(module: nn.Module, side: Side, change: Change) -> RemovableHandle:
    """Hooks `change` onto a module's first argument or first result, if that is a tensor."""

    def on_input(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if args and isinstance(args[0], Tensor):
            return (change(args[0]), *args[1:]), kwargs
        if not args and isinstance(kwargs.get(name := _first_keyword(module, kwargs)), Tensor):
            return args, kwargs | {name: change(kwargs[name])}
        return None

    def on_output(_: nn.Module, args: tuple[Any, ...], output: Any) -> Any:
        if isinstance(output, Tensor):
            return change(output)
        if type(output) in (tuple, list) and output and isinstance(output[0], Tensor):
            return type(output)([change(output[0]), *output[1:]])
        return None

    def on_result(_: nn.Module, args: tuple[Any, ...], output: Any) -> Any:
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

    if side == "input":
        return module.register_forward_pre_hook(on_input, with_kwargs=True)
    # This hook runs first, so that transformers' own hooks record the changed values.
    return module.register_forward_hook(on_output if side == "output" else on_result, prepend=True)


def _first_keyword(module: nn.Module, kwargs: dict[str, Any]) -> str:
    """The name of the main input in a call that passes everything by keyword."""
    if "hidden_states" in kwargs:
        return "hidden_states"
    return next(iter(inspect.signature(module.forward).parameters), "")
