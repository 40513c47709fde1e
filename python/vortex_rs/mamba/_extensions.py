"""`fwd` and `bwd` of mamba_ssm's compiled extension, and of VMamba's two, "core" and "oflex".

Callers wrap the pair in an `autograd.Function` of their own, and pass a tensor `x` from `fwd` to
`bwd`. That tensor has no room for our checkpoints, so `bwd` runs the scan again. `nrows` only
chooses among the original's kernels, and is ignored.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from vortex_rs._core.shapes import expect_axes, expect_shape
from vortex_rs.mamba._scan import selective_scan_fn
from vortex_rs.torch._ops import check_tensors, state_dtype

OptionalTensor = Tensor | None


@torch.no_grad()
def fwd(
    u: Tensor,
    delta: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: OptionalTensor,
    z: OptionalTensor,
    delta_bias: OptionalTensor,
    delta_softplus: bool,
) -> list[Tensor]:
    """Returns y before the gate, then `x`, then the gated y if z is given.

    `x[:, :, -1, 1::2]` is the last state.
    """
    check_tensors({"u": u}, z=z)
    wide = u if z is None else u.to(state_dtype(u))
    y, state = selective_scan_fn(wide, delta, A, B, C, D, None, delta_bias, delta_softplus, True)
    # The other entries are private to the original's kernels.
    x = torch.stack([torch.full_like(state, torch.nan), state], -1).flatten(2).unsqueeze(2)
    if z is None:
        return [y, x]
    expect_shape("z", z, "batch dim length", *u.shape)
    return [y.to(u.dtype), x, (y * functional.silu(z.to(y.dtype))).to(u.dtype)]


def bwd(
    u: Tensor,
    delta: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: OptionalTensor,
    z: OptionalTensor,
    delta_bias: OptionalTensor,
    dout: Tensor,
    x: OptionalTensor,
    out: OptionalTensor,
    dz: OptionalTensor,
    delta_softplus: bool,
    recompute_out_z: bool,
) -> list[OptionalTensor]:
    """Returns the gradients of u, delta, A, B, C, D and delta_bias.

    If z is given, its gradient follows, written to `dz` if that is given. Last comes the gated y,
    if z is given and `recompute_out_z` is true.
    """

    scan = functools.partial(selective_scan_fn, delta_softplus=delta_softplus)
    y, (*grads, grad_z, grad_bias) = _gradients(scan, dout, u, delta, A, B, C, D, z, delta_bias)
    if grad_z is None:
        return [*grads, grad_bias]
    expect_shape("dz", dz, "batch dim length", *u.shape)
    grads += [grad_bias, grad_z if dz is None else dz.copy_(grad_z)]
    return [*grads, y] if recompute_out_z else grads


def core_fwd(
    u: Tensor,
    delta: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: OptionalTensor,
    delta_bias: OptionalTensor,
    delta_softplus: bool,
    nrows: int,
    out_float: bool = False,
) -> list[Tensor]:
    """Returns y, in float32 if `out_float`, and `x` as `fwd` does.

    delta and its bias may have fewer channels than u, and adjacent channels then share them.
    """
    check_tensors({"u": u})
    delta, delta_bias = _for_each_channel(u, delta, delta_bias)
    u = u.to(state_dtype(u)) if out_float else u
    return fwd(u, delta, A, B, C, D, None, delta_bias, delta_softplus)


def core_bwd(
    u: Tensor,
    delta: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: OptionalTensor,
    delta_bias: OptionalTensor,
    dout: Tensor,
    x: OptionalTensor,
    delta_softplus: bool,
    nrows: int,
) -> list[OptionalTensor]:
    """The gradients of u, delta, A, B, C, D and delta_bias."""

    def scan(
        u: Tensor,
        delta: Tensor,
        A: Tensor,
        B: Tensor,
        C: Tensor,
        D: OptionalTensor,
        bias: OptionalTensor,
    ) -> Any:
        delta, bias = _for_each_channel(u, delta, bias)
        wide = u.to(torch.promote_types(u.dtype, dout.dtype))
        return selective_scan_fn(wide, delta, A, B, C, D, None, bias, delta_softplus)

    return _gradients(scan, dout, u, delta, A, B, C, D, delta_bias)[1]


def _for_each_channel(
    u: Tensor, delta: Tensor, bias: OptionalTensor
) -> tuple[Tensor, OptionalTensor]:
    check_tensors({"u": u, "delta": delta}, delta_bias=bias)
    for name, series in (("u", u), ("delta", delta)):
        expect_axes(name, series, "batch dim length")
    dim, given = u.shape[1], delta.shape[1]
    # Sizes that do not divide are left for the scan to refuse.
    if given in (0, dim) or dim % given:
        return delta, bias
    expect_shape("delta_bias", bias, "delta's_channels", given)
    bias = None if bias is None else bias.repeat_interleave(dim // given)
    return delta.repeat_interleave(dim // given, 1), bias


def _gradients(
    scan: Callable[..., Tensor], dout: Tensor, *inputs: Any
) -> tuple[Tensor, list[OptionalTensor]]:
    """Runs `scan`. Returns y, and each input's gradient, or None for an input that is None."""
    check_tensors({"dout": dout})
    # Under `create_graph`, a detached input would make second derivatives a silent 0.
    keeps_graph = torch.is_grad_enabled()

    def follow(tensor: Any) -> Any:
        if not isinstance(tensor, Tensor) or not tensor.is_floating_point():
            return tensor
        is_followed = keeps_graph and tensor.requires_grad
        return tensor.view_as(tensor) if is_followed else tensor.detach().requires_grad_()

    with torch.enable_grad():
        followed = [follow(tensor) for tensor in inputs]
        y = scan(*followed)
    expect_shape("dout", dout, "batch dim length", *y.shape)
    given = [tensor for tensor in followed if tensor is not None]
    found = iter(torch.autograd.grad(y, given, dout, create_graph=keeps_graph))
    return y.detach(), [None if tensor is None else next(found) for tensor in inputs]
