"""Switches one transformers model to the kernels."""

from typing import TypeVar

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

    # A subclass may compute something else, so only the classes themselves are switched.
    mixers = [each for each in model.modules() if type(each) in (*FASTER, *FASTER.values())]
    if not mixers:
        kinds = ", ".join(kind.__name__ for kind in FASTER)
        raise ValueError(f"model is a {type(model).__name__} with no layer to speed up ({kinds})")
    for mixer in mixers:
        mixer.__class__ = FASTER.get(type(mixer), type(mixer))
        # A model loaded with a device map calls this, which is still bound to the old method.
        if "_old_forward" in vars(mixer):
            vars(mixer)["_old_forward"] = type(mixer).forward.__get__(mixer)
    return model
