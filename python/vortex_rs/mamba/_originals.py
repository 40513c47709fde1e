"""Tells the real `mamba_ssm` and `causal_conv1d` from the modules that `install` provides."""

import sys

# The attribute that marks a module as a stand-in.
STAND_IN_MARK = "_is_stand_in"


def is_original_imported(name: str) -> bool:
    """Whether the module `name` has been imported, and is not a stand-in."""
    module = sys.modules.get(name)
    return module is not None and not hasattr(module, STAND_IN_MARK)
