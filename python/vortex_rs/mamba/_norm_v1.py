"""The norm functions of mamba_ssm 1's module `layernorm`, whose arguments have another order.

Each also takes, by keyword, the later arguments of the function of the same name in `layer_norm`.
"""

from typing import Any

from torch import Tensor

from vortex_rs.mamba import _references
from vortex_rs.mamba._nn import norm


def _in_order(function: Any, later: str) -> Any:
    names = ["x", "weight", "bias", "residual", *later.split()]

    def reordered(*args: Tensor | float | bool | None, **kwargs: Any) -> Any:
        if len(args) > len(names):
            raise TypeError(f"{function.__name__} takes at most these by position: {names}")
        return function(**dict(zip(names, args, strict=False)), **kwargs)

    reordered.__name__ = function.__name__
    reordered.__doc__ = (
        f"`{function.__name__}`, with its arguments in the order {', '.join(names)}."
    )
    return reordered


layer_norm_fn = _in_order(norm.layer_norm_fn, "eps prenorm residual_in_fp32 is_rms_norm")
rms_norm_fn = _in_order(norm.rms_norm_fn, "prenorm residual_in_fp32 eps")
layer_norm_ref = _in_order(_references.layer_norm_ref, "eps prenorm upcast")
rms_norm_ref = _in_order(_references.rms_norm_ref, "eps prenorm upcast")
