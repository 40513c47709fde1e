"""Runs the operators' parity cases, for `vortex_rs.testing` and `vortex-rs parity`."""

import dataclasses
import functools
import importlib
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

import vortex_rs.torch
from vortex_rs.torch import _backends
from vortex_rs.torch._ops import OPERATORS
from vortex_rs.torch._ops.framework.cases import ParitySpec
from vortex_rs.torch._ops.framework.parity import compare

__all__ = ["Measurements", "measure", "specs"]


class Measurements(NamedTuple):
    """The fields of `vortex_rs.testing.ParityReport`."""

    errors: dict[str, dict[str, float]]
    limits: dict[str, dict[str, float]]
    exceptions: dict[str, str]


def specs() -> dict[str, ParitySpec]:
    """The spec of every operator in the index, by the name that reports use."""
    found: dict[str, ParitySpec] = {}
    for operator in OPERATORS:
        found |= importlib.import_module(f"{operator.package}.cases").SPECS
    for name in found.keys() & vortex_rs.torch.__all__:
        function = getattr(vortex_rs.torch, name)
        found[name] = dataclasses.replace(found[name], public_function=function)
    return found


def measure(
    spec: ParitySpec,
    candidate: str | Callable[..., Any],
    device: torch.device | str | None = None,
    gradients: bool = True,
) -> Measurements:
    """Compares a backend, given by name, or a function with the reference on each of the cases."""
    if isinstance(candidate, str):
        device = device or _backends.device_for(candidate)
        _backends.check_name(candidate, spec.operator.backends)
        _backends.require(candidate, torch.device(device).type, torch.float32)
        candidate = functools.partial(spec.run, backend=candidate)
    found = Measurements({}, {}, {})
    for case, arguments in spec.cases():
        try:
            pairs = compare(spec, candidate, arguments, device or "cpu", gradients)
        # A user's kernel can fail in any way, and the other cases may still pass.
        except Exception as error:
            found.exceptions[case] = f"{type(error).__name__}: {error}"
        else:
            found.errors[case] = {tensor: error for tensor, (error, _) in pairs.items()}
            found.limits[case] = {tensor: limit for tensor, (_, limit) in pairs.items()}
    return found
