"""mamba_ssm's fused add-and-normalise, by which each block reads the residual stream."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from vortex_rs._core.shapes import expect_shape
from vortex_rs.mamba._nn.gated_norm import checked_width, expect_like, layernorm_fn
from vortex_rs.torch._ops import check_tensors, state_dtype


def layer_norm_fn(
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
    residual_in_fp32: bool = False,
    is_rms_norm: bool = False,
    return_dropout_mask: bool = False,
) -> Any:
    """The norm of `dropout(x · rowscale) + dropout(x1) + residual`, in float32 or wider.

    Args:
        x, residual, x1: (..., dim).
        weight, bias: (dim,). `weight1` and `bias1` give a second norm of the same sum.
        rowscale: One value for each row of `x`.

    Returns:
        The norm, in the dtype of `x`; the second norm, if any; the sum if `prenorm`; and if asked,
        what dropout kept of `x` and of `x1`, or None for each. The sum has the dtype of `residual`.
        Without one it has that of `x`, or at least float32 if `residual_in_fp32`.
    """
    second = {"weight1": weight1, "bias1": bias1}
    check_tensors({"x": x}, residual=residual, x1=x1, rowscale=rowscale, **second)
    dim, wide = checked_width(x), state_dtype(x)
    for name, vector in second.items():
        expect_shape(name, vector, "dim", dim)
    expect_like("residual", residual, x)
    expect_like("x1", x1, x)
    if bias1 is not None and weight1 is None:
        raise ValueError("bias1 is given without weight1")
    if not 0 <= dropout_p < 1:
        raise ValueError(f"dropout_p is {dropout_p}; expected at least 0 and below 1")

    total = x.to(wide)
    if rowscale is not None:
        expect_shape("rowscale", rowscale.flatten(), "rows", x.numel() // dim)
        total = total * rowscale.to(wide).reshape(*x.shape[:-1], 1)
    total, mask = _dropout(total, dropout_p)
    mask1 = None
    if x1 is not None:
        other, mask1 = _dropout(x1.to(wide), dropout_p)
        total = total + other
    if residual is not None:
        total = total + residual

    pairs = [(weight, bias)] if weight1 is None else [(weight, bias), (weight1, bias1)]
    results: list[Tensor | None] = [
        layernorm_fn(total, *pair, eps=eps, is_rms_norm=is_rms_norm).to(x.dtype) for pair in pairs
    ]
    if prenorm:
        own = wide if residual_in_fp32 else x.dtype
        results.append(total.to(own if residual is None else residual.dtype))
    if return_dropout_mask:
        results += [mask, mask1]
    return results[0] if len(results) == 1 else tuple(results)


def _dropout(x: Tensor, p: float) -> tuple[Tensor, Tensor | None]:
    if not p:
        return x, None
    factors = functional.dropout(torch.ones_like(x), p)
    return x * factors, factors.bool()


def rms_norm_fn(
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
    residual_in_fp32: bool = False,
    return_dropout_mask: bool = False,
) -> Any:
    """`layer_norm_fn`, with no mean subtracted."""
    given = (x, weight, bias, residual, x1, weight1, bias1, eps, dropout_p, rowscale, prenorm)
    return layer_norm_fn(
        *given, residual_in_fp32, is_rms_norm=True, return_dropout_mask=return_dropout_mask
    )


class RMSNorm(nn.Module):
    """mamba_ssm's RMS norm over the last axis, which can first add a residual.

    Args:
        dropout_p: In training, the share of the input that is dropped before that sum.
    """

    bias: nn.Parameter | None

    def __init__(
        self,
        hidden_size: int,
        eps: float = 1e-5,
        dropout_p: float = 0.0,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.eps, self.drop = eps, nn.Dropout(dropout_p) if dropout_p else None
        self.weight = nn.Parameter(torch.empty(hidden_size, device=device, dtype=dtype))
        self.register_parameter("bias", None)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Sets the weight to 1."""
        nn.init.ones_(self.weight)

    def forward(
        self,
        x: Tensor,
        residual: Tensor | None = None,
        prenorm: bool = False,
        residual_in_fp32: bool = False,
    ) -> Any:
        """The norm of `x + residual`, and that sum too if `prenorm`."""
        # Pickles from mamba_ssm 1 have no `drop`.
        drop = getattr(self, "drop", None) if self.training else None
        return rms_norm_fn(
            x,
            self.weight,
            self.bias,
            residual,
            eps=self.eps,
            dropout_p=0.0 if drop is None else drop.p,
            prenorm=prenorm,
            residual_in_fp32=residual_in_fp32,
        )
