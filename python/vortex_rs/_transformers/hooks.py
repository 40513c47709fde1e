"""Points the kernel hooks of transformers' mixers at our functions.

A *kernel hook* is a small module, one for each mixer, through which the mixer's `forward` calls a
function. The usual way to replace that function is `kernels.kernelize`. But a model from
`from_pretrained` undoes that at each change between `train()` and `eval()`, by resetting every hook
to its class's function. So we change the hook's class. A kernel that `kernelize` puts in still
takes precedence, unless the hook's `Replacement` has `for_others`.
"""

import functools
import inspect
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import transformers
from torch import Tensor, nn

from vortex_rs._transformers.packing import MASKS_KWARG
from vortex_rs.mamba._interface import is_original_imported


class Replacement(NamedTuple):
    """Our function for one hook, and when to prefer another library's GPU kernels to it.

    Attributes:
        function: Called in place of transformers' function.
        needs_ours: Takes a call's `args` and `kwargs`, and says whether other libraries' kernels
            would get the call wrong. `args[1]` must be a tensor. If it is None, `function` takes
            every call, and its parameters are not compared with transformers'.
        package: The module in which transformers' function looks for kernels.
        inner_hooks: The hooks that transformers' function calls, which may hold kernels too.
        for_others: Takes the same as `needs_ours`, and returns the `kwargs` for other libraries'
            kernels. With it, both functions apply to a kernel from `kernelize` too.
        takes_original: Whether `function` takes transformers' function as its first argument.
    """

    function: Callable[..., Any]
    needs_ours: Callable[[tuple[Any, ...], dict[str, Any]], bool] | None = None
    package: str = ""
    inner_hooks: tuple[str, ...] = ()
    for_others: Callable[[tuple[Any, ...], dict[str, Any]], dict[str, Any]] | None = None
    takes_original: bool = False


# With this as its `self`, a hook's stock `forward` runs transformers' own function.
_UNHOOKED = nn.Module()


def make_methods(base: Any, replacement: Replacement) -> dict[str, Any]:
    """The methods of our subclass of the hook class `base`."""
    original, function, needs_ours = base.forward, replacement.function, replacement.needs_ours
    if replacement.takes_original:
        function = functools.partial(function, functools.partial(original, _UNHOOKED))

    def for_others(args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        if replacement.for_others is not None:
            kwargs = replacement.for_others(args, kwargs)
        kwargs.pop(MASKS_KWARG, None)
        return kwargs

    def forward(hook: nn.Module, *args: Any, **kwargs: Any) -> Any:
        # Under torch.compile all mixers share one `hook`, so `args[0]` is asked for kernels too.
        if (
            needs_ours is not None
            and _has_kernels(replacement, args[1], (hook, args[0]))
            and not needs_ours(args, kwargs)
        ):
            return original(_UNHOOKED, *args, **for_others(args, kwargs))
        return function(*args, **kwargs)

    def call(hook: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if "forward" in vars(hook):
            if needs_ours is not None and needs_ours(args, kwargs):
                return function(*args, **kwargs)
            kwargs = for_others(args, kwargs)
        return base.__call__(hook, *args, **kwargs)

    forward.__signature__ = inspect.signature(original)  # type: ignore[attr-defined]
    return {"forward": forward} | ({} if replacement.for_others is None else {"__call__": call})


def is_kernelized(owner: Any, names: Collection[str]) -> bool:
    """Whether `kernelize` has put a kernel in any of these hooks of a module."""
    hooks = getattr(owner, "_kernel_funcs", {})
    return any(name in names and "forward" in vars(hook) for name, hook in hooks.items())


def _has_kernels(replacement: Replacement, tensor: Tensor, owners: tuple[Any, ...]) -> bool:
    """Whether transformers' function would run another library's kernels.

    This is asked at each call, since a model can move to a GPU, and gain kernels when it does.
    """
    if _is_on_cpu(tensor):
        return False
    if tensor.is_cuda and is_original_imported(replacement.package):
        return True
    return any(is_kernelized(owner, replacement.inner_hooks) for owner in owners)


def _is_on_cpu(tensor: Tensor) -> bool:
    return tensor.is_cpu


def check(mixer: nn.Module, replacements: Mapping[str, Replacement]) -> None:
    """Raises unless the mixer has each of these hooks, with the parameters that we expect."""
    hooks = getattr(mixer, "_kernel_funcs", {})
    for name, replacement in replacements.items():
        for each in (name, *replacement.inner_hooks):
            if getattr(hooks.get(each), "kernel_layer_name", None) != each:
                raise _changed_hook_error(mixer, f"has no hook {each}")
        theirs = _parameters(type(hooks[name]).forward)[1:]
        if replacement.needs_ours is not None and not _accepts(replacement.function, theirs):
            names = ", ".join(parameter.name for parameter in theirs)
            raise _changed_hook_error(mixer, f"has a hook {name} with other parameters ({names})")


def _parameters(function: Callable[..., Any]) -> list[inspect.Parameter]:
    return list(inspect.signature(function).parameters.values())


def _accepts(function: Callable[..., Any], theirs: list[inspect.Parameter]) -> bool:
    """Whether `function` has these parameters. It may give a default to one that has none."""
    ours = _parameters(function)
    return len(ours) == len(theirs) and all(
        (own.name, own.kind) == (other.name, other.kind)
        and other.default in (own.default, other.empty)
        for own, other in zip(ours, theirs, strict=True)
    )


def _changed_hook_error(mixer: nn.Module, how: str) -> RuntimeError:
    return RuntimeError(
        f"the model is unchanged, because {type(mixer).__name__} in transformers "
        f"{transformers.__version__} {how}; vortex-rs expects the hooks of transformers 5.27, "
        "with the release of `kernels` that it requires"
    )
