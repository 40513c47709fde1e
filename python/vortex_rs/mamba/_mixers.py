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

from vortex_rs.torch import _dispatch
from vortex_rs.torch._tensors import ConvInputs, ScanInputs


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
    u = _without_padding(_convolve(mixer, x, cache), attention_mask)
    n = mixer.ssm_state_size
    low_rank, B, C = mixer.x_proj(u).split([mixer.time_step_rank, n, n], -1)
    if not isinstance(mixer, MambaMixer):
        low_rank, B, C = mixer.dt_layernorm(low_rank), mixer.b_layernorm(B), mixer.c_layernorm(C)
    if hasattr(mixer.config, "_is_quantized"):
        delta, bias = mixer.dt_proj(low_rank), None
    else:
        delta, bias = functional.linear(low_rank, mixer.dt_proj.weight), mixer.dt_proj.bias
    y = _scan(mixer, (u, delta, B.unsqueeze(2), C.unsqueeze(2), z), bias, cache)
    return mixer.out_proj(y.to(hidden_states.dtype))


def _without_padding(series: Tensor, mask: Tensor | None) -> Tensor:
    """transformers zeroes padding and does not skip it. Doing the same keeps every logit alike."""
    return series if mask is None else series * mask[..., None].to(series.dtype)


def _convolve(mixer: Any, x: Tensor, cache: Any) -> Tensor:
    taps, history = mixer.conv1d.weight.squeeze(1), None
    length, width = x.shape[1], taps.shape[1]
    if cache is not None:
        seen = cache.update_conv_state(x.mT, mixer.layer_idx, conv_kernel_size=width)
        if before := seen.shape[2] - length:
            history = seen[..., max(0, before - width + 1) : before]
            if before < width - 1:
                history = functional.pad(history, (width - 1 - before, 0))
    silu = mixer.activation in ("silu", "swish")
    u, _ = _dispatch.conv(ConvInputs(x, taps, mixer.conv1d.bias, history, None, None, silu), "auto")
    return u if silu else mixer.act(u)


def _scan(mixer: Any, series: tuple[Tensor, ...], bias: Tensor | None, cache: Any) -> Tensor:
    A, length = -mixer.A_log.float().exp(), series[0].shape[1]

    def run(series: tuple[Tensor, ...], state: Tensor | None) -> tuple[Tensor, Tensor]:
        u, delta, B, C, z = series
        inputs = ScanInputs(u, delta, A, B, C, mixer.D, z, bias, state, None, None, True, True)
        return _dispatch.scan(inputs, "auto")

    if cache is None:
        return run(series, None)[0]
    state = cache.get_recurrent_state(mixer.layer_idx, state_idx=0)
    if state is not None and torch.is_grad_enabled():
        state = state.clone()  # The cache is about to overwrite it.
    # Assisted generation may take back the last few tokens, and so wants the state before each.
    single = min(cache.get_recurrent_states_to_keep(mixer.layer_idx), length)
    if not single or length == 1:
        y, state = run(series, state)
        cache.update_recurrent_state(state, mixer.layer_idx)
        return y
    sizes, ys, states = [length - single] * (single < length) + [1] * single, [], []
    for part in zip(*(each.split(sizes, 1) for each in series), strict=True):
        y, state = run(part, state)
        ys.append(y)
        states.append(state)
    cache.update_recurrent_state(states, mixer.layer_idx)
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
