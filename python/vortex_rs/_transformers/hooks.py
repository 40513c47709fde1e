"""Points the hooks of transformers' Mamba-2 mixers at the kernels.

A hook is a small module, one for each mixer, through which `forward` calls a function. The usual
way to replace that function is `kernels.kernelize`. But a model from `from_pretrained` undoes that
at each change between `train()` and `eval()`, by resetting every hook to its class's function. So
here it is the hook's class that changes. A kernel that `kernelize` puts in still takes precedence.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import transformers
from torch import Tensor, nn

from vortex_rs._transformers import mamba2
from vortex_rs._transformers.packing import MASKS_KWARG
from vortex_rs.mamba._interface import is_original_imported


class _Replacement(NamedTuple):
    function: Callable[..., Any]
    # Where transformers' function may find kernels: a module that it imports if it can, and the
    # hooks that it calls in turn.
    package: str
    inner_hooks: tuple[str, ...] = ()


_MAMBA_SSM = "mamba_ssm.ops.triton.ssd_combined"
_REPLACEMENTS = {
    "causal_conv1d_forward": _Replacement(
        mamba2.convolution, "causal_conv1d", ("causal_conv1d_fn", "causal_conv1d_update")
    ),
    "mamba2_scan_forward": _Replacement(
        mamba2.scan, _MAMBA_SSM, ("mamba_chunk_scan_combined", "selective_state_update")
    ),
    "mamba_split_conv1d_scan_combined": _Replacement(mamba2.not_fused, _MAMBA_SSM),
}
# Called on this in place of itself, a hook runs transformers' own function.
_UNHOOKED = nn.Module()


def replace_hooks(mixers: list[nn.Module]) -> None:
    """Changes nothing if it raises."""
    for mixer in mixers:
        _check(mixer)
    for mixer in mixers:
        hooks = vars(mixer)["_kernel_funcs"]
        for name, replacement in _REPLACEMENTS.items():
            if type(hooks[name]).__module__ != __name__:
                _rebuild(hooks[name], {inner: hooks[inner] for inner in replacement.inner_hooks})


@functools.cache
def _subclass(base: Any) -> Any:
    replacement, original = _REPLACEMENTS[base.kernel_layer_name], base.forward

    def forward(hook: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if replacement.function is mamba2.not_fused:
            return replacement.function(*args, **kwargs)
        # Under the compiler `hook` is one that all mixers share, but the scan gets its mixer.
        if _has_kernels(replacement, args[1], (hook, args[0])):
            is_scan = replacement.function is mamba2.scan
            series, cache = (args[1], args[5]) if is_scan else (args[1].mT, args[2])
            if not mamba2.needs_ours(args[0], series, cache, kwargs):
                kwargs.pop(MASKS_KWARG, None)
                return original(_UNHOOKED, *args, **kwargs)
        return replacement.function(*args, **kwargs)

    def reduce(hook: nn.Module) -> tuple[Any, ...]:
        return _rebuild, (base(), vars(hook)["_kernel_funcs"])

    forward.__signature__ = inspect.signature(original)  # type: ignore[attr-defined]
    members = {"forward": forward, "__reduce__": reduce, "__module__": __name__}
    return type(base.__name__, (base,), members)


# Pickles of accelerated models name this.
def _rebuild(hook: Any, inner_hooks: dict[str, nn.Module]) -> Any:
    hook.__class__, vars(hook)["_kernel_funcs"] = _subclass(hook.__class__), inner_hooks
    return hook


def _has_kernels(replacement: _Replacement, tensor: Tensor, owners: tuple[Any, ...]) -> bool:
    """This is asked at each call, since a model can move, and gain kernels when it does."""
    if _is_on_cpu(tensor):
        return False
    if tensor.is_cuda and is_original_imported(replacement.package):
        return True
    return any(
        name in replacement.inner_hooks and "forward" in vars(hook)
        for owner in owners
        for name, hook in getattr(owner, "_kernel_funcs", {}).items()
    )


def _is_on_cpu(tensor: Tensor) -> bool:
    return tensor.is_cpu


def _check(mixer: nn.Module) -> None:
    hooks = getattr(mixer, "_kernel_funcs", {})
    for name, (function, _, inner_hooks) in _REPLACEMENTS.items():
        for each in (name, *inner_hooks):
            if getattr(hooks.get(each), "kernel_layer_name", None) != each:
                raise _changed(mixer, f"has no hook {each}")
        theirs = _parameters(type(hooks[name]).forward)[1:]
        if function is not mamba2.not_fused and theirs != _parameters(function):
            names = ", ".join(parameter[0] for parameter in theirs)
            raise _changed(mixer, f"has a hook {name} with other parameters ({names})")


def _parameters(function: Callable[..., Any]) -> list[tuple[Any, ...]]:
    found = inspect.signature(function).parameters.values()
    return [(each.name, each.kind, each.default) for each in found]


def _changed(mixer: nn.Module, how: str) -> RuntimeError:
    return RuntimeError(
        f"the model is unchanged, because {type(mixer).__name__} in transformers "
        f"{transformers.__version__} {how}; vortex-rs expects the hooks of transformers 5.27, "
        "with the release of `kernels` that it requires"
    )
