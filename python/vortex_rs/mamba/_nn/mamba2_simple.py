"""mamba_ssm's reduced second-generation layer."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from vortex_rs._core.shapes import expect_axes
from vortex_rs.mamba._documents import sequence_masks
from vortex_rs.mamba._mixer_ops import SILU
from vortex_rs.mamba._nn.mamba2 import Mamba2
from vortex_rs.mamba._nn.parameters import without_weight_decay
from vortex_rs.torch import ssd_scan
from vortex_rs.torch._linear import project
from vortex_rs.torch._ops import check_tensors, state_dtype
from vortex_rs.torch._submodules import convolve, is_plain_silu

_SIZES = "d_model d_state d_conv conv_init expand d_inner headdim ngroups nheads dt_limit"


class Mamba2Simple(nn.Module):
    """`mamba_ssm`'s layer of this name: a `Mamba2` that keeps no states between calls.

    Args:
        learnable_init_states: Whether each row starts from the parameter `init_states`.
        activation: "silu" or "swish", which are the same.
        use_mem_eff_path: If true, each of the `ngroups` groups of channels is normalised by itself,
            and otherwise all together. The original's two paths differ in the same way.
        The rest: As in `Mamba2`.
    """

    d_inner: int
    d_state: int
    headdim: int
    ngroups: int
    nheads: int
    dt_limit: tuple[float, float]

    def __init__(
        self,
        d_model: int,
        d_state: int = 64,
        d_conv: int = 4,
        conv_init: float | None = None,
        expand: float = 2,
        headdim: int = 128,
        ngroups: int = 1,
        A_init_range: tuple[float, float] = (1, 16),
        dt_min: float = 0.001,
        dt_max: float = 0.1,
        dt_init_floor: float = 1e-4,
        dt_limit: tuple[float, float] = (0.0, math.inf),
        learnable_init_states: bool = False,
        activation: str = "swish",
        bias: bool = False,
        conv_bias: bool = True,
        chunk_size: int = 256,
        use_mem_eff_path: bool = True,
        layer_idx: int | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if activation not in SILU:
            raise NotImplementedError(f"activation is {activation!r}; expected 'silu' or 'swish'")
        # The two layers draw the same initial values.
        full = Mamba2(
            d_model,
            d_state,
            d_conv,
            conv_init,
            expand,
            headdim,
            ngroups=ngroups,
            A_init_range=A_init_range,
            dt_min=dt_min,
            dt_max=dt_max,
            dt_init_floor=dt_init_floor,
            dt_limit=dt_limit,
            bias=bias,
            conv_bias=conv_bias,
            device=device,
            dtype=dtype,
        )
        vars(self).update({name: getattr(full, name) for name in _SIZES.split()})
        self.learnable_init_states, self.activation = learnable_init_states, activation
        self.chunk_size, self.use_mem_eff_path = chunk_size, use_mem_eff_path
        self.layer_idx = layer_idx
        self.in_proj, self.conv1d, self.act = full.in_proj, full.conv1d, full.act
        if learnable_init_states:
            shape = self.nheads, self.headdim, self.d_state
            self.init_states = without_weight_decay(torch.zeros(shape, device=device, dtype=dtype))
        self.dt_bias, self.A_log, self.D = full.dt_bias, full.A_log, full.D
        self.norm, self.out_proj = full.norm, full.out_proj
        if not use_mem_eff_path:
            self.norm.group_size = None

    def forward(self, u: Tensor, seq_idx: Tensor | None = None) -> Any:
        """Maps (batch, length, d_model) to the same shape. `seq_idx` is as in `Mamba2`."""
        check_tensors({"u": u})
        expect_axes("u", u, "batch length d_model")
        masks, dim, n = sequence_masks(seq_idx, u), self.d_inner, self.ngroups * self.d_state
        z, xBC, dt = project(self.in_proj, u).split([dim, dim + 2 * n, self.nheads], -1)
        is_fused = is_plain_silu(self.act)
        xBC = convolve(self.conv1d, xBC, None, *masks, silu=is_fused).y
        x, B, C = (xBC if is_fused else self.act(xBC)).split([dim, n, n], -1)
        first = self.init_states.expand(len(u), -1, -1, -1) if self.learnable_init_states else None
        y, _ = ssd_scan(
            torch.unflatten(x, 2, (self.nheads, self.headdim)),
            dt,
            self.A_log.to(state_dtype(x)).exp().neg(),
            torch.unflatten(B, 2, (self.ngroups, self.d_state)),
            torch.unflatten(C, 2, (self.ngroups, self.d_state)),
            self.D,
            dt_bias=self.dt_bias,
            dt_softplus=True,
            dt_limit=self.dt_limit,
            initial_state=first,
            reset=masks.reset,
            mask=masks.mask,
        )
        return project(self.out_proj, self.norm(y.flatten(2), z))
