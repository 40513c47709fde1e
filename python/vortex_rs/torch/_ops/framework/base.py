"""What every operator has: declared inputs and results, backends, and a place in `torch.ops`."""

import functools
import importlib
import sys
from collections.abc import Callable, Mapping
from typing import Any, Generic, TypeVar

import torch

from vortex_rs.torch._ops.framework.fields import Fields

Inputs = TypeVar("Inputs", bound=tuple[Any, ...])
Results = TypeVar("Results", bound=tuple[Any, ...])

_import = functools.cache(importlib.import_module)
_uncompiled = functools.cache(torch.compiler.disable)


class Base(Generic[Inputs, Results]):
    """
    Args:
        name: Its name in `torch.ops.vortex_rs`. Exported programs hold it, so it never changes.
        inputs, results: Their declarations, as in `fields`.
        allocate: Gives empty results.
        check: Raises for sizes, by axis name, that the declaration allows and the kernels do not.
        plain: The backends that are plain torch, and their functions. One is "reference".
        kernels: The other backends. Each is the module of that name beside the declaration of the
            inputs, and is imported when first used.
    """

    def __init__(
        self,
        name: str,
        inputs: type[Inputs],
        results: type[Results],
        *,
        allocate: Callable[[Inputs], Results],
        check: Callable[[dict[str, int]], None],
        plain: Mapping[str, Callable[[Inputs], Results]],
        kernels: tuple[str, ...],
    ) -> None:
        self.name, self.inputs, self.results = name, Fields(inputs), Fields(results)
        self.allocate, self._check_sizes, self.plain = allocate, check, plain
        self.backends = (*plain, *kernels)
        self.package = inputs.__module__.rpartition(".")[0]
        self._register()

    def _register(self) -> None:
        raise NotImplementedError

    def kernels(self, backend: str) -> Any:
        if backend in self.plain or backend not in self.backends:
            raise ValueError(f"backend is {backend!r}, which has no kernels for {self.name}")
        return _import(f"{self.package}.{backend}")

    def check(self, x: Inputs, grad_results: tuple[Any, ...] = ()) -> None:
        """Anyone can call `torch.ops`, and a compiled program skips the checks of our functions."""
        sizes: dict[str, int] = {}
        self.inputs.check(x, sizes, x[0].device)
        self.results.check(grad_results, sizes, x[0].device, prefix="grad_")
        self._check_sizes(sizes)


def define(name: str, schema: str, function: Callable[..., Any]) -> Any:
    """Makes a torch operator of a function that allocates its results and then, if its first
    argument is true, fills them. Otherwise it serves for tracing and the meta device.

    `define` and `impl` cost about half as much per call as `custom_op`.
    """
    full_name = f"vortex_rs::{name}"
    torch.library.define(full_name, schema, tags=[torch.Tag.pt2_compliant_tag])

    def run(*arguments: Any) -> Any:
        # Where the compiler gave up on a caller, it would try the kernels' own Python instead.
        # It is slow to import, so it is told not to only if something else has imported it.
        is_loaded = "torch._dynamo" in sys.modules
        return (_uncompiled(function) if is_loaded else function)(True, *arguments)

    torch.library.impl(full_name, "default", run)
    torch.library.register_fake(full_name, lambda *arguments: function(False, *arguments))
    return getattr(torch.ops.vortex_rs, name).default
