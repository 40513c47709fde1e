"""Subclasses of transformers' models and Mamba-2 mixers that prepare the arguments of `forward`.

A forward pre-hook would miss a direct call of `forward`, which peft makes. The subclasses keep the
name and the module of their bases, by which transformers looks up a model's source, its recorded
outputs and its checkpoint format. So pickles cannot name them, and hold `_new` and the base.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from vortex_rs._transformers import backbone, mamba2
from vortex_rs._transformers.packing import DROPPING_HEADS, pack

MAMBA2_MIXERS = (
    "Mamba2Mixer",
    "BambaMixer",
    "FalconH1Mixer",
    "GraniteMoeHybridMambaLayer",
    "NemotronHMamba2Mixer",
    "Zamba2MambaMixer",
)
_DROPPING = ("Mamba", "FalconMamba")
_HYBRIDS = ("Jamba", "Zamba", "Bamba", "FalconH1", "GraniteMoeHybrid", "NemotronH", "Zamba2")

# It takes transformers' `forward`, the module, and every argument by name.
_Wrapper = Callable[[Callable[..., Any], Any, dict[str, Any]], Any]


def _call_head(forward: Callable[..., Any], model: Any, kwargs: dict[str, Any]) -> Any:
    return forward(model, **pack(kwargs))


BACKBONES: dict[str, _Wrapper] = {
    "Mamba2Model": backbone.run,
    **{f"{name}Model": functools.partial(backbone.run, drops_kwargs=True) for name in _DROPPING},
    **{f"{name}Model": functools.partial(backbone.run, is_hybrid=True) for name in _HYBRIDS},
}
_WRAPPERS: dict[str, _Wrapper] = {
    **BACKBONES,
    **dict.fromkeys(MAMBA2_MIXERS, mamba2.call_mixer),
    **dict.fromkeys(DROPPING_HEADS, _call_head),
}
_HEADS = tuple(f"{name}ForCausalLM" for name in (*_DROPPING, "Mamba2", *_HYBRIDS))


def base_among(kind: type[Any], names: Any) -> Any:
    """transformers' class of one of these names that `kind` derives from. Names are used so that
    no other family of transformers has to be imported.
    """
    for base in reversed(kind.__mro__):
        if base.__name__ in names and base.__module__.startswith("transformers."):
            return base
    return None


def wrapped(kind: Any) -> type[nn.Module] | None:
    """The class that a module of this class is to have, or None if it needs no other."""
    if hasattr(kind, "_unwrapped") or base_among(kind, (*_WRAPPERS, *_HEADS)) is None:
        return None
    return _subclass(kind)


@functools.cache
def _subclass(kind: Any) -> type[nn.Module]:
    base = base_among(kind, (*_WRAPPERS, *_HEADS))
    assert base is not None
    members = {"__module__": kind.__module__, "__qualname__": kind.__qualname__, "_unwrapped": kind}
    if kind is not base:
        # The wrapper goes between a user's subclass and transformers' class.
        return type(kind.__name__, (kind, _subclass(base)), members)
    members["__reduce_ex__"] = _reduce
    if kind.__name__ in _WRAPPERS:
        members["forward"] = _forward(kind.forward, _WRAPPERS[kind.__name__])
    if kind.__name__ in _HEADS:
        members |= _generation_methods(kind)
    return type(kind.__name__, (kind,), members)


def _forward(original: Callable[..., Any], wrapper: _Wrapper) -> Callable[..., Any]:
    parameters = list(inspect.signature(original).parameters.values())[1:]
    names = [each.name for each in parameters if each.kind == each.POSITIONAL_OR_KEYWORD]

    @functools.wraps(original)
    def forward(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        named = dict(zip(names, args, strict=False))
        if len(args) > len(names) or any(name in kwargs for name in named):
            return original(module, *args, **kwargs)  # It raises Python's own error.
        return wrapper(original, module, named | kwargs)

    return forward


def _generation_methods(base: Any) -> dict[str, Any]:
    def positions(model: Any, inputs_tensor: Tensor, model_kwargs: dict[str, Any]) -> Any:
        """transformers counts on from the last position, and gives 0 to padding there."""
        mask = model_kwargs.get("attention_mask")
        if isinstance(mask, Tensor) and mask.ndim == 2:
            return (mask.long().cumsum(1) - 1).clamp(min=0)
        return base._prepare_position_ids_for_generation(model, inputs_tensor, model_kwargs)

    def prefill(
        model: Any,
        input_ids: Tensor,
        generation_config: Any,
        model_kwargs: dict[str, Any],
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        mask = model_kwargs.get("attention_mask")
        if generation_config.prefill_chunk_size and mask is not None and not mask[:, -1].all():
            raise ValueError(
                "with prefill_chunk_size, a prompt that is padded on the right may end before the "
                "chunk from which its next token is drawn; pad on the left"
            )
        return base._prefill(model, input_ids, generation_config, model_kwargs, *args, **kwargs)

    return {"_prepare_position_ids_for_generation": positions, "_prefill": prefill}


def _reduce(module: Any, protocol: int) -> tuple[Any, ...]:
    return _new, (module._unwrapped,), module.__getstate__()


# Pickles of accelerated models name this.
def _new(kind: Any) -> nn.Module:
    return object.__new__(_subclass(kind))
