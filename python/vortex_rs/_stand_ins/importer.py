"""The import hook. It builds the stand-in modules from the table in `names.py`, or finds a fork."""

import functools
import importlib
import sys
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, NoReturn

from vortex_rs._stand_ins import PACKAGES, PYTHON_PACKAGES, STUBS, forks
from vortex_rs._stand_ins.imports import find_after

# The part of a fork that needs a GPU, and so is always ours.
_KERNELS = "mamba_ssm.ops.triton"
# transformers searches `mamba_ssm` for kernels. If it found ours, it would take other code paths on
# CUDA, which do not all compute the same: Falcon-H1's training logits can change altogether. So
# these modules of transformers do not see these functions.
_KERNEL_SEARCH_MODULES = (
    "transformers.integrations.hub_kernels",
    "transformers.utils.import_utils",
)
_HIDDEN_FROM_SEARCH = (
    "causal_conv1d_fn",
    "causal_conv1d_update",
    "mamba_chunk_scan_combined",
    "mamba_inner_fn",
    "mamba_split_conv1d_scan_combined",
    "selective_scan_fn",
    "selective_state_update",
)


def _names() -> Any:
    """The table imports torch, which must wait until the script asks for it."""
    return importlib.import_module("vortex_rs._stand_ins.names")


class _Importer(MetaPathFinder, Loader):
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        package = name.partition(".")[0]
        if package not in PACKAGES:
            return None
        if name in PYTHON_PACKAGES and (fork := forks.find(name)) is not None:
            return forks.announced(fork)
        if name != package and _is_fork(package) and not _is_kernel(name):
            spec = find_after(self, name, path) if name == "mamba_ssm.utils.generation" else None
            return spec and forks.with_generation_mended(spec)
        if name != package and name not in _names().MODULES and not _is_fork(package):
            # With `name=` set, `from a import b` would replace our message with Python's.
            raise ModuleNotFoundError(_missing_message(name))
        spec = ModuleSpec(name, self, origin=str(STUBS / f"{package}.py"), is_package=True)
        spec.has_location = True
        return spec

    def exec_module(self, module: ModuleType) -> None:
        name, table = module.__name__, _names()
        members = table.MODULES.get(name, {})
        vars(module).update(
            {key: value for key, value in members.items() if key not in _HIDDEN_FROM_SEARCH},
            __all__=[key for key in members if not key.startswith("_")],
            __getattr__=functools.partial(_attribute, name),
            # For a package, `from a import b` asks `find_spec` about a missing name, and so gets
            # our error message.
            __path__=[],
        )
        setattr(module, table.STAND_IN_MARK, True)
        for other in table.MODULES:
            if other.rpartition(".")[0] == name:
                importlib.import_module(other)


IMPORTER = _Importer()


def _is_kernel(module: str) -> bool:
    return f"{module}.".startswith(f"{_KERNELS}.")


def _is_fork(package: str) -> bool:
    spec = getattr(sys.modules.get(package), "__spec__", None)
    return spec is not None and spec.loader is not IMPORTER


def _attribute(module: str, name: str) -> Any:
    """A stand-in module's `__getattr__`. It serves the names that transformers must not find.

    Code often imports a name that it never calls, so some that we lack raise only when called. Not
    all do, since other code tests for a feature by importing it.
    """
    table, whole = _names(), f"{module}.{name}"
    is_search = sys._getframe(1).f_globals.get("__name__") in _KERNEL_SEARCH_MODULES
    if name.startswith("__") or is_search or whole in table.MODULES:
        raise AttributeError(_missing_message(whole))
    if name in table.MODULES.get(module, ()):
        return table.MODULES[module][name]
    is_of_fork = _is_kernel(module) and _is_fork("mamba_ssm")
    if name.startswith("_") or is_of_fork or name in table.UNUSED.get(module, ()):
        return _lacking(whole)
    raise AttributeError(_missing_message(whole))


@functools.cache
def _lacking(whole: str) -> type:
    """It is a class, so that code can also derive from it, or test for it with `isinstance`."""

    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError(_missing_message(whole))

    members = {"__new__": refuse, "__class_getitem__": refuse, "apply": refuse}
    return type(whole.rpartition(".")[2], (), members)


def _missing_message(name: str) -> str:
    reasons = [why for part, why in _names().MISSING_FEATURES.items() if part in name.lower()]
    reason = f": {reasons[0]}" if reasons else ""
    return f"vortex-rs stands in for {name.partition('.')[0]}, and does not provide {name}{reason}"
