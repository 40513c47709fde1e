"""Runs a scan beside the float64 reference, and measures the difference."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vortex_rs import _arrays
from vortex_rs.torch import selective_scan
from vortex_rs.torch._ops.scan.cases import Arguments
from vortex_rs.torch._tensors import state_dtype

Scan = Callable[..., Any]

LIMITS = {torch.float64: 1e-11, torch.float32: 5e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}
# Where a tensor's channels are. The other gradients are sums, and are measured as a whole.
_CHANNEL_AXES = {
    "y": 2,
    "final_state": 1,
    "grad u": 2,
    "grad delta": 2,
    "grad z": 2,
    "grad initial_state": 1,
}


def relative_error(got: Tensor, want: Tensor, channel_axis: int | None = None) -> float:
    """The worst channel's max|error| / max|reference|. NaN counts as infinite."""
    if want.numel() == 0:
        return 0.0
    want = want.detach().to("cpu", torch.float64)
    both = torch.stack([got.detach().to(want) - want, want]).abs()
    both = both[:, None] if channel_axis is None else both.movedim(channel_axis + 1, 1)
    error, scale = both.reshape(2, both.shape[1], -1).amax(2)
    worst = float(torch.where(error == 0, 0, error / scale).max())
    return math.inf if math.isnan(worst) else worst


def compare(
    scan: Scan,
    arguments: Arguments,
    device: torch.device | str = "cpu",
    gradients: bool = True,
    by_channel: bool = True,
) -> dict[str, tuple[float, float]]:
    """The error and the limit for each result and gradient of `scan`."""
    reference = functools.partial(selective_scan, backend="reference")
    u, n = arguments["u"], arguments["A"].shape[1]
    generator = torch.Generator().manual_seed(1)
    weights = {
        "y": torch.randn(u.shape, generator=generator).to(u.dtype),
        "final_state": torch.randn(len(u), u.shape[2], n, generator=generator).to(state_dtype(u)),
    }
    got = _evaluate(scan, arguments, weights, gradients, lambda x: x.to(device, copy=True))
    want = _evaluate(
        reference, arguments, weights, gradients, lambda x: x.double() if _is_float(x) else x
    )
    errors = {}
    for name, tensor in got.items():
        axis = _CHANNEL_AXES.get(name) if by_channel else None
        # Arithmetic follows u, so a float64 argument beside a narrower u has float32 accuracy.
        limit = max(LIMITS[tensor.dtype], LIMITS[state_dtype(u)])
        errors[name] = relative_error(tensor, want[name], axis), limit
    return errors


def _is_float(value: object) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()


@torch.enable_grad()
def _evaluate(
    scan: Scan,
    arguments: Arguments,
    weights: dict[str, Tensor],
    gradients: bool,
    convert: Callable[[Tensor], Tensor],
) -> dict[str, Tensor]:
    """The results, and the gradients of their sum with `weights`, which are shaped like them."""
    given = {
        name: convert(value).detach() if isinstance(value, Tensor) else value
        for name, value in arguments.items()
    }
    floats = {name: x.requires_grad_(gradients) for name, x in given.items() if _is_float(x)}
    leading = ("u", "delta", "A", "B", "C")
    options = {name: value for name, value in given.items() if name not in leading}
    y, state = scan(*(given[name] for name in leading), **options)
    results = {
        name: _arrays.to_tensor(value) if isinstance(value, np.ndarray) else value
        for name, value in (("y", y), ("final_state", state))
    }
    weights = {name: convert(weight) for name, weight in weights.items()}
    for name, result in results.items():
        found, wanted = ((tuple(each.shape), each.dtype) for each in (result, weights[name]))
        if found != wanted:
            raise ValueError(f"{name} has shape and dtype {found}; expected {wanted}")
    if gradients:
        pairs = [(results[name], weights[name]) for name in results if results[name].requires_grad]
        if not pairs:
            raise ValueError("the results have no gradient; pass gradients=False if that is meant")
        outputs, grad_outputs = zip(*pairs, strict=True)
        grads = torch.autograd.grad(
            outputs, list(floats.values()), grad_outputs, materialize_grads=True
        )
        results |= {f"grad {name}": grad for name, grad in zip(floats, grads, strict=True)}
    for name, tensor in floats.items():
        if not torch.allclose(tensor, convert(arguments[name]), 0, 0, equal_nan=True):
            raise ValueError(f"the scan changed its input {name}")
    return results
