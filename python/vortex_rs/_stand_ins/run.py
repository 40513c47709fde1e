"""Runs a script in a new Python whose imports of `mamba_ssm` give the stand-ins.

The script replaces this process, so it has its own `__main__`, signals, tracebacks and exit status,
and can still set the variables that torch reads at import. The stubs go on `PYTHONPATH`, which
every Python that the script starts inherits. This file imports no torch.
"""

import os
import subprocess
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import PathFinder
from pathlib import Path
from typing import NoReturn

from vortex_rs._stand_ins import PACKAGES, STUBS


def run_script(
    script: str, args: Sequence[str], *, is_module: bool, warn: Callable[[str], None]
) -> NoReturn:
    """Replaces this process with `python script args`, or with `python -m` if `is_module`."""
    folder = str(Path.cwd() if is_module else Path(script).resolve().parent)
    flags, path = [], [str(STUBS)]
    if copies := _packages_in(folder):
        warn(
            f"the stand-ins replace the {' and '.join(copies)} in {folder}, "
            "so any changes in that copy do not apply."
        )
        # Python searches the script's folder before PYTHONPATH, unless it is given -P.
        flags, path = ["-P"], [*path, folder]
    path += filter(None, [os.environ.get("PYTHONPATH")])
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(path)}
    command = [sys.executable, *flags, "-m" if is_module else "--", script, *args]
    if os.name == "nt":  # On Windows, exec would return to the shell at once.
        sys.exit(subprocess.call(command, env=environment))
    os.execve(sys.executable, command, environment)


def _packages_in(folder: str) -> list[str]:
    """The replaced packages of which `folder` has a copy.

    A subfolder with no `__init__.py` does not count, since Python prefers a stub to it anyway.
    """
    specs = (PathFinder.find_spec(name, [folder]) for name in PACKAGES)
    return [spec.name for spec in specs if spec is not None and spec.origin is not None]
