"""The selective scan, in the layouts of `mamba_ssm`."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from vortex_rs._core.shapes import check_groups, check_n, expect_axes, expect_shape
from vortex_rs.torch._ops import (
    SCAN,
    SCAN_AS_MAMBA,
    SCAN_STEP,
    SSD_STEP,
    ScanInputs,
    ScanStepInputs,
    SsdStepInputs,
    check_integers,
    check_tensors,
    in_mamba_layout,
    refuse_repeats,
    state_dtype,
    without_gradient,
)

_NO_GRADIENT = (
    "selective_state_update has no gradient; to train through a state, pass it as initial_state "
    "to vortex_rs.torch.selective_scan or ssd_scan"
)


def selective_scan_fn(
    u: Tensor,
    delta: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    delta_bias: Tensor | None = None,
    delta_softplus: bool = False,
    return_last_state: bool = False,
) -> Any:
    """`mamba_ssm`'s function of this name, with gradients for every tensor.

    Args:
        u, delta, z: (batch, dim, length).
        A: (dim, n), real.
        B, C: (batch, n, length), (batch, groups, n, length), or (dim, n) if constant.
        D, delta_bias: (dim,).

    Returns:
        y, in the shape and dtype of `u` and with the strides that mamba_ssm gives it, or
        `(y, last_state)`. The state is (batch, dim, n), in float32 or wider.
    """
    refuse_complex(A)
    check_tensors({"u": u, "delta": delta, "A": A, "B": B, "C": C}, D=D, z=z, delta_bias=delta_bias)
    expect_axes("u", u, "batch dim length")
    expect_axes("A", A, "dim n")
    (batch, dim, length), n = u.shape, A.shape[1]
    expect_shape("A", A, "dim n", dim, n)
    check_n(n)
    for name, series in (("delta", delta), ("z", z)):
        expect_shape(name, series, "batch dim length", batch, dim, length)
    for name, vector in (("D", D), ("delta_bias", delta_bias)):
        expect_shape(name, vector, "dim", dim)
    B, C = (_time_first(name, each, batch, dim, length, n) for name, each in (("B", B), ("C", C)))

    inputs = ScanInputs(
        u.mT,
        delta.mT,
        A,
        B,
        C,
        D=D,
        z=None if z is None else z.mT,
        delta_bias=delta_bias,
        delta_softplus=bool(delta_softplus),
    )
    y, state = (_scan_with_constants if 2 in (B.ndim, C.ndim) else SCAN_AS_MAMBA)(inputs)
    return (y.mT, state) if return_last_state else y.mT


def refuse_complex(A: object) -> None:
    if isinstance(A, Tensor) and A.is_complex():
        raise TypeError(f"A has dtype {A.dtype}, and complex A is not supported")


def _time_first(name: str, matrix: Tensor, batch: int, dim: int, length: int, n: int) -> Tensor:
    if matrix.ndim == 2:
        expect_shape(name, matrix, "dim n", dim, n)
        return matrix
    if matrix.ndim != 4:
        expect_shape(name, matrix, "batch n length", batch, n, length)
        return matrix.mT.unsqueeze(2)
    expect_shape(name, matrix, "batch groups n length", batch, matrix.shape[1], n, length)
    check_groups(name, matrix.shape[1], dim)
    return matrix.movedim(-1, 1)


def _scan_with_constants(x: ScanInputs) -> tuple[Tensor, Tensor]:
    """The scan for a B or C that is constant in time, of shape (dim, n).

    Such a matrix differs by channel, while the kernels share B and C among channels. But it only
    scales each state's share of y by a fixed factor. So the states are scanned one at a time, and
    scaled afterwards.
    """
    wide, delta = x.u.to(state_dtype(x.u)), x.delta.to(state_dtype(x.u))
    delta = delta if x.delta_bias is None else delta + x.delta_bias.to(delta)
    delta = functional.softplus(delta, threshold=40) if x.delta_softplus else delta
    ones, states = wide.new_ones(*wide.shape[:2], 1, 1), []
    y = torch.zeros_like(wide) if x.D is None else wide * x.D.to(wide)
    for k in range(x.A.shape[1]):
        B, C = (ones if each.ndim == 2 else each[..., k, None] for each in (x.B, x.C))
        b, c = (each[:, k].to(wide) if each.ndim == 2 else ones.new_ones(1) for each in (x.B, x.C))
        share, state = SCAN(ScanInputs(wide, delta, x.A[:, k, None], B, C))
        y = torch.addcmul(y, share, b * c)
        states.append(state * b[:, None])
    y = y if x.z is None else y * functional.silu(x.z.to(wide))
    return in_mamba_layout(y.to(x.u.dtype), x), torch.cat(states, -1)


def selective_state_update(
    state: Tensor,
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    state_batch_indices: Tensor | None = None,
) -> Tensor:
    """`mamba_ssm`'s function of this name: one step, in place. A backward pass through it raises.

    For Mamba-2, each `dim` below is two axes, `heads, dim`. A quicker kernel runs if A, dt and
    dt_bias are then expanded, with `Tensor.expand`, from one value for each head.

    Args:
        state: (batch, dim, n). It is updated. If it has more rows, the first ones are used.
        x, dt, z: (batch, dim).
        A: (dim, n).
        B, C: (batch, n) or (batch, groups, n).
        D, dt_bias: (dim,).
        state_batch_indices: (batch,): the row of a larger `state` for each sequence. A negative
            index marks padding, which changes no state and gives 0. No other may be repeated.

    Returns:
        y, like `x`.
    """
    required = {"x": x, "state": state, "dt": dt, "A": A, "B": B, "C": C}
    check_tensors(required, D=D, z=z, dt_bias=dt_bias)
    axes = "heads dim" if state.ndim == 4 else "dim"
    expect_axes("state", state, f"batch {axes} n")
    expect_axes("x", x, f"batch {axes}")
    (_, *inner, n), batch = state.shape, len(x)
    if state_batch_indices is None:
        state = state[:batch] if len(state) > batch else state
        expect_shape("state", state, f"batch {axes} n", batch, *inner, n)
    for name, series in (("x", x), ("dt", dt), ("z", z)):
        expect_shape(name, series, f"batch {axes}", batch, *inner)
    expect_shape("A", A, f"{axes} n", *inner, n)
    for name, vector in (("D", D), ("dt_bias", dt_bias)):
        expect_shape(name, vector, axes, *inner)
    for name, matrix in (("B", B), ("C", C)):
        groups = matrix.shape[1:2] if matrix.ndim == 3 else ()
        expect_shape(name, matrix, "batch groups n" if groups else "batch n", batch, *groups, n)
        check_groups(name, groups[0] if groups else 1, math.prod(inner))
    check_n(n)
    check_integers("state_batch_indices", state_batch_indices, x, "batch", batch)
    refuse_repeats("state_batch_indices", state_batch_indices)

    def with_heads(tensor: Tensor | None, axis: int) -> Any:
        return tensor if tensor is None or state.ndim == 4 else tensor.unsqueeze(axis)

    inputs = ScanStepInputs(
        x=with_heads(x, 1),
        state=with_heads(state, 1),
        dt=with_heads(dt, 1),
        A=with_heads(A, 0),
        B=B if B.ndim == 3 else B.unsqueeze(1),
        C=C if C.ndim == 3 else C.unsqueeze(1),
        D=with_heads(D, 0),
        z=with_heads(z, 1),
        dt_bias=with_heads(dt_bias, 0),
        state_batch_indices=state_batch_indices,
        dt_softplus=bool(dt_softplus),
    )
    with torch.no_grad():
        y = SSD_STEP(_per_head(inputs)) if _is_mamba2(inputs) else SCAN_STEP(inputs)
    y = without_gradient(y, inputs, _NO_GRADIENT)
    return y if state.ndim == 4 else y.squeeze(1)


def _is_mamba2(x: ScanStepInputs) -> bool:
    """Whether A, dt and its bias are expanded from one value for each head, as Mamba-2 does."""
    (_, heads, dim), groups = x.x.shape, x.B.shape[1]
    strides = (*x.A.stride()[1:], x.dt.stride(2), 0 if x.dt_bias is None else x.dt_bias.stride(1))
    return not any(strides) and dim > 0 and groups == x.C.shape[1] and heads % groups == 0


def _per_head(x: ScanStepInputs) -> SsdStepInputs:
    bias = None if x.dt_bias is None else x.dt_bias[:, 0]
    single: dict[str, Any] = {"dt": x.dt[..., 0], "A": x.A[:, 0, 0], "dt_bias": bias}
    return SsdStepInputs(**x._asdict() | single)
