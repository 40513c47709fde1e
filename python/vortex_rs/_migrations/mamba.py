"""The parts of an accelerated transformers model, as older releases' pickles name them.

Those pickles name our subclass of each mixer and norm, which is now made on demand and has no
importable name. Their models keep what that release switched: the mixers, norms and hooks.
"""

import importlib
from typing import Any

from torch import nn

from vortex_rs._transformers.families import FAMILIES
from vortex_rs._transformers.subclasses import restore_accelerated, subclass_of

pre_hook = restore_accelerated("pre_hook")


def rebuild_hook(hook: nn.Module, inner_hooks: dict[str, nn.Module]) -> Any:
    """The pickles do not say which family a hook is of, but all had the hooks of Mamba2."""
    return restore_accelerated("kernel_hook", "mamba2", hook, inner_hooks)


def __getattr__(name: str) -> type[nn.Module]:
    """Our subclass of transformers' mixer or norm of this name."""
    for family in FAMILIES:
        if name in family.roles:
            return subclass_of(getattr(importlib.import_module(family.module), name))
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
