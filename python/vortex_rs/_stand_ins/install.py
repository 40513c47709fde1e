"""Makes `import mamba_ssm` give the stand-ins.

A spawned process inherits `sys.path` but no import hook. So `sys.path` gains a folder of *stubs*:
files with the packages' names, each of which sets the hook up again. This file imports no torch.
"""

import importlib
import os
import sys
from typing import Any, Literal

from vortex_rs._core.warn import warn
from vortex_rs._stand_ins import PACKAGES, REDIRECT, STUBS, prepare_children
from vortex_rs._stand_ins.importer import IMPORTER
from vortex_rs._stand_ins.imports import after_import


def install(cuda: Literal["cpu"] | None = None) -> None:
    """Makes later imports of `mamba_ssm` give vortex-rs's stand-ins, here and in worker processes.

    The same goes for `causal_conv1d`, and for the compiled extensions of both. A fork of either
    runs its own Python, on vortex-rs's kernels. If one of the real packages has already been
    imported, this warns and changes nothing. A second call is harmless. transformers' own models do
    not change; use `accelerate` for those.

    Args:
        cuda: If "cpu", and torch has no CUDA device, what the program asks of CUDA is done on the
            CPU, as under `vortex-rs run`. That also holds in every Python that it then starts.
    """
    if cuda not in (None, "cpu"):
        raise ValueError(f"cuda is {cuda!r}; expected 'cpu' or None")
    real = [name for name in PACKAGES if name in sys.modules]
    if real and IMPORTER not in sys.meta_path:
        warn(
            f"install() has changed nothing, because the real {' and '.join(real)} "
            "has already been imported; call it before that import, or use `vortex-rs run`"
        )
        return
    _hook()
    if str(STUBS) not in sys.path:
        # Scripts assume that the first entry is their own folder.
        sys.path.insert(0 if sys.flags.safe_path else 1, str(STUBS))
    if cuda is not None:
        prepare_children(redirects=True)
        start()


def start() -> None:
    """Sets a process up for which `prepare_children` has set the variables."""
    _hook()
    if os.environ.get(REDIRECT):
        after_import("torch", _redirect)


def take_over(name: str) -> None:
    """Replaces a stub, which is being imported, by the stand-in or a fork."""
    _hook()
    del sys.modules[name]
    importlib.import_module(name)


def _hook() -> None:
    if IMPORTER not in sys.meta_path:
        sys.meta_path.insert(0, IMPORTER)


def _redirect(torch: Any) -> None:
    from vortex_rs._stand_ins import cuda

    # Unlike `is_available`, this leaves the script free to choose its devices, and to fork.
    if torch.cuda.device_count():
        # A worker from which the script hides the GPU is to see that it has none.
        os.environ.pop(REDIRECT, None)
        return
    cuda.redirect()
    if os.environ.get(REDIRECT) != "cpu":
        os.environ[REDIRECT] = "cpu"
        print("vortex-rs: there is no CUDA device, so CUDA code runs on the CPU.", file=sys.stderr)


install.__module__ = "vortex_rs.mamba"
