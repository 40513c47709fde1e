"""`vortex-rs parity`."""

import dataclasses
import textwrap
from typing import Any

import click

from vortex_rs.cli._common import echo_json, json_option
from vortex_rs.cli._progress import progress


@click.command()
@json_option
def parity(as_json: bool) -> None:
    """Check each available backend's operators against float64. Exits with 1 on a failure."""
    from vortex_rs.testing import ParityReport
    from vortex_rs.torch import _backends, _parity

    unavailable_reasons = _backends.unavailable_reasons()
    work = [
        (backend, name, spec)
        for name, spec in _parity.specs().items()
        for backend in spec.operator.backends
        if unavailable_reasons[backend] is None
    ]
    reports: dict[str, dict[str, ParityReport]] = {backend: {} for backend in unavailable_reasons}
    for backend, name, spec in progress(work, len(work), "Checking"):
        reports[backend][name] = ParityReport(*_parity.measure(spec, backend))
    passed = all(all(each.values()) for each in reports.values())
    if as_json:
        backends = {
            name: _describe(reason, reports[name]) for name, reason in unavailable_reasons.items()
        }
        echo_json({"passed": passed, "backends": backends})
    else:
        for backend, reason in unavailable_reasons.items():
            tables = (f"{name}\n{_indented(each)}" for name, each in reports[backend].items())
            text = f"not available: {reason}" if reason else "\n".join(tables)
            click.echo(f"{backend}\n{_indented(text)}")
    click.get_current_context().exit(0 if passed else 1)


def _describe(unavailable_reason: str | None, reports: dict[str, Any]) -> dict[str, Any]:
    found: dict[str, Any] = {"available": unavailable_reason is None, "reason": unavailable_reason}
    if unavailable_reason is not None:
        return found
    each = {name: {"passed": x.passed, **dataclasses.asdict(x)} for name, x in reports.items()}
    return found | {"passed": all(reports.values()), "operators": each}


def _indented(text: object) -> str:
    return textwrap.indent(str(text), "  ")
