"""What the commands share: one-line errors, progress bars and JSON."""

import json
import sys
import warnings
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

import click

T = TypeVar("T")


class Commands(click.Group):
    """Reports warnings, bad input and missing extras on one line, with no traceback."""

    def invoke(self, ctx: click.Context) -> Any:
        try:
            with warnings.catch_warnings():
                warnings.showwarning = lambda message, *_: echo_warning(str(message))
                return super().invoke(ctx)
        except BrokenPipeError:
            raise
        except (ValueError, TypeError, OSError, ModuleNotFoundError) as error:
            raise click.ClickException(" ".join(str(error).split())) from error


def echo_warning(message: str) -> None:
    click.echo(f"Warning: {message.rstrip('.')}.", err=True)


def progress(items: Iterable[T], length: int | None, label: str) -> Iterator[T]:
    with click.progressbar(items, length, label, show_pos=True, file=sys.stderr) as bar:
        yield from bar


json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")


def echo_json(fields: dict[str, Any]) -> None:
    """JSON has no infinity or NaN, so those become null."""
    click.echo(json.dumps(json.loads(json.dumps(fields), parse_constant=lambda _: None)))
