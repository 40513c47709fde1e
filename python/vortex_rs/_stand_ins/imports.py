"""Helpers for import hooks."""

import sys
from collections.abc import Callable
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


def find_after(finder: object, name: str, path: Any) -> ModuleSpec | None:
    """What the finders that come after this one would find."""
    later = sys.meta_path[sys.meta_path.index(finder) + 1 :]  # type: ignore[arg-type]
    return next(filter(None, (each.find_spec(name, path) for each in later)), None)


def around_execution(
    spec: ModuleSpec,
    before: Callable[[], object] = lambda: None,
    after: Callable[[ModuleType], object] = lambda _: None,
) -> ModuleSpec:
    """Has the two functions called if the module is imported, and not only looked for."""
    loader: Any = spec.loader
    execute = loader.exec_module

    def exec_module(module: ModuleType) -> None:
        if module.__spec__ is not spec:  # A loader may serve several modules.
            return execute(module)  # type: ignore[no-any-return]
        before()
        execute(module)
        after(module)

    loader.exec_module = exec_module
    return spec


def after_import(name: str, callback: Callable[[Any], object]) -> None:
    """Calls `callback` with the module once it has been imported, which may be now."""
    if name in sys.modules:
        callback(sys.modules[name])
    else:
        sys.meta_path.insert(0, _Watcher(name, callback))


class _Watcher(MetaPathFinder):
    def __init__(self, name: str, callback: Callable[[Any], object]) -> None:
        self.name, self.callback = name, callback

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        spec = find_after(self, name, path) if name == self.name else None
        return spec and around_execution(spec, after=self.callback)
