"""Python runs this at its start, when this folder is on `PYTHONPATH`.

Importing vortex-rs here would load NumPy before the script can set the variables that it reads. So
this waits until the script first looks for torch, or for a package that has a stand-in.
"""

import importlib.util
import os
import sys
from importlib.machinery import ModuleSpec, PathFinder

_FOLDER = os.path.dirname(__file__)


class _Trigger:
    def __init__(self) -> None:
        self.names = {"torch", *(name.removesuffix(".py") for name in os.listdir(_FOLDER))}

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name not in self.names:
            return None
        # The import that is under way still goes through the old list.
        sys.meta_path = [finder for finder in sys.meta_path if finder is not self]
        # A script may start a Python of another environment.
        if importlib.util.find_spec("vortex_rs") is None:
            return None
        importlib.import_module("vortex_rs._stand_ins.install").start()
        return importlib.util.find_spec(name)


# This file hides any other of its name, such as Debian's.
_others = [each for each in sys.path if os.path.realpath(each) != os.path.realpath(_FOLDER)]
if (_spec := PathFinder.find_spec(__name__, _others)) and _spec.loader:
    _spec.loader.exec_module(importlib.util.module_from_spec(_spec))
sys.meta_path.insert(0, _Trigger())
