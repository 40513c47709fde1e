"""`vortex-rs run`.

It hands the process over to a new Python, with the stand-ins on its path. So the script has its own
`__main__`, signals, tracebacks and exit status, and can still set variables that torch reads when
it is imported. Every Python that it starts inherits the path.
"""

import os
import subprocess
import sys
from importlib.machinery import PathFinder
from pathlib import Path

import click

from vortex_rs._stand_ins import PACKAGES, STUBS


@click.command(context_settings={"allow_interspersed_args": False})
@click.option("-m", "is_module", is_flag=True, help="SCRIPT is a module, as for `python -m`.")
@click.argument("script")
@click.argument("args", nargs=-1, type=click.UNPROCESSED)
def run(is_module: bool, script: str, args: tuple[str, ...]) -> None:
    """Run a Python script that was written for mamba_ssm.

    Its imports of mamba_ssm, causal_conv1d and selective_scan_cuda give vortex-rs's stand-ins, also
    in its workers. Everything after SCRIPT goes to the script.
    """
    if not is_module and not Path(script).exists():
        raise click.BadParameter(f"{script} does not exist", param_hint="SCRIPT")
    folder = str(Path.cwd() if is_module else Path(script).resolve().parent)
    flags, path = [], [str(STUBS)]
    # Python looks in that folder first. A folder with no __init__.py is no rival.
    found = (PathFinder.find_spec(name, [folder]) for name in PACKAGES)
    if copies := [spec.name for spec in found if spec is not None and spec.origin is not None]:
        click.echo(
            f"Warning: the stand-ins replace the {' and '.join(copies)} in {folder}, "
            "so any changes in that copy do not apply.",
            err=True,
        )
        flags, path = ["-P"], [*path, folder]
    path += filter(None, [os.environ.get("PYTHONPATH")])
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(path)}
    command = [sys.executable, *flags, "-m" if is_module else "--", script, *args]
    if os.name == "nt":  # There, exec would return to the shell at once.
        sys.exit(subprocess.call(command, env=environment))
    os.execve(sys.executable, command, environment)
