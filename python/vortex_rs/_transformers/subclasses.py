"""Makes the classes of an accelerated model's parts, and says how to pickle their instances.

`accelerate` changes a module by giving it a subclass of its class. The subclasses are made on
demand, so pickle cannot find them by name. A pickle holds transformers' own class instead, with a
call of the public `restore_accelerated`.

`from vortex_rs.mamba import *` loads this file, and must work without transformers. So the
functions import the table of families when they run.
"""

import functools
from typing import Any

from torch import nn

from vortex_rs._transformers.packing import pack_call
from vortex_rs._transformers.version import check_transformers

# The attribute of each of our subclasses that holds the class which it replaced.
_STOCK_CLASS = "_stock_class"


def restore_accelerated(part: str, *arguments: Any) -> Any:
    """Rebuilds one part of an accelerated model. Pickles call this function; programs need not.

    Args:
        part, arguments: One of
            "module", transformers' class, which gives an instance for pickle to fill in;
            "kernel_hook", the model type, transformers' hook and the hooks that it calls, by name;
            "pre_hook", with no arguments.
    """
    check_transformers()
    if part == "module":
        return object.__new__(subclass_of(*arguments))
    if part == "kernel_hook":
        return switch_hook(*arguments)
    if part == "pre_hook":
        return PACKING_PRE_HOOK
    raise ValueError(
        f"part is {part!r}; expected 'module', 'kernel_hook' or 'pre_hook'. "
        "A newer release of vortex-rs may have written this pickle."
    )


restore_accelerated.__module__ = "vortex_rs.mamba"


def is_switched(module: nn.Module) -> bool:
    """Whether the module's class is one of our subclasses, or derives from one."""
    return hasattr(type(module), _STOCK_CLASS)


@functools.cache
def subclass_of(cls: type[Any]) -> type[nn.Module]:
    """Our subclass of `cls`, which is a class in the table of families or derives from one."""
    from vortex_rs._transformers import families, overrides

    match = families.find(cls)
    if match is None:
        raise ValueError(
            f"{cls.__name__} is not a class that this release of vortex-rs accelerates"
        )
    # transformers and its tools pick layers out by class name. They also look up a model's source,
    # recorded outputs and checkpoint format by its module, which a wrapper therefore keeps too.
    module = __name__ if match.replaces_forward else cls.__module__
    members = {"__module__": module, "__qualname__": cls.__qualname__, _STOCK_CLASS: cls}
    if cls is not match.base:
        # This puts our methods between a user's subclass and transformers' class.
        return type(cls.__name__, (cls, subclass_of(match.base)), members)
    methods = overrides.for_module(match) | {"__reduce_ex__": _reduce_module}
    return type(cls.__name__, (cls,), members | methods)


def _reduce_module(module: nn.Module, protocol: int) -> Any:
    stock_class = vars(type(module)).get(_STOCK_CLASS)
    if stock_class is None:  # Someone has derived a class from ours, which a copy must keep.
        return object.__reduce_ex__(module, protocol)
    return restore_accelerated, ("module", stock_class), module.__getstate__()


def switch_hook(model_type: str, hook: Any, inner_hooks: dict[str, nn.Module]) -> Any:
    """Gives a kernel hook our subclass. `inner_hooks` are those that its stock function calls."""
    hook.__class__ = _hook_subclass_of(hook.__class__, model_type)
    vars(hook)["_kernel_funcs"] = inner_hooks
    return hook


@functools.cache
def _hook_subclass_of(cls: Any, model_type: str) -> type[nn.Module]:
    from vortex_rs._transformers import overrides

    def reduce(hook: nn.Module) -> tuple[Any, ...]:
        return restore_accelerated, ("kernel_hook", model_type, cls(), vars(hook)["_kernel_funcs"])

    members = {"__module__": __name__, "__reduce__": reduce, _STOCK_CLASS: cls}
    return type(cls.__name__, (cls,), members | overrides.for_hook(cls, model_type))


class _PackingPreHook:
    """`pack_call` as a forward pre-hook. A plain function would be pickled by its private name."""

    def __call__(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return pack_call(module, args, kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return restore_accelerated, ("pre_hook",)


PACKING_PRE_HOOK = _PackingPreHook()
