"""transformers' first-generation Mamba mixers, computed by our kernels with channels last.

The whole `forward` is replaced, because these mixers' kernel hooks come too late or get too little.
transformers applies the bare weight of `dt_proj`, and so drops any adapter, before a hook sees the
result. Zamba's hooks get neither the cached state nor `seq_idx`. Nor could hooks decode a token in
one native call.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers.integrations.accelerate import force_accelerate_hooks

from vortex_rs._transformers.cache import can_step, continue_conv, continue_scan, decode
from vortex_rs._transformers.packing import masks_for_mixer, unpack
from vortex_rs.mamba._interface import SequenceMasks, project_delta, step_scan
from vortex_rs.torch import _fused_decode
from vortex_rs.torch._linear import project
from vortex_rs.torch._ops import SCAN, ScanInputs, unmasked
from vortex_rs.torch._submodules import is_plain_silu


def make_forward(*, has_norms: bool = False, has_heads: bool = False) -> Callable[..., Any]:
    """The `forward` for one variant of the mixer.

    Args:
        has_norms: Whether delta, B and C are normalised, as in FalconMamba and Jamba.
        has_heads: Whether each head has its own projections, and `in_proj` interleaves x and z, as
            in Zamba.
    """
    can_fuse = not (has_norms or has_heads)

    def forward(
        mixer: Any,
        hidden_states: Tensor,
        cache: Any = None,
        attention_mask: Tensor | None = None,
        **kwargs: Any,
    ) -> Any:
        cache, layer = kwargs.get("cache_params", cache), mixer.layer_idx
        attention_mask, kwargs = unpack(attention_mask, kwargs)
        masks = masks_for_mixer(kwargs, hidden_states, attention_mask)
        if can_fuse and (y := decode(_fused_step, mixer, hidden_states, masks, cache)) is not None:
            return y
        xz = project(mixer.in_proj, unmasked(hidden_states, masks.mask))
        x, z = (xz[..., i::2].contiguous() for i in (0, 1)) if has_heads else xz.chunk(2, -1)
        silu, in_place = is_plain_silu(mixer.act), can_step(x, masks, cache, layer)
        u = continue_conv(mixer.conv1d, x, silu, masks, cache, layer, in_place)
        u = u if silu else mixer.act(u)
        if has_heads:
            inputs = _scan_inputs_by_head(mixer, u, z)
        else:
            inputs = _scan_inputs(mixer, u, z, has_norms)
        if in_place:
            y = step_scan(inputs, cache.get_recurrent_state(layer))
        else:
            y = _scan(inputs, masks, mixer.A_log.shape, cache, layer)
        return project(mixer.out_proj, y.to(hidden_states.dtype))

    # We read these submodules' weights without calling them, so a device map must load them first.
    bypassed = ["conv1d"] if has_heads else ["conv1d", "dt_proj"]
    with_loaded_weights: Callable[..., Any] = force_accelerate_hooks(bypassed)(forward)
    return with_loaded_weights


def _fused_step(mixer: Any, x: Tensor, states: _fused_decode.States) -> Tensor | None:
    return _fused_decode.mamba(mixer, mixer.A_log, _fused_decode.MAMBA, x, states)


def _scan_inputs(mixer: Any, u: Tensor, z: Tensor, has_norms: bool) -> ScanInputs:
    n = mixer.ssm_state_size
    low_rank, B, C = project(mixer.x_proj, u).split([mixer.time_step_rank, n, n], -1)
    if has_norms:
        low_rank, B, C = mixer.dt_layernorm(low_rank), mixer.b_layernorm(B), mixer.c_layernorm(C)
    delta, bias = project_delta(mixer.dt_proj, low_rank, hasattr(mixer.config, "_is_quantized"))
    A, B, C = -mixer.A_log.float().exp(), B.unsqueeze(2), C.unsqueeze(2)
    return ScanInputs(u, delta, A, B, C, mixer.D, z, delta_bias=bias, delta_softplus=True)


def _scan_inputs_by_head(mixer: Any, u: Tensor, z: Tensor) -> ScanInputs:
    """Each of Zamba's heads has its own projections, and so is a group of the scan."""
    n, by_head = mixer.ssm_state_size, torch.unflatten(u, -1, mixer.D.shape)
    projected = torch.einsum("blhd,hrd->blhr", by_head, mixer.x_proj_weight)
    low_rank, B, C = projected.split([mixer.time_step_rank, n, n], -1)
    delta = torch.einsum("blhr,hdr->blhd", low_rank, mixer.dt_proj_weight).flatten(2)
    A, bias = -mixer.A_log.float().exp().flatten(0, 1), mixer.dt_proj_bias.flatten()
    return ScanInputs(u, delta, A, B, C, mixer.D.flatten(), z, delta_bias=bias, delta_softplus=True)


def _scan(x: ScanInputs, masks: SequenceMasks, shape: torch.Size, cache: Any, layer: int) -> Tensor:
    """Scans on from the cache's state, which for one sequence has this `shape`."""

    def scan(steps: slice, state: Tensor | None) -> tuple[Tensor, Tensor]:
        series = {name: getattr(x, name)[:, steps] for name in ("u", "delta", "B", "C", "z")}
        state = None if state is None else state.flatten(1, -2)
        y, state = SCAN(x._replace(initial_state=state, **series, **masks.at(steps)._asdict()))
        return y, state.view(state.shape[0], *shape)

    return continue_scan(scan, x.u.shape[1], cache, layer)
