"""What the commands share: one-line errors and progress bars."""

import sys
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

import click

T = TypeVar("T")


class Commands(click.Group):
    """Reports bad input and missing extras on one line, with no traceback."""

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except (ValueError, TypeError, OSError, ModuleNotFoundError) as error:
            raise click.ClickException(" ".join(str(error).split())) from error


def progress(items: Iterable[T], length: int, label: str) -> Iterator[T]:
    with click.progressbar(items, length, label, show_pos=True, file=sys.stderr) as bar:
        yield from bar
