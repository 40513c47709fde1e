"""The selective scan, in the layouts of `mamba_ssm`."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from vortex_rs._scan_shapes import check_n, expect_axes, expect_shape
from vortex_rs.torch._ops.slots import Slots
from vortex_rs.torch._scan import selective_scan
from vortex_rs.torch._tensors import check_tensors, state_dtype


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
        y, like `u`, or `(y, last_state)`. The state is (batch, dim, n), in float32 or wider.
    """
    if isinstance(A, Tensor) and A.is_complex():
        raise TypeError(f"A has dtype {A.dtype}, and complex A is not supported")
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

    scan = _scan_with_constants if 2 in (B.ndim, C.ndim) else selective_scan
    gate = None if z is None else z.mT
    y, state = scan(
        u.mT, delta.mT, A, B, C, D, z=gate, delta_bias=delta_bias, delta_softplus=delta_softplus
    )
    return (y.mT, state) if return_last_state else y.mT


def _time_first(name: str, matrix: Tensor, batch: int, dim: int, length: int, n: int) -> Tensor:
    if matrix.ndim == 2:
        expect_shape(name, matrix, "dim n", dim, n)
        return matrix
    if matrix.ndim == 4:
        expect_shape(name, matrix, "batch groups n length", batch, matrix.shape[1], n, length)
    else:
        expect_shape(name, matrix, "batch n length", batch, n, length)
    return matrix.movedim(-1, 1)


def _scan_with_constants(
    u: Tensor,
    delta: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None,
    *,
    z: Tensor | None,
    delta_bias: Tensor | None,
    delta_softplus: bool,
) -> tuple[Tensor, Tensor]:
    """The kernels share B and C among channels. A constant one differs by channel, but scales each
    state's share of y by a fixed factor, so the states are scanned one at a time.
    """
    wide, delta = u.to(state_dtype(u)), delta.to(state_dtype(u))
    delta = delta if delta_bias is None else delta + delta_bias.to(delta)
    delta = functional.softplus(delta, threshold=40) if delta_softplus else delta
    ones, states = wide.new_ones(*u.shape[:2], 1), []
    y = torch.zeros_like(wide) if D is None else wide * D.to(wide)
    for k in range(A.shape[1]):
        varying = (ones if each.ndim == 2 else each[..., k, None] for each in (B, C))
        b, c = (each[:, k].to(wide) if each.ndim == 2 else ones.new_ones(1) for each in (B, C))
        share, state = selective_scan(wide, delta, A[:, k, None], *varying)
        y = torch.addcmul(y, share, b * c)
        states.append(state * b[:, None])
    y = y if z is None else y * functional.silu(z.to(wide))
    return y.to(u.dtype), torch.cat(states, -1)


@torch.no_grad()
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
    """`mamba_ssm`'s function of this name: one step, in place and with no gradient.

    Wherever there is `dim`, Mamba-2 layers have `heads, dim`.

    Args:
        state: (batch, dim, n). It is updated.
        x, dt, z: (batch, dim).
        A: (dim, n).
        B, C: (batch, n) or (batch, groups, n).
        D, dt_bias: (dim,).
        state_batch_indices: (batch,): the row of a larger `state` for each sequence. A negative
            index marks padding, which changes no state and gives 0.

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
        expect_shape("state", state, f"batch {axes} n", batch, *inner, n)
    for name, series in (("x", x), ("dt", dt), ("z", z)):
        expect_shape(name, series, f"batch {axes}", batch, *inner)
    expect_shape("A", A, f"{axes} n", *inner, n)
    for name, vector in (("D", D), ("dt_bias", dt_bias)):
        expect_shape(name, vector, axes, *inner)
    for name, matrix in (("B", B), ("C", C)):
        groups = matrix.shape[1:2] if matrix.ndim == 3 else ()
        expect_shape(name, matrix, "batch groups n" if groups else "batch n", batch, *groups, n)
    slots = Slots(state, "state_batch_indices", state_batch_indices, batch)

    y, after = selective_scan(
        x.flatten(1)[:, None],
        dt.flatten(1)[:, None],
        A.flatten(0, -2),
        B[:, None],
        C[:, None],
        None if D is None else D.flatten(),
        z=None if z is None else z.flatten(1)[:, None],
        delta_bias=None if dt_bias is None else dt_bias.flatten(),
        delta_softplus=dt_softplus,
        initial_state=slots.read().flatten(1, -2),
        mask=slots.mask(1),
    )
    slots.write(after.view(batch, *inner, n))
    return y.reshape(x.shape)
