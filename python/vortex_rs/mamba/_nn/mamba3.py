"""mamba_ssm's third-generation layer, in its single-input form."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from vortex_rs._core import checks
from vortex_rs._core.shapes import MAX_N, expect_axes
from vortex_rs.mamba import _trapezoid
from vortex_rs.mamba._documents import SequenceMasks, document_bounds, sequence_masks
from vortex_rs.mamba._nn import gated_norm
from vortex_rs.mamba._nn.parameters import divisor, draw_dt_bias, inner_width, without_weight_decay
from vortex_rs.mamba._nn.states import read_state, states_for, write_state
from vortex_rs.mamba._trapezoid import Series, States, by_head
from vortex_rs.torch._linear import project
from vortex_rs.torch._ops import check_tensors, state_dtype
from vortex_rs.torch._submodules import refresh_pruned


def heavy_tail_activation(x: Tensor) -> Tensor:
    """1 + x from 0 up, and 1 / (1 − x) below."""
    return torch.where(x < 0, 1 / (1 + x.abs()), 1 + x)


class Mamba3(nn.Module):
    """`mamba_ssm.Mamba3`, with the same parameters and initial values, on any device.

    Args:
        d_model, d_state, expand, headdim, ngroups, dt_min, dt_max, dt_init_floor, layer_idx:
            As in `Mamba2`.
        rope_fraction: The share of the states that rotate: 0.5 or 1.
        A_floor: The least rate of decay.
        is_outproj_norm: Whether each head's output is normalised before the gate.
        is_mimo: The multi-input form, which is refused. Only that form uses `mimo_rank` and
            `fuse_pregate_headwise_norm`.
        chunk_size: It tunes the original's kernels, and changes nothing here.
        dropout, n_layer, kwargs: The original takes these and does nothing with them.
    """

    def __init__(
        self,
        d_model: int,
        d_state: int = 128,
        expand: float = 2,
        headdim: int = 64,
        ngroups: int = 1,
        rope_fraction: float = 0.5,
        dt_min: float = 0.001,
        dt_max: float = 0.1,
        dt_init_floor: float = 1e-4,
        A_floor: float = 1e-4,
        is_outproj_norm: bool = False,
        is_mimo: bool = False,
        mimo_rank: int = 4,
        fuse_pregate_headwise_norm: bool = True,
        chunk_size: int = 64,
        dropout: float = 0.0,
        layer_idx: int | None = None,
        n_layer: int | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__()
        if is_mimo:
            raise NotImplementedError(
                "is_mimo is True, but vortex-rs has only the single-input form of Mamba-3; "
                "the multi-input form needs mamba_ssm itself, and a GPU"
            )
        if rope_fraction not in (0.5, 1):
            raise ValueError(f"rope_fraction is {rope_fraction!r}; expected 0.5 or 1")
        self.d_model = d_model = checks.integer("d_model", d_model, 1)
        self.d_state = n = checks.integer("d_state", d_state, int(2 / rope_fraction), MAX_N)
        self.d_inner = dim = inner_width(d_model, expand)
        self.headdim = divisor("headdim", headdim, dim, "the scan's channels")
        self.nheads = heads = dim // self.headdim
        self.num_bc_heads = divisor("ngroups", ngroups, heads, "the heads")
        self.num_rope_angles = int(n * rope_fraction) // 2
        self.A_floor = checks.finite("A_floor", A_floor, 0)
        self.expand, self.chunk_size, self.layer_idx = expand, chunk_size, layer_idx
        self.is_outproj_norm, self.is_mimo, self.mimo_rank = is_outproj_norm, False, 1

        # Random numbers are drawn in the original's order, so that a seed gives the same weights.
        where: dict[str, Any] = {"device": device, "dtype": dtype}
        single: dict[str, Any] = where | {"dtype": torch.float32}
        self.in_proj = nn.Linear(d_model, sum(self._widths()), bias=False, **where)
        self.dt_bias = without_weight_decay(
            draw_dt_bias(heads, dt_min, dt_max, dt_init_floor, **single)
        )
        self.B_bias = nn.Parameter(torch.ones(heads, 1, n, **single))
        self.C_bias = nn.Parameter(torch.ones(heads, 1, n, **single))
        self.B_norm, self.C_norm = gated_norm.RMSNorm(n, **where), gated_norm.RMSNorm(n, **where)
        self.D = without_weight_decay(torch.ones(heads, device=device))
        if is_outproj_norm:
            self.norm = gated_norm.RMSNorm(dim, group_size=self.headdim, **where)
        self.out_proj = nn.Linear(dim, d_model, bias=False, **where)

    def _widths(self) -> list[int]:
        """Those of z, x, B, C, dt, A, λ and the angles' rates in the first projection."""
        dim, n, heads = self.d_inner, self.num_bc_heads * self.d_state, self.nheads
        return [dim, dim, n, n, heads, heads, heads, self.num_rope_angles]

    def forward(
        self,
        u: Tensor,
        seq_idx: Tensor | None = None,
        cu_seqlens: Tensor | None = None,
        inference_params: Any = None,
    ) -> Any:
        """Maps (batch, length, d_model) to the same shape. The rest is as in `Mamba2`."""
        check_tensors({"u": u})
        expect_axes("u", u, "batch length d_model")
        if inference_params is None:
            return self._mix(u, sequence_masks(seq_idx, u, cu_seqlens))
        bounds = None if cu_seqlens is None else document_bounds(cu_seqlens, u)
        rows = len(u) if bounds is None else len(bounds) - 1
        buffers, is_fresh = (
            states_for(self, inference_params, rows),
            not inference_params.seqlen_offset > 0,
        )
        return self._mix(u, sequence_masks(seq_idx, u), buffers, is_fresh, bounds)

    def step(
        self,
        u: Tensor,
        angle_state: Tensor,
        ssm_state: Tensor,
        k_state: Tensor,
        v_state: Tensor,
        **kwargs: Any,
    ) -> tuple[Tensor, ...]:
        """Continues from the states of `allocate_inference_cache`, and updates them in place.

        Args:
            u: One token, (batch, d_model), or several, (batch, length, d_model).

        Returns:
            The output, in the shape of `u`, and the four states.
        """
        check_tensors({"u": u})
        x = u[:, None] if u.ndim == 2 else u
        expect_axes("u", x, "batch length d_model")
        refresh_pruned(self)
        buffers = angle_state, ssm_state, k_state, v_state
        return self._mix(x, SequenceMasks(), buffers).view(u.shape), *buffers

    def allocate_inference_cache(
        self,
        batch_size: int,
        max_seqlen: int,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        **kwargs: Any,
    ) -> tuple[Tensor, ...]:
        """Zeros for the angles, the scan's state, and the last step's k and v.

        The first two are at least float32. So are the others, unless `dtype` is given.
        """
        weight, heads, n = self.out_proj.weight, self.nheads, self.d_state
        wide, where = state_dtype(weight), weight.device if device is None else device
        shapes = (
            (heads, self.num_rope_angles),
            (heads, self.headdim, n),
            (1, heads, n),
            (heads, self.headdim),
        )
        return tuple(
            torch.zeros(batch_size, *shape, dtype=kind or wide, device=where)
            for shape, kind in zip(shapes, (wide, wide, dtype, dtype), strict=True)
        )

    def _mix(
        self,
        u: Tensor,
        masks: SequenceMasks,
        buffers: tuple[Tensor, ...] = (),
        is_fresh: bool = False,
        bounds: list[int] | None = None,
    ) -> Any:
        first = None
        if buffers:
            rows = len(u) if bounds is None else len(bounds) - 1
            # One prompt may fill the states of a whole batch.
            rows = len(buffers[0]) if is_fresh and rows == 1 else rows
            sizes = self.nheads, self.headdim, self.d_state, self.num_rope_angles
            _trapezoid.check_states(_without_rank(*buffers), rows, *sizes)
            first = None if is_fresh else _without_rank(*map(read_state, buffers))
        series, z = self._project(u)
        gate = None if self.is_outproj_norm else z.view(series.v.shape)
        if bounds is None:
            y, last = _trapezoid.scan(series, self.D, gate, masks, first)
        else:
            y, last = _trapezoid.scan_documents(series, self.D, gate, masks, first, bounds)
        for buffer, value in zip(buffers, last._replace(k=last.k[:, None]), strict=False):
            write_state(buffer, value, y)
        y = self.norm(y.flatten(2), z) if self.is_outproj_norm else y.flatten(2)
        return project(self.out_proj, y.to(z.dtype))

    def _project(self, u: Tensor) -> tuple[Series, Tensor]:
        """The recurrence's inputs, and the gate."""
        z, x, B, C, dt, A, trap, rates = project(self.in_proj, u).split(self._widths(), -1)
        groups, wide = (self.num_bc_heads, self.d_state), state_dtype(x)
        q = by_head(self.C_norm(torch.unflatten(C, 2, groups)), self.C_bias[:, 0])
        k = by_head(self.B_norm(torch.unflatten(B, 2, groups)), self.B_bias[:, 0])
        v = torch.unflatten(x, 2, (self.nheads, self.headdim))
        dt = functional.softplus(dt.to(wide) + self.dt_bias, threshold=40)
        log_decay = -heavy_tail_activation(A.to(wide)).clamp(min=self.A_floor) * dt
        return Series(q, k, v, rates[:, :, None], log_decay, dt, trap), z


def _without_rank(angle: Tensor, ssm: Tensor, k: Tensor, v: Tensor) -> States:
    """The stored k has an axis of size 1, for the rank of the multi-input form."""
    return States(angle, ssm, k.squeeze(1) if isinstance(k, Tensor) else k, v)
