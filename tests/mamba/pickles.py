"""Reads which of this package's names a pickle holds."""

import io
import pickle

from vortex_rs import mamba

PUBLIC = {(module.__name__, name) for module in (mamba, mamba.compat) for name in module.__all__}


def round_trip(value):
    """A copy of `value` through pickle, and each (module, name) of ours that loading looked up."""
    names = set()

    class Recorder(pickle.Unpickler):
        def find_class(self, module, name):
            if module.startswith("vortex_rs"):
                names.add((module, name))
            return super().find_class(module, name)

    return Recorder(io.BytesIO(pickle.dumps(value))).load(), names


def assert_public(value):
    """Returns the copy."""
    copy, names = round_trip(value)
    assert names and names <= PUBLIC
    return copy
