"""Turns `torch.compile` off while hooks are in place."""

import threading
from contextlib import ExitStack

import torch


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
