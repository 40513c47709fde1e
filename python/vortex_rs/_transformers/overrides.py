"""The methods by which an accelerated module's class differs from transformers' own."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from torch import nn

from vortex_rs._transformers import backbone, generation, hooks, norms
from vortex_rs._transformers.families import BY_MODEL_TYPE, Match, Wrapper
from vortex_rs._transformers.linears import with_our_products
from vortex_rs._transformers.packing import pack


def for_module(match: Match) -> dict[str, Any]:
    """The methods of our subclass of `match.base`."""
    base, family, role = match
    if role == "norm":
        return {
            "forward": norms.make_forward(
                base, family.has_zero_centred_norm and "Gated" not in base.__name__
            )
        }
    if role == "mixer":
        kind = match.mixer_kind
        if kind.wrapper is None:
            return {"forward": kind.forward}
        return {"forward": with_our_products(_wrap(base, kind.wrapper), base), **kind.methods}
    if role == "dense":
        return {"forward": with_our_products(base.forward, base)}
    if role == "backbone":
        run = functools.partial(
            backbone.run, attention_kind=family.attention, drops_kwargs=match.drops_kwargs
        )
        return {"forward": with_our_products(_wrap(base, run), base)}
    forward = _wrap(base, _call_with_packed_kwargs) if match.drops_kwargs else base.forward
    methods = generation.make_methods(base, family.attention)
    return {"forward": with_our_products(forward, base), **methods}


def for_hook(base: Any, model_type: str) -> dict[str, Any]:
    """The methods of our subclass of a kernel hook's class."""
    replacement = BY_MODEL_TYPE[model_type].hooks[base.kernel_layer_name]
    return hooks.make_methods(base, replacement)


def _call_with_packed_kwargs(
    forward: Callable[..., Any], model: Any, kwargs: dict[str, Any]
) -> Any:
    return forward(model, **pack(kwargs))


def _wrap(base: Any, wrapper: Wrapper) -> Callable[..., Any]:
    """A `forward` that gives `wrapper` every argument by name.

    A forward pre-hook would not do, since peft calls `forward` directly.
    """
    original = base.forward
    parameters = list(inspect.signature(original).parameters.values())[1:]
    names = [each.name for each in parameters if each.kind == each.POSITIONAL_OR_KEYWORD]

    @functools.wraps(original)
    def forward(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        named = dict(zip(names, args, strict=False))
        if len(args) > len(names) or any(name in kwargs for name in named):
            return original(module, *args, **kwargs)  # Raises Python's own TypeError.
        return wrapper(original, module, named | kwargs)

    return forward
