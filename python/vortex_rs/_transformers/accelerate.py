"""Switches one transformers model to the kernels."""

import sys
from typing import Any, TypeVar

from torch import nn

from vortex_rs._core.extras import needs

Model = TypeVar("Model", bound=nn.Module)
_FAMILIES = (
    "Mamba, FalconMamba, Jamba, Zamba, Mamba2, Bamba, FalconH1, GraniteMoeHybrid, NemotronH, Zamba2"
)


def accelerate(model: Model) -> Model:
    """Makes a transformers model run its scans and convolutions on the kernels, for prefill, cached
    generation and training. Returns `model`, whose parameters, config and saved files are as
    before. No other model changes. The model then also keeps packed documents apart, and skips
    padding wherever it is.

    It takes Mamba, FalconMamba, Jamba, Zamba, Mamba2, Bamba, FalconH1, GraniteMoeHybrid, NemotronH
    and Zamba2.

    Raises:
        ValueError: If the model has no layer of those kinds.
        RuntimeError: If transformers lacks the hooks that a Mamba-2 layer needs. Nothing changes.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}; expected a transformers model")
    with needs("hf"):
        from vortex_rs._transformers import backbone, hooks, norms, packing, wrappers
        from vortex_rs._transformers import mamba1 as _mixers

    modules, known = list(model.modules()), _mixers.FASTER
    switched = (*known, *known.values())
    mixers = [each for each in modules if _unsharded(each) in switched]
    hooked = [each for each in modules if wrappers.base_among(type(each), wrappers.MAMBA2_MIXERS)]
    if not mixers and not hooked:
        name = type(model).__name__
        raise ValueError(f"model is a {name} with no layer to speed up ({_FAMILIES})")
    hooks.replace_hooks(hooked)
    for module in modules:
        kind = _unsharded(module)
        if faster := known.get(kind) or norms.faster(kind, module):
            _switch(module, _sharded_like(module, faster))
        elif wrapped := wrappers.wrapped(type(module)):
            _switch(module, wrapped)
        # Mixed-precision trainers replace a model's `forward` with one that calls the old class's.
        heads = packing.DROPPING_HEADS if "forward" in vars(module) else ()
        if wrappers.base_among(kind, (*packing.DROPPING_LAYERS, *heads)):
            packing.carry_seq_idx(module)
        if wrappers.base_among(kind, wrappers.BACKBONES):
            for each in module.modules():
                if isinstance(each, tuple(known)) and _unsharded(each) not in switched:
                    vars(module)[backbone.UNACCELERATED] = type(each).__name__
    return model


def _unsharded(module: nn.Module) -> type[Any]:
    """A subclass may compute something else, so only the classes themselves are switched. But the
    subclass that `fully_shard` makes stands for its base.
    """
    kind, fsdp = type(module), sys.modules.get("torch.distributed.fsdp")
    is_sharded = fsdp is not None and kind.__bases__[:-1] == (fsdp.FSDPModule,)
    return kind.__bases__[-1] if is_sharded else kind


def _sharded_like(module: nn.Module, faster: type[Any]) -> type[Any]:
    kind = type(module)
    if kind is _unsharded(module):
        return faster
    return type(kind.__name__, (kind.__bases__[0], faster), dict(vars(kind)))


def _switch(module: nn.Module, kind: type[Any]) -> None:
    before, own = type(module).forward, vars(module)
    module.__class__ = kind
    # A device map keeps the old method, bound, under one of these names.
    for name in ("_old_forward", "forward"):
        if getattr(own.get(name), "__func__", None) is before:
            own[name] = kind.forward.__get__(module)
