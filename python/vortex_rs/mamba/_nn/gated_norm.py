"""mamba_ssm's gated norms. They work on the last axis, in float32 or wider."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from vortex_rs._core import checks
from vortex_rs._core.shapes import expect_shape
from vortex_rs.torch._ops import NORM, NormInputs, check_tensors, state_dtype


def layernorm_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    z: Tensor | None = None,
    eps: float = 1e-6,
    group_size: int | None = None,
    norm_before_gate: bool = True,
    is_rms_norm: bool = False,
) -> Tensor:
    """`norm(x) · silu(z)` if `norm_before_gate`, and otherwise `norm(x · silu(z))`.

    Args:
        x, z: (..., dim).
        weight, bias: (dim,).
        group_size: How many adjacent channels are normalised together; by default all.
    """
    check_tensors({"x": x, "weight": weight}, bias=bias, z=z)
    dim = checked_width(x)
    expect_shape("weight", weight, "dim", dim)
    expect_shape("bias", bias, "dim", dim)
    expect_like("z", z, x)
    size = dim if group_size is None else checks.integer("group_size", group_size, 1)
    if dim % size:
        raise ValueError(f"group_size is {size}, which does not divide dim={dim}")
    groups = (dim // size, size)
    if is_rms_norm and bias is None:
        rows, gate = x.reshape(-1, *groups), None if z is None else z.reshape(-1, *groups)
        inputs = NormInputs(rows, weight.view(groups), gate, eps, bool(norm_before_gate))
        return NORM(inputs).y.view(x.shape)

    y = x.to(state_dtype(x))
    gate = None if z is None else functional.silu(z.to(y.dtype))
    y = y if gate is None or norm_before_gate else y * gate
    weight, bias = weight.to(y.dtype), None if bias is None else bias.to(y.dtype)
    if size == dim and not is_rms_norm:
        y = functional.layer_norm(y, [dim], weight, bias, eps)
    else:
        norm = functional.rms_norm if is_rms_norm else functional.layer_norm
        y = norm(torch.unflatten(y, -1, groups), [size], eps=eps).flatten(-2)
        y = y * weight if bias is None else torch.addcmul(bias, y, weight)
    return (y * gate if gate is not None and norm_before_gate else y).to(x.dtype)


def rmsnorm_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    z: Tensor | None = None,
    eps: float = 1e-6,
    group_size: int | None = None,
    norm_before_gate: bool = True,
) -> Tensor:
    """`layernorm_fn`, with no mean subtracted."""
    return layernorm_fn(x, weight, bias, z, eps, group_size, norm_before_gate, is_rms_norm=True)


def checked_width(x: Tensor) -> int:
    if x.ndim == 0 or x.shape[-1] == 0:
        raise ValueError(f"x has shape {tuple(x.shape)}; expected (..., dim), with dim at least 1")
    return x.shape[-1]


def expect_like(name: str, tensor: Tensor | None, x: Tensor) -> None:
    if tensor is not None and tensor.shape != x.shape:
        raise ValueError(f"{name} has shape {tuple(tensor.shape)}, but x has {tuple(x.shape)}")


class _GatedNorm(nn.Module):
    _IS_RMS: bool
    bias: nn.Parameter | None

    def __init__(
        self,
        hidden_size: int,
        eps: float = 1e-5,
        group_size: int | None = None,
        norm_before_gate: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.eps, self.group_size, self.norm_before_gate = eps, group_size, norm_before_gate
        self.weight = nn.Parameter(torch.empty(hidden_size, device=device, dtype=dtype))
        bias = None if self._IS_RMS else nn.Parameter(torch.empty_like(self.weight))
        self.register_parameter("bias", bias)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.ones_(self.weight)
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def forward(self, x: Tensor, z: Tensor | None = None) -> Tensor:
        options = (self.eps, self.group_size, self.norm_before_gate, self._IS_RMS)
        return layernorm_fn(x, self.weight, self.bias, z, *options)


class LayerNorm(_GatedNorm):
    """`layernorm_fn` as a layer."""

    _IS_RMS = False


class RMSNorm(_GatedNorm):
    """`rmsnorm_fn` as a layer, with no bias."""

    _IS_RMS = True
