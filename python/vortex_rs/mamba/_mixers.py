"""transformers' Mamba mixers, computed by the kernels with channels last throughout.

They are subclasses, since transformers' own kernel hooks are shared by every model in a process.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.integrations.accelerate import force_accelerate_hooks
from transformers.models.falcon_mamba import modeling_falcon_mamba
from transformers.models.jamba import modeling_jamba
from transformers.models.mamba import modeling_mamba

from vortex_rs._warn import warn
from vortex_rs.mamba._cache import _exchange_history
from vortex_rs.torch._ops import (
    CONV,
    CONV_STEP,
    SCAN,
    SCAN_STEP,
    ConvInputs,
    ConvStepInputs,
    ScanInputs,
    ScanStepInputs,
)


@force_accelerate_hooks(["conv1d", "dt_proj"])
def _forward(
    mixer: Any,
    hidden_states: Tensor,
    cache: Any = None,
    attention_mask: Tensor | None = None,
    **kwargs: Any,
) -> Any:
    cache = kwargs.get("cache_params", cache)
    x, z = mixer.in_proj(_without_padding(hidden_states, attention_mask)).chunk(2, -1)
    in_place = _can_step(mixer, x, cache)
    u = _without_padding(_convolve(mixer, x, cache, in_place), attention_mask)
    n = mixer.ssm_state_size
    low_rank, B, C = mixer.x_proj(u).split([mixer.time_step_rank, n, n], -1)
    if not isinstance(mixer, MambaMixer):
        low_rank, B, C = mixer.dt_layernorm(low_rank), mixer.b_layernorm(B), mixer.c_layernorm(C)
    # An adapter or a quantised layer computes more than its weight says.
    if type(mixer.dt_proj) is not nn.Linear or hasattr(mixer.config, "_is_quantized"):
        delta, bias = mixer.dt_proj(low_rank), None
    else:
        delta, bias = functional.linear(low_rank, mixer.dt_proj.weight), mixer.dt_proj.bias
    A = -mixer.A_log.float().exp()
    inputs = ScanInputs(
        u,
        delta,
        A,
        B.unsqueeze(2),
        C.unsqueeze(2),
        mixer.D,
        z,
        delta_bias=bias,
        delta_softplus=True,
    )
    y = (_step if in_place else _scan)(inputs, cache, mixer.layer_idx)
    return mixer.out_proj(y.to(hidden_states.dtype))


def _without_padding(series: Tensor, mask: Tensor | None) -> Tensor:
    """transformers zeroes padding and does not skip it. Doing the same keeps every logit alike."""
    return series if mask is None else series * mask[..., None].to(series.dtype)


def _can_step(mixer: Any, x: Tensor, cache: Any) -> bool:
    """Whether this is one more token, for a cache whose old states nobody will want."""
    if cache is None or x.shape[1] != 1 or torch.is_grad_enabled():
        return False
    layer = mixer.layer_idx
    if cache.is_recording_past(layer):
        return False
    history, state = cache.get_conv_state(layer), cache.get_recurrent_state(layer)
    if history is None or state is None:
        return False
    fits = history.shape[:2] == x.shape[::2] and history.shape[2] >= mixer.conv_kernel_size - 1
    return bool(fits and history.device == state.device == x.device)


def _convolve(mixer: Any, x: Tensor, cache: Any, in_place: bool) -> Tensor:
    if not isinstance(mixer.conv1d, nn.Conv1d):
        kind = type(mixer.conv1d).__name__
        warn(f"conv1d is a {kind}, of which only the weight and bias are used; merge any adapter")
    taps, bias, layer = mixer.conv1d.weight.squeeze(1), mixer.conv1d.bias, mixer.layer_idx
    silu = mixer.activation in ("silu", "swish")
    if in_place:
        u = CONV_STEP(ConvStepInputs(x, cache.get_conv_state(layer), taps, bias, silu=silu))
        cache.increase_count(layer, state_idx=0)
    else:
        history = None if cache is None else _exchange_history(x, taps.shape[1], cache, layer)
        u = CONV(ConvInputs(x, taps, bias, initial_state=history, silu=silu)).y
    return u if silu else mixer.act(u)


def _step(x: ScanInputs, cache: Any, layer: int) -> Tensor:
    """The one step of the series serves as their one head."""
    inputs = ScanStepInputs(
        x=x.u,
        state=cache.get_recurrent_state(layer).unsqueeze(1),
        dt=x.delta,
        A=x.A[None],
        B=x.B.squeeze(1),
        C=x.C.squeeze(1),
        D=None if x.D is None else x.D[None],
        z=x.z,
        dt_bias=None if x.delta_bias is None else x.delta_bias[None],
        dt_softplus=True,
    )
    return SCAN_STEP(inputs)


def _scan(x: ScanInputs, cache: Any, layer: int) -> Tensor:
    if cache is None:
        return SCAN(x).y
    state, length = cache.get_recurrent_state(layer, state_idx=0), x.u.shape[1]
    if state is not None and torch.is_grad_enabled():
        state = state.clone()  # The cache is about to overwrite it.
    # Assisted generation may take back the last few tokens, and so wants the state before each.
    single = min(cache.get_recurrent_states_to_keep(layer), length)
    if not single or length == 1:
        y, state = SCAN(x._replace(initial_state=state))
        cache.update_recurrent_state(state, layer)
        return y
    sizes, ys, states = [length - single] * (single < length) + [1] * single, [], []
    parts = {name: getattr(x, name).split(sizes, 1) for name in ("u", "delta", "B", "C", "z")}
    for i in range(len(sizes)):
        y, state = SCAN(x._replace(initial_state=state, **{k: parts[k][i] for k in parts}))
        ys.append(y)
        states.append(state)
    cache.update_recurrent_state(states, layer)
    return torch.cat(ys, 1)


# They keep the originals' names, by which transformers and its tools pick layers out.
class MambaMixer(modeling_mamba.MambaMixer):
    forward = _forward


class FalconMambaMixer(modeling_falcon_mamba.FalconMambaMixer):
    forward = _forward


class JambaMambaMixer(modeling_jamba.JambaMambaMixer):
    forward = _forward


FASTER: dict[type[Any], type[nn.Module]] = {
    kind.__bases__[0]: kind for kind in (MambaMixer, FalconMambaMixer, JambaMambaMixer)
}
