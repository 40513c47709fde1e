"""What the commands share: one-line errors and warnings, path types, and JSON output."""

import json
import warnings
from pathlib import Path
from typing import Any

import click

PATH = click.Path(path_type=Path)
FILE = click.Path(path_type=Path, dir_okay=False)
FOLDER = click.Path(path_type=Path, file_okay=False)
_WARNINGS = "vortex_rs.warnings"


class Commands(click.Group):
    """Reports warnings, bad input and missing extras on one line, with no traceback."""

    def invoke(self, ctx: click.Context) -> Any:
        seen = ctx.meta[_WARNINGS] = {}

        def show(message: Warning | str, category: type[Warning], *_: Any) -> None:
            if str(message) not in seen:
                seen[str(message)] = category
                click.echo(f"Warning: {str(message).rstrip('.')}.", err=True)

        try:
            with warnings.catch_warnings():
                warnings.simplefilter("always", UserWarning)
                warnings.showwarning = show  # type: ignore[assignment]
                return super().invoke(ctx)
        except BrokenPipeError:
            raise
        except (ValueError, TypeError, OSError, ModuleNotFoundError) as error:
            raise click.ClickException(" ".join(str(error).split())) from error
        except MemoryError as error:
            raise click.ClickException(f"out of memory: {error}".rstrip(": ")) from error


def warnings_so_far() -> list[str]:
    seen = click.get_current_context().meta.get(_WARNINGS, {})
    return [message for message, category in seen.items() if category is UserWarning]


json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")


def echo_json(fields: dict[str, Any]) -> None:
    """JSON has no infinity or NaN, so those become null."""
    click.echo(json.dumps(json.loads(json.dumps(fields), parse_constant=lambda _: None)))
