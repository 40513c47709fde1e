"""Walks a model, and gives our subclass to each module that the table of families lists."""

import sys
from typing import Any

from torch import nn

from vortex_rs._transformers import backbone, families, hooks, norms
from vortex_rs._transformers.families import Match
from vortex_rs._transformers.subclasses import (
    PACKING_PRE_HOOK,
    is_switched,
    subclass_of,
    switch_hook,
)


def switch_model(model: nn.Module) -> None:
    """Does the work of `accelerate`. Every check comes before the first change."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}; expected a transformers model")
    found = _listed_modules(model)
    mixers = [
        (module, match)
        for module, match in found
        if match.role == "mixer" and not _is_left_alone(module, match)
    ]
    if not mixers:
        names = ", ".join(family.name for family in families.FAMILIES)
        raise ValueError(f"model is a {type(model).__name__} with no layer to speed up ({names})")
    for mixer, match in mixers:
        hooks.check(mixer, match.mixer_kind.hooks)

    for mixer, match in mixers:
        _switch_hooks(mixer, match)
    for module, match in found:
        if not is_switched(module) and (cls := _new_class(module, match)):
            _set_class(module, cls)
        if _needs_pre_hook(module, match):
            module.register_forward_pre_hook(PACKING_PRE_HOOK, with_kwargs=True)
        if match.role == "backbone":
            _note_unaccelerated_mixers(module)


def _listed_modules(model: nn.Module) -> list[tuple[nn.Module, Match]]:
    return [(each, match) for each in model.modules() if (match := families.find(type(each)))]


def _is_left_alone(module: nn.Module, match: Match) -> bool:
    """Whether the module is of a user's subclass, whose `forward` we must not replace."""
    if not match.replaces_forward:
        return False
    return _unsharded_class(module) not in (match.base, subclass_of(match.base))


def _switch_hooks(mixer: nn.Module, match: Match) -> None:
    for name, replacement in match.mixer_kind.hooks.items():
        own = vars(mixer)["_kernel_funcs"]
        if not is_switched(own[name]):
            inner_hooks = {inner: own[inner] for inner in replacement.inner_hooks}
            switch_hook(match.family.model_type, own[name], inner_hooks)


def _new_class(module: nn.Module, match: Match) -> type[Any] | None:
    """The class that the module is to have, or None if it keeps its own."""
    cls: Any = type(module)
    if match.role == "layer" or _is_left_alone(module, match):
        return None
    if not match.replaces_forward:
        return subclass_of(cls)
    ours = subclass_of(match.base)
    if match.role == "norm" and not norms.computes_the_same(module, match.base, ours):
        return None
    if cls is match.base:
        return ours
    # The class that `fully_shard` made is made again, on our subclass.
    return type(cls.__name__, (cls.__bases__[0], ours), dict(vars(cls)))


def _unsharded_class(module: nn.Module) -> type[Any]:
    """The module's class, or the one that it had before `fully_shard` gave it a subclass."""
    cls, fsdp = type(module), sys.modules.get("torch.distributed.fsdp")
    is_sharded = fsdp is not None and cls.__bases__[:-1] == (fsdp.FSDPModule,)
    return cls.__bases__[-1] if is_sharded else cls


def _set_class(module: nn.Module, cls: type[Any]) -> None:
    old_forward, own = type(module).forward, vars(module)
    module.__class__ = cls
    # A device map keeps the old method, bound, under one of these names.
    for name in ("_old_forward", "forward"):
        if getattr(own.get(name), "__func__", None) is old_forward:
            own[name] = cls.forward.__get__(module)


def _needs_pre_hook(module: nn.Module, match: Match) -> bool:
    """Whether the module would drop keyword arguments that no `forward` of ours has packed."""
    if not match.drops_kwargs or PACKING_PRE_HOOK in module._forward_pre_hooks.values():
        return False
    # Mixed-precision trainers replace a model's `forward` with one that calls the old class's.
    return match.role == "layer" or (match.role == "head" and "forward" in vars(module))


def _note_unaccelerated_mixers(model: nn.Module) -> None:
    """Lets the backbone refuse the calls that a mixer which is left alone would get wrong."""
    for module, match in _listed_modules(model):
        if match.role == "mixer" and _is_left_alone(module, match):
            vars(model)[backbone.UNACCELERATED] = type(module).__name__
