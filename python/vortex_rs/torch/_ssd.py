"""Mamba-2's scan on tensors."""

import math
import numbers

from torch import Tensor

from vortex_rs._core.shapes import expect_axes, expect_shape
from vortex_rs.torch._ops import SSD, SsdInputs, check_ssd_sizes, check_tensors, state_dtype


def ssd_scan(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    *,
    z: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, math.inf),
    initial_state: Tensor | None = None,
    reset: Tensor | None = None,
    mask: Tensor | None = None,
    backend: str = "auto",
) -> tuple[Tensor, Tensor]:
    """Mamba-2's scan, with gradients for every float argument. For each sequence, head and step:

        dt = clamp(softplus(dt + dt_bias), *dt_limit)      softplus only if dt_softplus
        S  = exp(dt · A) · S + dt · x ⊗ B
        y  = (S · C + D · x) · silu(z)

    Args:
        x, z: (batch, length, heads, head_dim).
        dt: (batch, length, heads).
        A, dt_bias: (heads,).
        B, C: (batch, length, groups, n), with n up to 1,024. Adjacent heads share a group.
        D: (heads,) or (heads, head_dim).
        initial_state: (batch, heads, head_dim, n); zeros by default.
        reset: bool (batch, length). True zeroes the state before that step.
        mask: bool (batch, length). False skips the step: the state stays and y is 0.
        backend: "rust" (CPU), "chunked" (matrix products in plain torch, on any device),
            "reference" (a loop), or "auto": the fastest, or `use_backend`'s choice.

    Returns:
        y, in the shape and dtype of `x`, and the final state, (batch, heads, head_dim, n) in
        float32, or float64 if `x` is.
    """
    optional = {"z": z, "dt_bias": dt_bias, "initial_state": initial_state}
    required = {"x": x, "dt": dt, "A": A, "B": B, "C": C}
    check_tensors(required, D=D, reset=reset, mask=mask, **optional)
    dt_min, dt_max = check_dt_limit(dt_limit)
    inputs = SsdInputs(
        x,
        dt,
        A,
        B,
        C,
        D=D,
        z=z,
        dt_bias=dt_bias,
        initial_state=initial_state,
        reset=reset,
        mask=mask,
        dt_softplus=bool(dt_softplus),
        dt_min=dt_min,
        dt_max=dt_max,
    )
    _check_shapes(inputs)
    if D is not None and D.ndim == 1:
        # D is widened before it is expanded, so that its gradient is summed before it is rounded.
        inputs = inputs._replace(D=D.to(state_dtype(x))[:, None].expand(x.shape[2:]))
    y, final_state = SSD(inputs, backend)
    return y, final_state


def check_dt_limit(given: object) -> tuple[float, float]:
    pair = given if isinstance(given, (tuple, list)) else ()
    if len(pair) != 2 or not all(isinstance(each, numbers.Real) for each in pair):
        raise TypeError(f"dt_limit is {given!r}; expected a pair of numbers")
    low, high = pair
    if not low <= high:
        raise ValueError(f"dt_limit is {given!r}; expected (lowest, highest)")
    return float(low), float(high)


def _check_shapes(x: SsdInputs) -> None:
    expect_axes("x", x.x, "batch length heads head_dim")
    expect_axes("B", x.B, "batch length groups n")
    (batch, length, heads, head_dim), (groups, n) = x.x.shape, x.B.shape[2:]
    expect_shape("z", x.z, "batch length heads head_dim", batch, length, heads, head_dim)
    expect_shape("dt", x.dt, "batch length heads", batch, length, heads)
    for name, vector in (("A", x.A), ("dt_bias", x.dt_bias)):
        expect_shape(name, vector, "heads", heads)
    for name, matrix in (("B", x.B), ("C", x.C)):
        expect_shape(name, matrix, "batch length groups n", batch, length, groups, n)
    check_ssd_sizes({"heads": heads, "groups": groups, "n": n})
    if x.D is not None and x.D.ndim == 1:
        expect_shape("D", x.D, "heads", heads)
    else:
        expect_shape("D", x.D, "heads head_dim", heads, head_dim)
    state_axes = "batch heads head_dim n"
    expect_shape("initial_state", x.initial_state, state_axes, batch, heads, head_dim, n)
    for name, flags in (("reset", x.reset), ("mask", x.mask)):
        expect_shape(name, flags, "batch length", batch, length)
