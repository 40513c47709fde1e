"""Public names that are imported at first use."""

import importlib
from collections.abc import Callable
from typing import Any


def exports(package: str, **modules: str) -> Callable[[str], Any]:
    """Gives a `__getattr__` for `package` that takes each name from the module given for it.

    A package uses this to export a function whose module imports that package, or imports torch.
    """

    def find(name: str) -> Any:
        if name not in modules:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return getattr(importlib.import_module(modules[name]), name)

    return find
