"""Stand-ins for the functions that transformers' Mamba-2 mixers call, with their parameters."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.activations import ACT2FN

from vortex_rs._scan_shapes import expect_shape
from vortex_rs.mamba._cache import can_step, continue_scan, convolve
from vortex_rs.mamba._packing import flags_in
from vortex_rs.mamba._parts import SILU, step_ssd
from vortex_rs.torch import ssd_scan


def convolution(
    conv1d: nn.Conv1d,
    hidden_states: Tensor,
    cache: Any,
    layer_idx: int,
    activation: str | None = None,
    state_idx: int = 0,
    **kwargs: Any,
) -> Tensor:
    if state_idx:
        raise ValueError(f"state_idx is {state_idx}, but a Mamba-2 mixer has one convolution")
    x, silu = hidden_states.mT, activation in SILU
    flags = flags_in(kwargs, x)
    u = convolve(conv1d, x, silu, flags, cache, layer_idx, can_step(x, flags, cache, layer_idx))
    return (u if silu or activation is None else ACT2FN[activation](u)).mT


def not_fused(*args: Any, **kwargs: Any) -> None:
    """Declines the whole layer, which would skip any adapter on `out_proj`. Without mamba_ssm
    transformers' own function declines too, but refuses `seq_idx` first.
    """


def scan(
    module: Any, hidden_states: Tensor, B: Tensor, C: Tensor, dt: Tensor, cache: Any, **kwargs: Any
) -> Tensor:
    flags, layer = flags_in(kwargs, hidden_states), module.layer_idx
    A = module.A_log.float().exp().neg()
    if can_step(hidden_states, flags, cache, layer):
        return _step(module, hidden_states, dt, A, B, C, cache.get_recurrent_state(layer))
    x = torch.unflatten(hidden_states, 2, (module.num_heads, module.head_dim))
    B, C = (torch.unflatten(each, 2, (module.n_groups, -1)) for each in (B, C))

    def over(steps: slice, state: Tensor | None, is_decoding: bool) -> tuple[Tensor, Tensor]:
        return ssd_scan(
            x[:, steps],
            dt[:, steps],
            A,
            B[:, steps],
            C[:, steps],
            module.D,
            dt_bias=module.dt_bias,
            dt_softplus=True,
            # Neither transformers' decoding step nor mamba_ssm's has a limit.
            dt_limit=(0.0, torch.inf) if is_decoding else module.time_step_limit,
            initial_state=state,
            **flags.at(steps)._asdict(),
        )

    return continue_scan(over, x.shape[1], cache, layer).flatten(2)


def _step(
    mixer: Any, x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, state: Tensor
) -> Tensor:
    batch, heads, head_dim, n = x.shape[0], mixer.num_heads, mixer.head_dim, mixer.ssm_state_size
    expect_shape("the cached state", state, "batch heads head_dim n", batch, heads, head_dim, n)
    return step_ssd(mixer, state, x, dt, A, B, C)
