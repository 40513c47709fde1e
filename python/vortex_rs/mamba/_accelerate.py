"""Switches one transformers model to the kernels."""

import sys
from typing import Any, TypeVar

from torch import nn

from vortex_rs._extras import needs

Model = TypeVar("Model", bound=nn.Module)
_FAMILIES = (
    "Mamba, FalconMamba, Jamba, Zamba, Mamba2, Bamba, FalconH1, GraniteMoeHybrid, NemotronH, Zamba2"
)
_MAMBA2_MIXERS = (
    "Mamba2Mixer",
    "BambaMixer",
    "FalconH1Mixer",
    "GraniteMoeHybridMambaLayer",
    "NemotronHMamba2Mixer",
    "Zamba2MambaMixer",
)


def accelerate(model: Model) -> Model:
    """Makes a transformers model run its scans and convolutions on the kernels, for prefill, cached
    generation and training. Returns `model`, whose parameters, config and saved files are as
    before. No other model changes.

    It takes Mamba, FalconMamba, Jamba, Zamba, Mamba2, Bamba, FalconH1, GraniteMoeHybrid, NemotronH
    and Zamba2.

    Raises:
        ValueError: If the model has no layer of those kinds.
        RuntimeError: If transformers lacks the hooks that a Mamba-2 layer needs. Nothing changes.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}; expected a transformers model")
    with needs("hf"):
        from vortex_rs.mamba import _hooks, _mixers, _norms, _packing

    modules, known = list(model.modules()), _mixers.FASTER
    mixers = [each for each in modules if _unsharded(each) in (*known, *known.values())]
    hooked = [each for each in modules if _is_one_of(each, _MAMBA2_MIXERS)]
    if not mixers and not hooked:
        name = type(model).__name__
        raise ValueError(f"model is a {name} with no layer to speed up ({_FAMILIES})")
    _hooks.replace_hooks(hooked)
    for module in modules:
        kind = _unsharded(module)
        if faster := known.get(kind) or _norms.faster(kind, module):
            _switch(module, faster)
        if _is_one_of(module, _packing.DROPPING):
            _packing.carry_seq_idx(module)
    return model


def _is_one_of(module: nn.Module, names: tuple[str, ...]) -> bool:
    """By name, so that no other family of transformers has to be imported."""
    return any(
        kind.__name__ in names and kind.__module__.startswith("transformers.")
        for kind in type(module).__mro__
    )


def _unsharded(module: nn.Module) -> type[Any]:
    """A subclass may compute something else, so only the classes themselves are switched. But the
    subclass that `fully_shard` makes stands for its base.
    """
    kind, fsdp = type(module), sys.modules.get("torch.distributed.fsdp")
    is_sharded = fsdp is not None and kind.__bases__[:-1] == (fsdp.FSDPModule,)
    return kind.__bases__[-1] if is_sharded else kind


def _switch(module: nn.Module, faster: type[Any]) -> None:
    kind = type(module)
    if kind is not _unsharded(module):
        faster = type(kind.__name__, (kind.__bases__[0], faster), dict(vars(kind)))
    module.__class__ = faster
    # A model loaded with a device map calls this, which is still bound to the old method.
    if "_old_forward" in vars(module):
        vars(module)["_old_forward"] = faster.forward.__get__(module)
