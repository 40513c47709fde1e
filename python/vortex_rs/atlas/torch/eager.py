"""Keeps `torch.compile` from skipping hooks that were added after it compiled a model."""

import threading
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, TypeVar, cast

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

Hook = TypeVar("Hook", bound=Callable[..., Any])


def uncompiled(hook: Hook) -> Hook:
    """Makes a hook, and all that it calls, run as Python on every call of a compiled model."""
    return cast(Hook, torch.compiler.disable(hook))


class _ForceEager:
    """A context in which compiled models run eagerly. Compiled code would skip new hooks.

    torch has one such switch for the whole process, so the last context to end resets it.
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


FORCE_EAGER = _ForceEager()


def recompile_when_hooks_change(model: nn.Module) -> RemovableHandle:
    """Makes compiled code check each module's hooks, from now on. By default, it does not.

    This suits hooks that stay for a whole training run, where `FORCE_EAGER` would also stop the
    dictionary from compiling. Code that was compiled without the check is discarded.
    """
    if torch._dynamo.config.skip_nnmodule_hook_guards:
        _guard_hooks()
        torch.compiler.reset()
    # Each thread has its own copy of the setting.
    return model.register_forward_pre_hook(_guard_hooks)


@uncompiled
def _guard_hooks(*_: object) -> None:
    torch._dynamo.config.skip_nnmodule_hook_guards = False
