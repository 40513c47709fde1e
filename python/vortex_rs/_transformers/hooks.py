"""Points the kernel hooks of transformers' mixers at our functions.

A *kernel hook* is a small module, one for each mixer, through which the mixer's `forward` calls a
function. The usual way to replace that function is `kernels.kernelize`. But a model from
`from_pretrained` undoes that at each change between `train()` and `eval()`, by resetting every hook
to its class's function. So we change the hook's class. A kernel that `kernelize` puts in still
takes precedence.
"""

import inspect
from collections.abc import Callable, Mapping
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
            would get the call wrong. `args` must start with a module and a tensor. If it is None,
            `function` takes every call, and its parameters are not compared with transformers'.
        package: The module in which transformers' function looks for kernels.
        inner_hooks: The hooks that transformers' function calls, which may hold kernels too.
    """

    function: Callable[..., Any]
    needs_ours: Callable[[tuple[Any, ...], dict[str, Any]], bool] | None = None
    package: str = ""
    inner_hooks: tuple[str, ...] = ()


# With this as its `self`, a hook's stock `forward` runs transformers' own function.
_UNHOOKED = nn.Module()


def make_forward(base: Any, replacement: Replacement) -> Callable[..., Any]:
    """The `forward` for our subclass of the hook class `base`."""
    original, function, needs_ours = base.forward, replacement.function, replacement.needs_ours

    def forward(hook: nn.Module, *args: Any, **kwargs: Any) -> Any:
        # Under torch.compile all mixers share one `hook`, so `args[0]` is asked for kernels too.
        if (
            needs_ours is not None
            and _has_kernels(replacement, args[1], (hook, args[0]))
            and not needs_ours(args, kwargs)
        ):
            kwargs.pop(MASKS_KWARG, None)
            return original(_UNHOOKED, *args, **kwargs)
        return function(*args, **kwargs)

    forward.__signature__ = inspect.signature(original)  # type: ignore[attr-defined]
    return forward


def _has_kernels(replacement: Replacement, tensor: Tensor, owners: tuple[Any, ...]) -> bool:
    """Whether transformers' function would run another library's kernels.

    This is asked at each call, since a model can move to a GPU, and gain kernels when it does.
    """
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


def check(mixer: nn.Module, replacements: Mapping[str, Replacement]) -> None:
    """Raises unless the mixer has each of these hooks, with the parameters that we expect."""
    hooks = getattr(mixer, "_kernel_funcs", {})
    for name, replacement in replacements.items():
        for each in (name, *replacement.inner_hooks):
            if getattr(hooks.get(each), "kernel_layer_name", None) != each:
                raise _changed_hook_error(mixer, f"has no hook {each}")
        theirs = _parameters(type(hooks[name]).forward)[1:]
        if replacement.needs_ours is not None and theirs != _parameters(replacement.function):
            names = ", ".join(parameter[0] for parameter in theirs)
            raise _changed_hook_error(mixer, f"has a hook {name} with other parameters ({names})")


def _parameters(function: Callable[..., Any]) -> list[tuple[Any, ...]]:
    found = inspect.signature(function).parameters.values()
    return [(each.name, each.kind, each.default) for each in found]


def _changed_hook_error(mixer: nn.Module, how: str) -> RuntimeError:
    return RuntimeError(
        f"the model is unchanged, because {type(mixer).__name__} in transformers "
        f"{transformers.__version__} {how}; vortex-rs expects the hooks of transformers 5.27, "
        "with the release of `kernels` that it requires"
    )
