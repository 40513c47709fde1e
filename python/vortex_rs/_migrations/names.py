"""Lets `pickle` find classes under the module names that older releases gave them."""

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

# Each old module, and the module that has its names today.
MOVED = {
    "vortex_rs.mamba._hooks": "vortex_rs._transformers.hooks",
    "vortex_rs.mamba._mixers": "vortex_rs._transformers.mixers",
    "vortex_rs.mamba._norms": "vortex_rs._transformers.norms",
    "vortex_rs.mamba._packing": "vortex_rs._transformers.packing",
    "vortex_rs.mamba._wrappers": "vortex_rs._transformers.wrappers",
    "vortex_rs.torch._atlas": "vortex_rs.atlas.torch",
    "vortex_rs.torch._atlas.nuisance": "vortex_rs.atlas.torch.nuisance",
    "vortex_rs.torch._atlas.terms": "vortex_rs.atlas.torch.terms",
}


class _OldModules:
    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        return ModuleSpec(name, self, is_package=True) if name in MOVED else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = importlib.import_module(
            MOVED[module.__name__]
        ).__getattribute__


sys.meta_path.append(_OldModules())
