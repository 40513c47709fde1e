"""Runs a script in a new Python whose imports of `mamba_ssm` give the stand-ins.

The script replaces this process, so it has its own `__main__`, signals, tracebacks and exit status,
and can still set the variables that torch reads at import. This file imports no torch.
"""

import os
import subprocess
import sys
from collections.abc import Sequence
from typing import NoReturn

from vortex_rs._stand_ins import prepare_children


def run_script(script: str, args: Sequence[str], *, is_module: bool, redirects: bool) -> NoReturn:
    """Replaces this process with `python script args`, or with `python -m` if `is_module`."""
    prepare_children(redirects=redirects)
    command = [sys.executable, "-m" if is_module else "--", script, *args]
    if os.name == "nt":  # On Windows, exec would return to the shell at once.
        sys.exit(subprocess.call(command))
    os.execv(sys.executable, command)
