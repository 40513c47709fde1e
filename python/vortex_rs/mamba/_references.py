"""The `*_ref` functions of mamba_ssm and causal_conv1d, which scripts compare the kernels with.

Each runs on the reference backend, which is plain torch and shares no arithmetic with a kernel.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from vortex_rs.mamba import _conv
from vortex_rs.mamba._inner import mamba_inner_fn
from vortex_rs.mamba._nn import gated_norm
from vortex_rs.mamba._nn.norm import layer_norm_fn
from vortex_rs.mamba._scan import selective_scan_fn, selective_state_update
from vortex_rs.mamba._ssd import mamba_chunk_scan_combined, mamba_split_conv1d_scan_combined
from vortex_rs.torch import use_backend
from vortex_rs.torch._ops import state_dtype

_NO_LIMIT = (0.0, math.inf)


@use_backend("reference")
def selective_scan_ref(*args: Any, **kwargs: Any) -> Any:
    """`selective_scan_fn`, as a slow loop in plain torch."""
    return selective_scan_fn(*args, **kwargs)


@use_backend("reference")
def mamba_inner_ref(*args: Any, **kwargs: Any) -> Tensor:
    """`mamba_inner_fn`, in plain torch."""
    return mamba_inner_fn(*args, **kwargs)


@use_backend("reference")
def selective_state_update_ref(*args: Any, **kwargs: Any) -> Tensor:
    """`selective_state_update`, in plain torch."""
    return selective_state_update(*args, **kwargs)


@use_backend("reference")
def causal_conv1d_ref(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, *args: Any, **kwargs: Any
) -> Any:
    """`causal_conv1d_fn` without its `seq_idx`, in plain torch."""
    return _conv.causal_conv1d_fn(x, weight, bias, None, *args, **kwargs)


@use_backend("reference")
def causal_conv1d_update_ref(*args: Any, **kwargs: Any) -> Tensor:
    """`causal_conv1d_update`, in plain torch."""
    return _conv.causal_conv1d_update(*args, **kwargs)


def causal_conv1d_varlen_states_ref(x: Tensor, cu_seqlens: Tensor, state_len: int) -> Tensor:
    """`causal_conv1d_varlen_states`, one document at a time."""
    documents = x.tensor_split(cu_seqlens.tolist())[1:-1]
    return torch.stack([functional.pad(each.T, (state_len - len(each), 0)) for each in documents])


@use_backend("reference")
def ssd_chunk_scan_combined_ref(*args: Any, **kwargs: Any) -> Any:
    """`mamba_chunk_scan_combined` up to `dt_bias`, and then `dt_softplus`, in plain torch."""
    kwargs.update(zip(["dt_softplus"], args[9:], strict=False), dt_limit=(-math.inf, math.inf))
    return mamba_chunk_scan_combined(*args[:9], **kwargs)


@use_backend("reference")
def ssd_selective_scan(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = _NO_LIMIT,
) -> Tensor:
    """Mamba-2's scan as a selective scan. `dt`, `dt_bias` and `D` may have a value for each channel
    of a head, and `A` may be (heads · head_dim, n).
    """
    heads, head_dim = x.shape[2:]

    def series(each: Tensor) -> Tensor:
        return each.expand(x.shape).flatten(2).mT

    dt = dt.to(state_dtype(x)).view(*x.shape[:3], -1)
    dt = dt if dt_bias is None else dt + dt_bias.view(heads, -1)
    dt = functional.softplus(dt, threshold=40) if dt_softplus else dt
    y: Tensor = selective_scan_fn(
        series(x),
        series(dt if tuple(dt_limit) == _NO_LIMIT else dt.clamp(*dt_limit)),
        A.repeat_interleave(head_dim)[:, None].expand(-1, B.shape[3]) if A.ndim == 1 else A,
        B.movedim(1, -1),
        C.movedim(1, -1),
        None if D is None else D.view(heads, -1).expand(heads, head_dim).flatten(),
        None if z is None else series(z),
    )
    return torch.unflatten(y.mT, 2, (heads, head_dim))


def mamba_conv1d_scan_ref(
    xBC: Tensor,
    conv1d_weight: Tensor,
    conv1d_bias: Tensor | None,
    dt: Tensor,
    A: Tensor,
    chunk_size: int,
    D: Tensor | None = None,
    z: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = _NO_LIMIT,
    activation: str | None = "silu",
    headdim: int | None = None,
    ngroups: int = 1,
) -> Tensor:
    """The convolution of x, B and C, and then `ssd_selective_scan`. y and z have one axis of
    channels, whose size comes from `z`, else from a `D` with two axes, else from `headdim`.
    """
    heads = dt.shape[2]
    if z is not None:
        z = torch.unflatten(z, 2, (heads, -1))
        headdim = z.shape[3]
    elif D is not None and D.ndim == 2:
        headdim = D.shape[1]
    elif headdim is None:
        raise ValueError("headdim is None, and neither z nor D gives it")
    xBC = causal_conv1d_ref(xBC.mT, conv1d_weight, conv1d_bias, activation=activation).mT
    x, BC = xBC.tensor_split([heads * headdim], 2)
    B, C = torch.unflatten(BC, 2, (2, ngroups, -1)).unbind(2)
    x = torch.unflatten(x, 2, (heads, headdim))
    return ssd_selective_scan(x, dt, A, B, C, D, z, dt_bias, dt_softplus, dt_limit).flatten(2)


@use_backend("reference")
def mamba_split_conv1d_scan_ref(*args: Any, **kwargs: Any) -> Any:
    """`mamba_split_conv1d_scan_combined` without its states and `seq_idx`, in plain torch."""
    later = "dt_limit activation rmsnorm_weight rmsnorm_eps outproj_weight outproj_bias headdim"
    kwargs.update(zip([*later.split(), "ngroups", "norm_before_gate"], args[7:], strict=False))
    return mamba_split_conv1d_scan_combined(*args[:7], **kwargs)


@use_backend("reference")
def gated_rms_norm_ref(*args: Any, upcast: bool = True, **kwargs: Any) -> Tensor:
    """`rmsnorm_fn`, in plain torch. It computes in float32 or wider, whatever `upcast` says."""
    return gated_norm.rmsnorm_fn(*args[:7], **kwargs)


def _norm_reference(is_rms_norm: bool) -> Any:
    @use_backend("reference")
    def norm_ref(
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        residual: Tensor | None = None,
        x1: Tensor | None = None,
        weight1: Tensor | None = None,
        bias1: Tensor | None = None,
        eps: float = 1e-6,
        dropout_p: float = 0.0,
        rowscale: Tensor | None = None,
        prenorm: bool = False,
        dropout_mask: Tensor | None = None,
        dropout_mask1: Tensor | None = None,
        upcast: bool = False,
    ) -> Any:
        """The norm of `layer_norm_fn` or `rms_norm_fn`, in plain torch, with given masks for the
        dropout. With `upcast`, the sum that `prenorm` returns is at least float32.
        """

        def dropped(each: Tensor, mask: Tensor | None) -> Tensor:
            each = each.to(state_dtype(each))
            if mask is None or not dropout_p:
                return functional.dropout(each, dropout_p)
            return each * mask / (1 - dropout_p)

        first, second = dropped(x, dropout_mask), None if x1 is None else dropped(x1, dropout_mask1)
        given = (first, weight, bias, residual, second, weight1, bias1, eps, 0.0, rowscale)
        *norms, total = layer_norm_fn(*given, prenorm=True, is_rms_norm=is_rms_norm)
        results = [each.to(x.dtype) for each in norms]
        if prenorm:
            results.append(total.to(first.dtype if upcast else x.dtype))
        return results[0] if len(results) == 1 else tuple(results)

    norm_ref.__name__ = "rms_norm_ref" if is_rms_norm else "layer_norm_ref"
    return norm_ref


layer_norm_ref, rms_norm_ref = _norm_reference(False), _norm_reference(True)
