"""`vortex-rs parity`."""

import dataclasses
import textwrap
from typing import Any

import click

from vortex_rs.cli._common import echo_json, json_option, progress


@click.command()
@json_option
def parity(as_json: bool) -> None:
    """Check every available scan backend against float64. Exits with 1 on a failure."""
    from vortex_rs.testing import check_parity
    from vortex_rs.torch import _backends

    obstacles = _backends.obstacles()
    usable = [name for name, reason in obstacles.items() if reason is None]
    reports = {name: check_parity(name) for name in progress(usable, len(usable), "Checking")}
    passed = all(reports.values())
    if as_json:
        backends: dict[str, Any] = {
            name: {"available": reason is None, "reason": reason}
            for name, reason in obstacles.items()
        }
        for name, report in reports.items():
            backends[name] |= {"passed": report.passed, **dataclasses.asdict(report)}
        echo_json({"passed": passed, "backends": backends})
    else:
        for name, reason in obstacles.items():
            text = f"not available: {reason}" if reason else str(reports[name])
            click.echo(f"{name}\n{textwrap.indent(text, '  ')}")
    click.get_current_context().exit(0 if passed else 1)
