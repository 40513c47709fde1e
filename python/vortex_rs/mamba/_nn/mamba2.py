"""mamba_ssm's second-generation layer."""

import itertools
import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from vortex_rs._core import checks
from vortex_rs._core.shapes import MAX_N, expect_axes
from vortex_rs.mamba._documents import SequenceMasks, document_bounds, sequence_masks
from vortex_rs.mamba._mixer_ops import SILU, step_ssd
from vortex_rs.mamba._nn import gated_norm
from vortex_rs.mamba._nn.mixer import Mixer
from vortex_rs.mamba._nn.parameters import (
    depthwise,
    divisor,
    draw_dt_bias,
    inner_width,
    without_weight_decay,
)
from vortex_rs.mamba._nn.states import LayerCache, write_state
from vortex_rs.torch import _fused_decode
from vortex_rs.torch._ops import check_tensors, is_hooked, state_dtype
from vortex_rs.torch._ssd import check_dt_limit, ssd_scan


class Mamba2(Mixer):
    """`mamba_ssm.Mamba2`, with the same parameters, initial values and results, on any device.

    Args:
        d_model, d_state, d_conv, expand, dt_min, dt_max, dt_init_floor, bias, conv_bias, layer_idx:
            As in `Mamba`.
        conv_init: If given, the taps start uniform between −conv_init and conv_init.
        headdim: Channels in each head.
        d_ssm: How many of the d_inner channels the scan takes. The rest are a gated MLP.
        ngroups: How many sets of B and C the heads share.
        A_init_range: The range of the initial values of −A.
        D_has_hdim: Whether D has a value for each channel, or for each head.
        rmsnorm, norm_before_gate: Whether a norm follows the scan, and if so before the gate.
        dt_limit: The step size is clamped to this, also in a single step.
        chunk_size, use_mem_eff_path: They tune the original's kernels, and change nothing here.
        process_group, sequence_parallel: For tensor parallelism, which is refused.
    """

    def __init__(
        self,
        d_model: int,
        d_state: int = 128,
        d_conv: int = 4,
        conv_init: float | None = None,
        expand: float = 2,
        headdim: int = 64,
        d_ssm: int | None = None,
        ngroups: int = 1,
        A_init_range: tuple[float, float] = (1, 16),
        D_has_hdim: bool = False,
        rmsnorm: bool = True,
        norm_before_gate: bool = False,
        dt_min: float = 0.001,
        dt_max: float = 0.1,
        dt_init_floor: float = 1e-4,
        dt_limit: tuple[float, float] = (0.0, math.inf),
        bias: bool = False,
        conv_bias: bool = True,
        chunk_size: int = 256,
        use_mem_eff_path: bool = True,
        layer_idx: int | None = None,
        process_group: None = None,
        sequence_parallel: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if process_group is not None:
            raise NotImplementedError(
                "process_group is given, but vortex-rs has no tensor parallelism; "
                "DistributedDataParallel and fully_shard work"
            )
        self.d_model = d_model = checks.integer("d_model", d_model, 1)
        self.d_state = checks.integer("d_state", d_state, 1, MAX_N)
        self.d_conv = checks.integer("d_conv", d_conv, 1)
        self.d_inner = inner = inner_width(d_model, expand)
        self.d_ssm = dim = inner if d_ssm is None else checks.integer("d_ssm", d_ssm, 1, inner)
        self.headdim = divisor("headdim", headdim, dim, "the scan's channels")
        self.nheads = heads = dim // self.headdim
        self.ngroups = divisor("ngroups", ngroups, heads, "the heads")
        if len(A_init_range) != 2 or not 0 < A_init_range[0] <= A_init_range[1]:
            raise ValueError(f"A_init_range is {A_init_range!r}; expected 0 < lowest ≤ highest")
        self.dt_limit = check_dt_limit(dt_limit)
        self.expand, self.conv_init, self.layer_idx = expand, conv_init, layer_idx
        self.D_has_hdim, self.rmsnorm, self.norm_before_gate = D_has_hdim, rmsnorm, norm_before_gate
        self.chunk_size, self.use_mem_eff_path = chunk_size, use_mem_eff_path
        self.process_group, self.sequence_parallel = None, sequence_parallel
        self.world_size, self.local_rank = 1, 0

        # Random numbers are drawn in the original's order, so that a seed gives the same weights.
        factory_kwargs: dict[str, Any] = {"device": device, "dtype": dtype}
        of_B_and_C = 2 * self.ngroups * self.d_state
        self.in_proj = nn.Linear(d_model, 2 * inner + of_B_and_C + heads, bias, **factory_kwargs)
        self.conv1d = depthwise(dim + of_B_and_C, self.d_conv, conv_bias, **factory_kwargs)
        if conv_init is not None:
            bound = checks.finite("conv_init", conv_init, 0)
            nn.init.uniform_(self.conv1d.weight, -bound, bound)
        self.activation, self.act = "silu", nn.SiLU()
        self.dt_bias = without_weight_decay(
            draw_dt_bias(heads, dt_min, dt_max, dt_init_floor, **factory_kwargs)
        )
        rates = torch.empty(heads, dtype=torch.float32, device=device).uniform_(*A_init_range)
        self.A_log = without_weight_decay(rates.log().to(dtype=dtype))
        self.D = without_weight_decay(torch.ones(dim if D_has_hdim else heads, device=device))
        if rmsnorm:
            group_size = dim // self.ngroups
            self.norm = gated_norm.RMSNorm(
                dim, 1e-5, group_size, norm_before_gate, **factory_kwargs
            )
        self.out_proj = nn.Linear(inner, d_model, bias, **factory_kwargs)

    def forward(
        self,
        u: Tensor,
        seqlen: int | None = None,
        seq_idx: Tensor | None = None,
        cu_seqlens: Tensor | None = None,
        inference_params: Any = None,
    ) -> Tensor:
        """Maps `u` to the same shape. With an `InferenceParams`, any split of a sequence over
        several calls gives the same result.

        Args:
            u: (batch, length, d_model), or with `seqlen` (batch · seqlen, d_model).
            seq_idx: (batch, length) integers. A change starts a new document, and a negative one
                marks padding.
            cu_seqlens: (documents + 1,) integers: where each document of a batch of one starts, and
                the last one ends. Each then has its own row of the states.
        """
        x = u if seqlen is None else _unflatten(u, seqlen)
        self._check_input("u", x)
        masks = sequence_masks(seq_idx, x, cu_seqlens)
        if inference_params is None:
            y = self._mix(x, masks, None)
        elif cu_seqlens is None:
            y = self._mix(x, masks, self._cache_in(inference_params, x, x.shape[0]))
        else:
            y = self._mix_documents(x, seq_idx, document_bounds(cu_seqlens, x), inference_params)
        return y if seqlen is None else y.flatten(0, 1)

    def _mix_documents(
        self, x: Tensor, seq_idx: Tensor | None, bounds: list[int], inference_params: Any
    ) -> Tensor:
        """Runs each packed document on its own row of the states. Any later steps get no state."""
        count, ys = len(bounds) - 1, []
        cache = self._cache_in(inference_params, x, count)
        rows = zip(cache.conv_state.chunk(count), cache.ssm_state.chunk(count), strict=True)
        caches = [*(LayerCache(*states, cache.is_fresh) for states in rows), None]
        for (start, end), own in zip(itertools.pairwise([*bounds, None]), caches, strict=True):
            part, index = x[:, start:end], None if seq_idx is None else seq_idx[:, start:end]
            ys.append(self._mix(part, sequence_masks(index, part), own))
        return torch.cat(ys, 1)

    def _state_sizes(self) -> dict[str, int]:
        return {"nheads": self.nheads, "headdim": self.headdim, "d_state": self.d_state}

    def _mix(self, hidden_states: Tensor, masks: SequenceMasks, cache: LayerCache | None) -> Tensor:
        x, norm = hidden_states, self._modules.get("norm")
        is_token = (
            cache is not None and _fused_decode.is_eligible(x, 3) and cache.can_step(x, masks)
        )
        is_usual = self.rmsnorm and self.d_ssm == self.d_inner and self.activation in SILU
        if cache is not None and is_token and is_usual and type(norm) is gated_norm.RMSNorm:
            size = norm.group_size or self.d_inner
            gated = _fused_decode.Norm(norm.weight, size, norm.eps, bool(norm.norm_before_gate))
            states = _fused_decode.States(cache.conv_state, cache.ssm_state)
            if norm.bias is None and not is_hooked(norm):
                y = _fused_decode.mamba2(self, self.ngroups, self.dt_limit, gated, x, states)
                if y is not None:
                    return y
        return super()._mix(x, masks, cache)

    def _inner(self, projected: Tensor, masks: SequenceMasks, cache: LayerCache | None) -> Tensor:
        dim, mlp, n = self.d_ssm, self.d_inner - self.d_ssm, self.ngroups * self.d_state
        sizes = [mlp, mlp, dim, dim + 2 * n, self.nheads]
        mlp_gate, mlp_x, z, xBC, dt = projected.split(sizes, -1)
        x, B, C = self._convolve(xBC, masks, cache).split([dim, n, n], -1)
        y = self._scan(x, dt, B, C, None if self.rmsnorm else z, masks, cache)
        if self.rmsnorm:
            y = self.norm(y, z)
        return torch.cat([functional.silu(mlp_gate) * mlp_x, y], -1) if mlp else y

    def _scan(
        self,
        x: Tensor,
        dt: Tensor,
        B: Tensor,
        C: Tensor,
        z: Tensor | None,
        masks: SequenceMasks,
        cache: LayerCache | None,
    ) -> Tensor:
        A = self.A_log.to(state_dtype(x)).exp().neg()
        if cache is not None and cache.can_step(x, masks):
            return step_ssd(self, cache.ssm_state, x, dt, A, B, C, self.dt_limit, z)
        heads, groups = (self.nheads, self.headdim), (self.ngroups, self.d_state)
        y, state = ssd_scan(
            torch.unflatten(x, 2, heads),
            dt,
            A,
            torch.unflatten(B, 2, groups),
            torch.unflatten(C, 2, groups),
            self.D.view(heads) if self.D_has_hdim else self.D,
            z=None if z is None else torch.unflatten(z, 2, heads),
            dt_bias=self.dt_bias,
            dt_softplus=True,
            dt_limit=self.dt_limit,
            initial_state=None if cache is None else cache.read(cache.ssm_state),
            reset=masks.reset,
            mask=masks.mask,
        )
        if cache is not None:
            write_state(cache.ssm_state, state, y)
        return y.flatten(2)


def _unflatten(u: Tensor, seqlen: int) -> Tensor:
    check_tensors({"u": u})
    expect_axes("u", u, "batch·seqlen d_model")
    return torch.unflatten(u, 0, (-1, divisor("seqlen", seqlen, u.shape[0], "the rows of u")))
