"""The progress bar of every command.

It is tqdm's, because click's bar shows no rate, cannot follow a total that is only an estimate, and
prints nothing to a log file.
"""

import itertools
import sys
import threading
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

import click
from tqdm import tqdm

from vortex_rs._harvest import Step

T = TypeVar("T")


class _Bar(tqdm):  # type: ignore[misc]
    # By default tqdm starts a thread and makes a lock between processes. Neither is needed, and
    # either can fail when memory is short.
    monitor_interval = 0


_Bar.set_lock(threading.RLock())


def progress(items: Iterable[T], length: int | None, label: str) -> Iterator[T]:
    """Counts the items."""
    with _bar(label, total=length) as bar:
        for item in items:
            yield item
            bar.update()


def token_progress(steps: Iterable[Step], length: int | None, label: str) -> Iterator[Step]:
    """Counts a harvest's tokens. A resumed harvest starts from those that are already saved."""
    if (first := next(steps := iter(steps), None)) is None:
        return
    unit = {"unit": " tokens", "unit_scale": True}
    with _bar(label, total=first.expected, initial=first.tokens_before, **unit) as bar:
        for step in itertools.chain([first], steps):
            bar.total = step.expected
            yield step
            bar.update(step.tokens_before + step.tokens - bar.n)


def _bar(label: str, **options: Any) -> Any:
    interval = 0.2 if sys.stderr.isatty() else 10
    bar = _Bar(desc=label, mininterval=interval, miniters=1, **options)
    # If the command fails, the bar must end its line before the error is printed.
    click.get_current_context().call_on_close(bar.close)
    return bar
