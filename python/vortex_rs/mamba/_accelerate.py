"""Switches one transformers model to the kernels."""

import sys
from typing import Any, TypeVar

from torch import nn

from vortex_rs._extras import needs

Model = TypeVar("Model", bound=nn.Module)


def accelerate(model: Model) -> Model:
    """Makes a Mamba, FalconMamba or Jamba model run its scans and convolutions on the kernels, for
    prefill, cached generation and training. Returns `model`, whose parameters, config and saved
    files are as before. No other model changes.

    Raises:
        ValueError: If the model has no layer of those kinds.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}; expected a transformers model")
    with needs("hf"):
        from vortex_rs.mamba._mixers import FASTER

    mixers = [(each, kind) for each in model.modules() if (kind := _faster(type(each), FASTER))]
    if not mixers:
        kinds = ", ".join(kind.__name__ for kind in FASTER)
        raise ValueError(f"model is a {type(model).__name__} with no layer to speed up ({kinds})")
    for mixer, kind in mixers:
        mixer.__class__ = kind
        # A model loaded with a device map calls this, which is still bound to the old method.
        if "_old_forward" in vars(mixer):
            vars(mixer)["_old_forward"] = type(mixer).forward.__get__(mixer)
    return model


def _faster(kind: type[Any], faster: dict[type[Any], type[nn.Module]]) -> type[Any] | None:
    """A subclass may compute something else, so only the classes themselves are switched, and the
    subclass that `fully_shard` makes of each.
    """
    fsdp = sys.modules.get("torch.distributed.fsdp")
    if fsdp is not None and kind.__bases__[:-1] == (fsdp.FSDPModule,):
        base = _faster(kind.__bases__[-1], faster)
        return base and type(kind.__name__, (fsdp.FSDPModule, base), dict(vars(kind)))
    return kind if kind in faster.values() else faster.get(kind)
