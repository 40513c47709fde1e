"""Our functions for the kernel hooks of transformers' Mamba-2 mixers.

transformers' own `forward` still runs, and calls them with the parameters of its own functions.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from vortex_rs._core.shapes import expect_shape
from vortex_rs._transformers import conv, norms
from vortex_rs._transformers.cache import can_step, continue_scan, decode
from vortex_rs._transformers.hooks import Replacement, is_kernelized
from vortex_rs._transformers.packing import masks_for_mixer
from vortex_rs.mamba._interface import SILU, limits_dt, step_ssd
from vortex_rs.torch import _fused_decode, ssd_scan
from vortex_rs.torch._submodules import is_plain_silu


def call_mixer(
    forward: Callable[..., Any], mixer: Any, kwargs: dict[str, Any], *, can_fuse: bool = True
) -> Any:
    """Calls transformers' `forward`, adding the masks and `mixer.act` for its hooks.

    `can_fuse` says that `forward` is the usual one, which a native call can replace for one token.
    """
    x, cache = kwargs["hidden_states"], kwargs.get("cache", kwargs.get("cache_params"))
    masks = conv.add_masks(kwargs, x, kwargs.get("attention_mask"))
    if can_fuse and (y := decode(_fused_step, mixer, x, masks, cache)) is not None:
        return y
    if not is_plain_silu(mixer.act):
        # Not the module itself, which a device map would move if it found it among the arguments.
        kwargs[conv.ACTIVATION_KWARG] = mixer.act.__call__
    return forward(mixer, **kwargs)


def _fused_step(mixer: Any, x: Tensor, states: _fused_decode.States) -> Tensor | None:
    norm = norms.for_fused_step(mixer._modules.get("norm"))
    if norm is None or mixer.activation not in SILU or is_kernelized(mixer, _ALL_HOOKS):
        return None
    return _fused_decode.mamba2(mixer, mixer.n_groups, mixer.time_step_limit, norm, x, states)


def decline_fused_layer(*args: Any, **kwargs: Any) -> None:
    """Returns None, so that transformers does not run the whole layer in one kernel.

    That kernel is given bare weights and no mask, so it would skip adapters and forward hooks, and
    run the state through padding.
    """


def scan(
    module: Any, hidden_states: Tensor, B: Tensor, C: Tensor, dt: Tensor, cache: Any, **kwargs: Any
) -> Tensor:
    masks, layer = masks_for_mixer(kwargs, hidden_states), module.layer_idx
    A = module.A_log.float().exp().neg()
    if can_step(hidden_states, masks, cache, layer):
        return _step(module, hidden_states, dt, A, B, C, cache.get_recurrent_state(layer))
    x = torch.unflatten(hidden_states, 2, (module.num_heads, module.head_dim))
    B, C = (torch.unflatten(each, 2, (module.n_groups, -1)) for each in (B, C))

    def scan_steps(steps: slice, state: Tensor | None) -> tuple[Tensor, Tensor]:
        return ssd_scan(
            x[:, steps],
            dt[:, steps],
            A,
            B[:, steps],
            C[:, steps],
            module.D,
            dt_bias=module.dt_bias,
            dt_softplus=True,
            dt_limit=module.time_step_limit,
            initial_state=state,
            **masks.at(steps)._asdict(),
        )

    return continue_scan(scan_steps, x.shape[1], cache, layer).flatten(2)


def _step(
    mixer: Any, x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, state: Tensor
) -> Tensor:
    batch, heads, head_dim, n = x.shape[0], mixer.num_heads, mixer.head_dim, mixer.ssm_state_size
    expect_shape("the cached state", state, "batch heads head_dim n", batch, heads, head_dim, n)
    return step_ssd(mixer, state, x, dt, A, B, C, mixer.time_step_limit)


def _scan_needs_ours(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    mixer, hidden_states, cache = args[0], args[1], args[5]
    if conv.would_drop_masks(hidden_states, cache, kwargs):
        return True
    return cache is not None and limits_dt(mixer.time_step_limit)


HOOKS = conv.HOOKS | {
    "mamba2_scan_forward": Replacement(
        scan,
        _scan_needs_ours,
        package="mamba_ssm.ops.triton.ssd_combined",
        inner_hooks=("mamba_chunk_scan_combined", "selective_state_update"),
    ),
    "mamba_split_conv1d_scan_combined": Replacement(decline_fused_layer),
}
_ALL_HOOKS = {name for key, each in HOOKS.items() for name in (key, *each.inner_hooks)}
