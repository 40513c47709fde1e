"""Lets transformers' own `forward` compute its linear layers with our matrix products.

Each `nn.Linear` stays as it is, since quantisers and others pick layers out by their exact class.
Instead, `forward` is called on a *twin* of its module: an object with the same `__dict__`, from
which a plain linear layer or embedding comes wrapped.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from vortex_rs.torch import _linear
from vortex_rs.torch._embedding import embed
from vortex_rs.torch._ops import is_hooked

_CALLS: dict[type[Any], Callable[..., Any]] = {nn.Linear: _linear.project, nn.Embedding: embed}


def with_our_products(forward: Callable[..., Any], base: type[Any]) -> Callable[..., Any]:
    """Wraps a `forward` of our subclass of `base`. A user's subclass gets no twin."""

    @functools.wraps(forward)
    def wrapped(module: Any, *args: Any, **kwargs: Any) -> Any:
        cls: Any = type(module)
        if _may_gain(*args, *kwargs.values()) and cls.__base__ is base:
            twin = object.__new__(_twin_class(cls))
            object.__setattr__(twin, "__dict__", vars(module))
            module = twin
        return forward(module, *args, **kwargs)

    return wrapped


def _may_gain(*arguments: Any) -> bool:
    """Whether this is an eager call on a CPU that has our products."""
    if torch.compiler.is_compiling() or not _linear.DTYPES:
        return False
    return next((each.is_cpu for each in arguments if isinstance(each, Tensor)), False)


@functools.cache
def _twin_class(cls: Any) -> type[Any]:
    def get(twin: nn.Module, name: str) -> Any:
        child = twin._modules.get(name)
        if child is None:
            return cls.__getattr__(twin, name)
        if type(child) not in _CALLS or torch.compiler.is_compiling() or is_hooked(child):
            return child
        return _Wrapped(child)

    # transformers looks some of a model's settings up by the name of its class.
    names = {"__module__": cls.__module__, "__qualname__": cls.__qualname__}
    return type(cls.__name__, (cls,), names | {"__getattr__": get})


class _Wrapped:
    __slots__ = ("_module",)

    def __init__(self, module: nn.Module) -> None:
        self._module = module

    def __call__(self, x: Tensor) -> Any:
        return _CALLS[type(self._module)](self._module, x)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)
