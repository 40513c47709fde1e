"""Mamba-2's scan, with the arguments of `mamba_ssm`."""

import itertools
import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from vortex_rs._core.shapes import expect_axes, expect_shape
from vortex_rs.mamba._conv import causal_conv1d_fn
from vortex_rs.mamba._documents import document_bounds, sequence_masks
from vortex_rs.torch import ssd_scan
from vortex_rs.torch._linear import linear
from vortex_rs.torch._ops import NORM, NormInputs, check_tensors


def mamba_chunk_scan_combined(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    chunk_size: int,
    D: Tensor | None = None,
    z: Tensor | None = None,
    dt_bias: Tensor | None = None,
    initial_states: Tensor | None = None,
    seq_idx: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, math.inf),
    return_final_states: bool = False,
    return_varlen_states: bool = False,
    state_dtype: torch.dtype | None = None,
) -> Any:
    """`mamba_ssm`'s function of this name, with gradients for every float tensor.

    Args:
        x, dt, A, B, C, D, z, dt_bias, dt_softplus, dt_limit: As in `vortex_rs.torch.ssd_scan`.
        chunk_size, state_dtype: They tune the original's kernels, and change nothing here.
        initial_states: (batch, heads, head_dim, n).
        seq_idx: (batch, length) integers. A change starts a new document, and a negative one marks
            padding, which gives 0.
        cu_seqlens: (documents + 1,) integers: where each document of a batch of one starts, and
            the last one ends. It keeps them apart, with or without `seq_idx`.

    Returns:
        y, like `x`; then the final states if asked for; then, if asked for, each document's last
        state, (documents, heads, head_dim, n), in the dtype of `C`.
    """
    optional = {"D": D, "z": z, "dt_bias": dt_bias, "initial_states": initial_states}
    check_tensors({"x": x, "dt": dt, "A": A, "B": B, "C": C}, **optional)
    expect_axes("x", x, "batch length heads head_dim")
    expect_axes("B", B, "batch length groups n")
    (batch, length, heads, head_dim), n = x.shape, B.shape[3]
    expect_shape(
        "initial_states", initial_states, "batch heads head_dim n", batch, heads, head_dim, n
    )
    if return_varlen_states and cu_seqlens is None:
        raise ValueError("cu_seqlens is None, but return_varlen_states needs it")
    masks = sequence_masks(seq_idx, x, cu_seqlens)

    def scan(steps: slice, state: Tensor | None) -> tuple[Tensor, Tensor]:
        return ssd_scan(
            x[:, steps],
            _slice_steps(dt, steps, length),
            A,
            _slice_steps(B, steps, length),
            _slice_steps(C, steps, length),
            D,
            z=_slice_steps(z, steps, length),
            dt_bias=dt_bias,
            dt_softplus=dt_softplus,
            dt_limit=dt_limit,
            initial_state=state,
            **masks.at(steps)._asdict(),
        )

    if cu_seqlens is None or not return_varlen_states:
        y, final = scan(slice(None), initial_states)
        return (y, final) if return_final_states else y
    ys, states, state = [], [], initial_states
    for start, end in itertools.pairwise([*document_bounds(cu_seqlens, x), length]):
        y, state = scan(slice(start, end), state)
        ys.append(y)
        states.append(state if end > start else torch.zeros_like(state))
    y, each = torch.cat(ys, 1), torch.cat(states[:-1]).to(C.dtype)
    return (y, state, each) if return_final_states else (y, each)


def _slice_steps(series: Any, steps: slice, length: int) -> Any:
    """Slices axis 1. A tensor of the wrong length stays whole, so that `ssd_scan` refuses it."""
    return series[:, steps] if series is not None and series.shape[1:2] == (length,) else series


