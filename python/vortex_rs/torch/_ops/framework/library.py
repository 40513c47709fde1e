"""Registers a function as an operator in `torch.ops.vortex_rs`."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from vortex_rs.torch._ops.framework import compile_cache

_uncompiled = functools.cache(torch.compiler.disable)


def define(
    name: str, parameters: str, outputs: int, function: Callable[..., tuple[Tensor, ...]]
) -> Any:
    """Registers `function(is_real, *arguments)`, and returns the torch operator.

    This uses `define` and `impl`, which cost about half as much per call as `custom_op`.

    Args:
        parameters: The operator's parameters, in the syntax of torch's schemas.
        outputs: How many tensors `function` returns.
        function: Allocates its results, and fills them only if `is_real`. That is false for the
            fake tensors of tracing and on the meta device.
    """
    full_name, returns = f"vortex_rs::{name}", ", ".join(["Tensor"] * outputs)
    schema = f"({parameters}) -> ({returns})"
    torch.library.define(full_name, schema, tags=[torch.Tag.pt2_compliant_tag])

    def run(*arguments: Any) -> Any:
        # When Dynamo gives up on a caller, it tries to compile the frames below, such as ours.
        # Disabling it imports it, which is slow, so that is done only if it is already loaded.
        is_loaded = "torch._dynamo" in sys.modules
        return as_returned((_uncompiled(function) if is_loaded else function)(True, *arguments))

    def fake(*arguments: Any) -> Any:
        compile_cache.add_version_to_key()
        return as_returned(function(False, *arguments))

    torch.library.impl(full_name, "default", run)
    torch.library.register_fake(full_name, fake)
    return getattr(torch.ops.vortex_rs, name).default


def as_returned(outputs: tuple[Any, ...]) -> Any:
    """A torch operator with one output returns it bare, and not in a tuple."""
    return outputs[0] if len(outputs) == 1 else outputs


def as_tuple(returned: Any) -> tuple[Tensor, ...]:
    """The inverse of `as_returned`."""
    return returned if isinstance(returned, tuple) else (returned,)
