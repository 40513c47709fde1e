"""Makes `import mamba_ssm` give the stand-ins.

An import hook builds the modules from the table in `names.py`. A spawned process inherits
`sys.path` but no import hook. So `sys.path` gains a folder of *stubs*: files with the packages'
names, each of which sets the hook up again.
"""

import functools
import importlib
import sys
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from vortex_rs._core.warn import warn
from vortex_rs._stand_ins import PACKAGES, STUBS
from vortex_rs._stand_ins.names import MISSING_FEATURES, MODULES
from vortex_rs.mamba._interface import STAND_IN_MARK, is_original_imported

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


def install() -> None:
    """Makes later imports of `mamba_ssm` give vortex-rs's stand-ins, here and in worker processes.

    The same goes for `causal_conv1d` and `selective_scan_cuda`, with its `_core` and `_oflex`
    variants. If one of the real packages has already been imported, this warns and changes nothing.
    A second call is harmless. transformers' own models do not change; use `accelerate` for those.
    """
    if real := [name for name in PACKAGES if is_original_imported(name)]:
        warn(
            f"install() has changed nothing, because the real {' and '.join(real)} "
            "has already been imported; call it before that import, or use `vortex-rs run`"
        )
        return
    _hook()
    if str(STUBS) not in sys.path:
        # Scripts assume that the first entry is their own folder.
        sys.path.insert(0 if sys.flags.safe_path else 1, str(STUBS))


def take_over(name: str) -> None:
    """Turns a stub, which is being imported, into the stand-in."""
    _hook()
    _IMPORTER.exec_module(sys.modules[name])


def _hook() -> None:
    if _IMPORTER not in sys.meta_path:
        sys.meta_path.insert(0, _IMPORTER)


class _Importer(MetaPathFinder, Loader):
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        package = name.partition(".")[0]
        if package not in PACKAGES:
            return None
        if name not in MODULES:
            # With `name=` set, `from a import b` would replace our message with Python's.
            raise ModuleNotFoundError(_missing_message(name))
        spec = ModuleSpec(name, self, origin=str(STUBS / f"{package}.py"), is_package=True)
        spec.has_location = True
        return spec

    def exec_module(self, module: ModuleType) -> None:
        name = module.__name__
        vars(module).update(
            {key: value for key, value in MODULES[name].items() if key not in _HIDDEN_FROM_SEARCH},
            __all__=[key for key in MODULES[name] if not key.startswith("_")],
            __getattr__=functools.partial(_attribute, name),
            # For a package, `from a import b` asks `find_spec` about a missing name, and so gets
            # our error message.
            __path__=[],
        )
        setattr(module, STAND_IN_MARK, True)
        for other in MODULES:
            if other.rpartition(".")[0] == name:
                importlib.import_module(other)


def _attribute(module: str, name: str) -> Any:
    """A stand-in module's `__getattr__`, which serves the names that transformers must not find."""
    if (
        name in MODULES[module]
        and sys._getframe(1).f_globals.get("__name__") not in _KERNEL_SEARCH_MODULES
    ):
        return MODULES[module][name]
    raise AttributeError(_missing_message(f"{module}.{name}"))


def _missing_message(name: str) -> str:
    features = [feature for part, feature in MISSING_FEATURES.items() if part in name.lower()]
    reason = f": it lacks {features[0]}" if features else ""
    return f"vortex-rs stands in for {name.partition('.')[0]}, and does not provide {name}{reason}"


_IMPORTER = _Importer()
install.__module__ = "vortex_rs.mamba"