def mamba_split_conv1d_scan_combined(
    zxbcdt: Tensor,
    conv1d_weight: Tensor,
    conv1d_bias: Tensor | None,
    dt_bias: Tensor,
    A: Tensor,
    D: Tensor,
    chunk_size: int,
    initial_states: Tensor | None = None,
    seq_idx: Tensor | None = None,
    dt_limit: tuple[float, float] = (0.0, math.inf),
    return_final_states: bool = False,
    activation: str | None = "silu",
    rmsnorm_weight: Tensor | None = None,
    rmsnorm_eps: float = 1e-6,
    outproj_weight: Tensor | None = None,
    outproj_bias: Tensor | None = None,
    headdim: int | None = None,
    ngroups: int = 1,
    norm_before_gate: bool = True,
    state_dtype: torch.dtype | None = None,
) -> Any:
    """`mamba_ssm`'s function of this name: a Mamba-2 layer from after its first projection.

    Here dim is heads · headdim, and `mlp`, usually 0, is the width of a gated MLP beside the scan.

    Args:
        zxbcdt: (batch, length, 2·mlp + 2·dim + 2·ngroups·n + heads).
        conv1d_weight, conv1d_bias: (dim + 2·ngroups·n, width), and without the width.
        D: (heads, headdim), or (heads,) if `headdim` is given.
        rmsnorm_weight: (dim,). Without it there is a gate but no norm.
        outproj_weight, outproj_bias: (out, mlp + dim) and (out,).
        The rest: As in `mamba_chunk_scan_combined` and `causal_conv1d_fn`.

    Returns:
        y, (batch, length, out) or without a projection (batch, length, mlp + dim), or
        `(y, final_states)`.
    """
    check_tensors(
        {"zxbcdt": zxbcdt, "conv1d_weight": conv1d_weight, "A": A, "D": D},
        conv1d_bias=conv1d_bias,
        rmsnorm_weight=rmsnorm_weight,
        outproj_weight=outproj_weight,
        outproj_bias=outproj_bias,
    )
    heads, headdim, n, mlp = _sizes(zxbcdt, conv1d_weight, D, headdim, ngroups)
    dim = heads * headdim
    expect_shape("conv1d_bias", conv1d_bias, "channels", len(conv1d_weight))
    expect_shape("rmsnorm_weight", rmsnorm_weight, "dim", dim)
    if outproj_weight is not None:
        expect_axes("outproj_weight", outproj_weight, "out mlp+dim")
        out = len(outproj_weight)
        expect_shape("outproj_weight", outproj_weight, "out mlp+dim", out, mlp + dim)
        expect_shape("outproj_bias", outproj_bias, "out", out)
    elif outproj_bias is not None:
        raise ValueError("outproj_bias is given without outproj_weight")

    mlp_gate, mlp_x, z, xBC, dt = zxbcdt.split([mlp, mlp, dim, len(conv1d_weight), heads], -1)
    xBC = causal_conv1d_fn(xBC.mT, conv1d_weight, conv1d_bias, seq_idx, activation=activation).mT
    x, B, C = xBC.split([dim, ngroups * n, ngroups * n], -1)
    y, final = mamba_chunk_scan_combined(
        x.unflatten(2, (heads, headdim)),
        dt,
        A,
        B.unflatten(2, (ngroups, n)),
        C.unflatten(2, (ngroups, n)),
        chunk_size,
        D,
        z=z.unflatten(2, (heads, headdim)) if rmsnorm_weight is None else None,
        dt_bias=dt_bias,
        initial_states=initial_states,
        seq_idx=seq_idx,
        dt_softplus=True,
        dt_limit=dt_limit,
        return_final_states=True,
    )
    if rmsnorm_weight is not None:
        shape = (-1, ngroups, dim // ngroups)
        weight, options = rmsnorm_weight.view(shape[1:]), (rmsnorm_eps, bool(norm_before_gate))
        y = NORM(NormInputs(y.view(shape), weight, z.reshape(shape), *options)).y
    y = y.view(z.shape)
    if mlp:
        y = torch.cat([functional.silu(mlp_gate) * mlp_x, y], -1)
    if outproj_weight is not None:
        y = linear(y, outproj_weight, outproj_bias)
    return (y, final) if return_final_states else y


def _sizes(
    zxbcdt: Tensor, conv1d_weight: Tensor, D: Tensor, headdim: int | None, ngroups: int
) -> tuple[int, int, int, int]:
    """heads, headdim, n and mlp."""
    expect_axes("zxbcdt", zxbcdt, "batch length channels")
    expect_axes("conv1d_weight", conv1d_weight, "channels width")
    if D.ndim != 1:
        expect_axes("D", D, "heads headdim")
        headdim = D.shape[1] if headdim is None else headdim
        expect_shape("D", D, "heads headdim", len(D), headdim)
    if not isinstance(headdim, int | torch.SymInt) or headdim < 1:
        raise ValueError(f"headdim is {headdim!r}; expected a positive integer, or D with two axes")
    heads, channels = len(D), len(conv1d_weight)
    if not isinstance(ngroups, int | torch.SymInt) or ngroups < 1 or heads % ngroups:
        raise ValueError(f"ngroups is {ngroups!r}; expected a divisor of heads={heads}")
    dim = heads * headdim
    n, mlp = (channels - dim) // (2 * ngroups), (zxbcdt.shape[2] - dim - channels - heads) // 2
    if n < 1 or channels != dim + 2 * ngroups * n:
        raise ValueError(
            f"conv1d_weight has {channels} channels; expected dim + 2·ngroups·n, "
            f"with dim={dim} and ngroups={ngroups}"
        )
    if mlp < 0 or zxbcdt.shape[2] != 2 * mlp + dim + channels + heads:
        raise ValueError(
            f"zxbcdt has {zxbcdt.shape[2]} channels; expected {dim + channels + heads}, "
            "or an even number more"
        )
    return heads, headdim, n, mlp
