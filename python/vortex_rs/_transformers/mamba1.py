"""transformers' first-generation Mamba mixers, computed by the kernels with channels last.

These are subclasses, because their hooks come too late or get too little. `forward` has applied
`dt_proj`'s bare weight, and so dropped any adapter, before a hook sees the result. Zamba's hooks
get neither the cached state nor `seq_idx`. Pickles name this module and its classes.
"""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.integrations.accelerate import force_accelerate_hooks
from transformers.models.falcon_mamba import modeling_falcon_mamba
from transformers.models.jamba import modeling_jamba
from transformers.models.mamba import modeling_mamba
from transformers.models.zamba import modeling_zamba

from vortex_rs._transformers.cache import can_step, continue_conv, continue_scan
from vortex_rs._transformers.packing import masks_for_mixer, unpack
from vortex_rs.mamba._interface import SequenceMasks, project_delta, step_scan
from vortex_rs.torch import _fused_decode
from vortex_rs.torch._ops import SCAN, ScanInputs, unmasked
from vortex_rs.torch._submodules import is_plain_silu


def _mix(
    mixer: Any,
    hidden_states: Tensor,
    cache: Any = None,
    attention_mask: Tensor | None = None,
    **kwargs: Any,
) -> Any:
    cache, layer = kwargs.get("cache_params", cache), mixer.layer_idx
    attention_mask, kwargs = unpack(attention_mask, kwargs)
    masks = masks_for_mixer(kwargs, hidden_states, attention_mask)
    is_plain, is_zamba = isinstance(mixer, MambaMixer), isinstance(mixer, ZambaMambaMixer)
    if is_plain and (y := _fused_step(mixer, hidden_states, masks, cache)) is not None:
        return y
    both = mixer.in_proj(unmasked(hidden_states, masks.mask))
    x, z = (both[..., i::2].contiguous() for i in (0, 1)) if is_zamba else both.chunk(2, -1)
    silu, in_place = is_plain_silu(mixer.act), can_step(x, masks, cache, layer)
    u = continue_conv(mixer.conv1d, x, silu, masks, cache, layer, in_place)
    u = u if silu else mixer.act(u)
    inputs = (_scan_inputs_by_head if is_zamba else _scan_inputs)(mixer, u, z)
    if in_place:
        y = step_scan(inputs, cache.get_recurrent_state(layer))
    else:
        y = _scan(inputs, masks, mixer.A_log.shape, cache, layer)
    return mixer.out_proj(y.to(hidden_states.dtype))


def _fused_step(mixer: Any, x: Tensor, masks: SequenceMasks, cache: Any) -> Tensor | None:
    layer = mixer.layer_idx
    if not (_fused_decode.is_eligible(x, 3) and can_step(x, masks, cache, layer)):
        return None
    states = _fused_decode.States(cache.get_conv_state(layer), cache.get_recurrent_state(layer))
    y = _fused_decode.step(mixer, mixer.A_log, _fused_decode.MAMBA, x, states)
    if y is not None:
        cache.increase_count(layer, state_idx=0)
    return y


def _scan_inputs(mixer: Any, u: Tensor, z: Tensor) -> ScanInputs:
    n = mixer.ssm_state_size
    low_rank, B, C = mixer.x_proj(u).split([mixer.time_step_rank, n, n], -1)
    if not isinstance(mixer, MambaMixer):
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
    """`shape` is that of one sequence's state in the cache."""

    def scan(steps: slice, state: Tensor | None) -> tuple[Tensor, Tensor]:
        series = {name: getattr(x, name)[:, steps] for name in ("u", "delta", "B", "C", "z")}
        state = None if state is None else state.flatten(1, -2)
        y, state = SCAN(x._replace(initial_state=state, **series, **masks.at(steps)._asdict()))
        return y, state.view(state.shape[0], *shape)

    return continue_scan(scan, x.u.shape[1], cache, layer)


_forward = force_accelerate_hooks(["conv1d", "dt_proj"])(_mix)


# They keep the originals' names, by which transformers and its tools pick layers out.
class MambaMixer(modeling_mamba.MambaMixer):
    forward = _forward


class FalconMambaMixer(modeling_falcon_mamba.FalconMambaMixer):
    forward = _forward


class JambaMambaMixer(modeling_jamba.JambaMambaMixer):
    forward = _forward


class ZambaMambaMixer(modeling_zamba.ZambaMambaMixer):
    forward = force_accelerate_hooks("conv1d")(_mix)


FASTER: dict[type[Any], type[nn.Module]] = {
    kind.__bases__[0]: kind
    for kind in (MambaMixer, FalconMambaMixer, JambaMambaMixer, ZambaMambaMixer)
}
