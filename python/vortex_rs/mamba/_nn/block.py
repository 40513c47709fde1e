"""A mixer with its norm and its residual connection, and the MLP that may follow it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from vortex_rs.mamba._nn.norm import RMSNorm, layer_norm_fn
from vortex_rs.torch._linear import project
from vortex_rs.torch._ops import state_dtype
from vortex_rs.torch._submodules import is_plain

Factory = Callable[[int], nn.Module]


class Block(nn.Module):
    """mamba_ssm's block: a mixer and an optional MLP, each with a norm before it.

    It adds the previous block's output to the residual stream, normalises the sum, and runs its
    mixer. If it has an MLP, it then does the same with the mixer's output and the MLP.

    Args:
        dim: The width of the input and the output.
        mixer_cls, mlp_cls, norm_cls: Classes or partials, each of which is called with `dim`.
            An `mlp_cls` of `nn.Identity` means no MLP.
        fused_add_norm: Whether to add and normalise in float32, with no rounding between the two.
            The norm must then be an `nn.LayerNorm` or an `RMSNorm`.
        residual_in_fp32: Whether to keep the residual stream in at least float32.
    """

    mlp: nn.Module | None

    def __init__(
        self,
        dim: int,
        mixer_cls: Factory,
        mlp_cls: Factory = nn.Identity,
        norm_cls: Factory = nn.LayerNorm,
        fused_add_norm: bool = False,
        residual_in_fp32: bool = False,
    ) -> None:
        super().__init__()
        self.fused_add_norm, self.residual_in_fp32 = fused_add_norm, residual_in_fp32
        self.norm = norm_cls(dim)
        if fused_add_norm and not isinstance(self.norm, nn.LayerNorm | RMSNorm):
            raise ValueError(
                f"norm_cls makes a {type(self.norm).__name__}, but fused_add_norm needs "
                "an nn.LayerNorm or mamba_ssm's RMSNorm"
            )
        self.mixer: Any = mixer_cls(dim)
        if mlp_cls is nn.Identity:
            self.mlp = None
        else:
            self.norm2, self.mlp = norm_cls(dim), mlp_cls(dim)

    def forward(
        self,
        hidden_states: Tensor,
        residual: Tensor | None = None,
        inference_params: Any = None,
        **mixer_kwargs: Any,
    ) -> tuple[Tensor, Tensor]:
        """Returns the block's output and the residual stream. The next block adds the two."""
        x, residual = add_and_normalise(self, self.norm, hidden_states, residual)
        x = self.mixer(x, inference_params=inference_params, **mixer_kwargs)
        # Pickles from mamba_ssm 1 have no `mlp`.
        if (mlp := getattr(self, "mlp", None)) is not None:
            x, residual = add_and_normalise(self, self.norm2, x, residual)
            x = mlp(x)
        return x, residual

    def allocate_inference_cache(
        self, batch_size: int, max_seqlen: int, dtype: torch.dtype | None = None, **kwargs: Any
    ) -> Any:
        """The mixer's states."""
        return self.mixer.allocate_inference_cache(batch_size, max_seqlen, dtype=dtype, **kwargs)


class BlockWithoutMlp(Block):
    """`Block` as mamba_ssm 1 had it, where the third argument is the norm."""

    def __init__(
        self,
        dim: int,
        mixer_cls: Factory,
        norm_cls: Factory = nn.LayerNorm,
        fused_add_norm: bool = False,
        residual_in_fp32: bool = False,
    ) -> None:
        super().__init__(dim, mixer_cls, nn.Identity, norm_cls, fused_add_norm, residual_in_fp32)


def add_and_normalise(
    owner: Any, norm: Any, x: Tensor, residual: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Returns the norm of `x + residual`, and the sum.

    The dtypes follow the `fused_add_norm` and `residual_in_fp32` attributes of `owner`.
    """
    if owner.fused_add_norm and (is_plain(norm, RMSNorm) or is_plain(norm, nn.LayerNorm)):
        both: tuple[Tensor, Tensor] = layer_norm_fn(
            x,
            norm.weight,
            norm.bias,
            residual,
            eps=norm.eps,
            prenorm=True,
            residual_in_fp32=owner.residual_in_fp32,
            is_rms_norm=isinstance(norm, RMSNorm),
        )
        return both
    if owner.fused_add_norm:
        # The same sum and dtypes, for a norm that has a hook or an adapter and so must be called.
        total = x.to(state_dtype(x)) if residual is None else x.to(state_dtype(x)) + residual
        own = total.dtype if owner.residual_in_fp32 else x.dtype
        y = norm(total if isinstance(norm, RMSNorm) else total.to(norm.weight.dtype))
        return y.to(x.dtype), total.to(own if residual is None else residual.dtype)
    total = x if residual is None else x + residual
    x = norm(total.to(norm.weight.dtype))
    return x, total.to(state_dtype(total)) if owner.residual_in_fp32 else total


class GatedMLP(nn.Module):
    """`fc2(a · activation(b))`, where a and b are the two halves of `fc1(x)`.

    Args:
        hidden_features: By default 8/3 of `in_features`. It is rounded up to `multiple_of`.
    """

    def __init__(
        self,
        in_features: int,
        hidden_features: int | None = None,
        out_features: int | None = None,
        activation: Callable[[Tensor], Tensor] = functional.silu,
        bias: bool = False,
        multiple_of: int = 128,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        hidden = 8 * in_features // 3 if hidden_features is None else hidden_features
        hidden += -hidden % multiple_of
        out = in_features if out_features is None else out_features
        self.fc1 = nn.Linear(in_features, 2 * hidden, bias, device, dtype)
        self.activation = activation
        self.fc2 = nn.Linear(hidden, out, bias, device, dtype)

    def forward(self, x: Tensor) -> Any:
        values, gate = project(self.fc1, x).chunk(2, -1)
        return project(self.fc2, values * self.activation(gate))
