"""What every operator declares: its name, inputs, results and backends."""

import functools
import importlib
from collections.abc import Callable, Mapping
from typing import Any, Generic, TypeVar

from vortex_rs.torch._ops.framework.fields import Fields

Inputs = TypeVar("Inputs", bound=tuple[Any, ...])
Results = TypeVar("Results", bound=tuple[Any, ...])

_import = functools.cache(importlib.import_module)


class Base(Generic[Inputs, Results]):
    """The part that `Operator` and `StepOperator` share.

    The first input is a required tensor. It decides the device, the backend that "auto" chooses,
    and whether the arithmetic is in float32 or float64.

    Args:
        name: Its name in `torch.ops.vortex_rs`. Exported programs hold it, so it never changes.
        inputs, results: A `NamedTuple` class for each, as `fields.py` describes.
        allocate: Returns uninitialised results for the given inputs.
        check: Takes the size of each named axis, and raises if the kernels do not support them.
        plain: The backends that are plain torch, and their functions. One is "reference".
        kernels: The other backends. Each is the module of that name in the package that declares
            `inputs`, and is imported when first used.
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

    def kernels(self, backend: str) -> Any:
        """The module that holds a backend's kernels."""
        if backend in self.plain or backend not in self.backends:
            raise ValueError(f"backend is {backend!r}, which has no kernels for {self.name}")
        return _import(f"{self.package}.{backend}")

    def check(self, x: Inputs, grad_results: tuple[Any, ...] = ()) -> None:
        """Checks a call through `torch.ops`, which skips the public function's checks."""
        sizes: dict[str, int] = {}
        self.inputs.check(x, sizes, x[0].device)
        self.results.check(grad_results, sizes, x[0].device, prefix="grad_")
        self._check_sizes(sizes)
