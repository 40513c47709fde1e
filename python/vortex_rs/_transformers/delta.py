"""Our functions for the kernel hooks of transformers' Gated DeltaNet and Kimi Delta Attention.

transformers' own `forward` still runs. It calls the chunked hook on most of a call's steps. For
assisted generation, it then calls the recurrent hook on each of the last few.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from vortex_rs._core.shapes import expect_shape
from vortex_rs._transformers import conv, norms
from vortex_rs._transformers.boundaries import document_bounds
from vortex_rs._transformers.cache import can_step, decode
from vortex_rs._transformers.hooks import Replacement, is_kernelized
from vortex_rs._transformers.packing import masks_for_mixer
from vortex_rs.mamba._interface import SILU, SequenceMasks, require
from vortex_rs.torch import _fused_decode, delta_rule
from vortex_rs.torch._ops import DELTA_STEP, DeltaStepInputs, unmasked

# The keyword under which `call_mixer` passes a `_MixerCall` to the hooks.
_CALL_KWARG = "vortex_rs_call"

Results = tuple[Tensor, Tensor | None]


class _MixerCall:
    """What the hooks share within one call of a mixer.

    Attributes:
        in_place: Whether the step operator may update the cache's own state.
    """

    def __init__(self, masks: SequenceMasks, in_place: bool = False) -> None:
        self.masks, self.in_place, self._step = masks, in_place, 0

    def next_masks(self, length: int) -> SequenceMasks:
        """The masks of the next `length` steps."""
        self._step += length
        return self.masks.at(slice(self._step - length, self._step))


class Layout(NamedTuple):
    """The names of a Gated DeltaNet's submodules, as `_fused_decode.delta_net` takes them."""

    projections: tuple[str, ...]
    norm: str

    def step(self, mixer: Any, x: Tensor, states: _fused_decode.States) -> Tensor | None:
        norm = norms.for_fused_step(mixer._modules.get(self.norm))
        if norm is None or mixer.activation not in SILU or is_kernelized(mixer, _ALL_HOOKS):
            return None
        max_beta = 2.0 if vars(mixer).get("allow_neg_eigval") else 1.0
        sizes = self.projections, mixer.num_k_heads, max_beta
        return _fused_decode.delta_net(mixer, *sizes, norm, x, states)


QWEN3_5 = Layout(("in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a", "out_proj"), "norm")
OLMO = Layout(("q_proj", "k_proj", "v_proj", "g_proj", "b_proj", "a_proj", "o_proj"), "o_norm")


def call_mixer(
    forward: Callable[..., Any], mixer: Any, kwargs: dict[str, Any], *, layout: Layout | None = None
) -> Any:
    """Calls transformers' `forward`, adding what its hooks need. With a `layout`, a native call can
    replace it for one token.
    """
    x, cache = kwargs["hidden_states"], kwargs.get("cache", kwargs.get("cache_params"))
    masks = conv.add_masks(kwargs, x, kwargs.get("attention_mask"))
    if layout is not None and (y := decode(layout.step, mixer, x, masks, cache)) is not None:
        return y
    # The masks say what it said, and Gated DeltaNet passes its hooks an argument of this name.
    kwargs.pop("cu_seqlens", None)
    if torch.compiler.is_compiling() and is_kernelized(mixer, _RULE_HOOKS):
        _refuse_masks(masks)
    kwargs[_CALL_KWARG] = _MixerCall(masks, can_step(x, masks, cache, mixer.layer_idx))
    return forward(mixer, **kwargs)


def _refuse_masks(masks: SequenceMasks) -> None:
    """Compiled code calls a kernel from `kernelize` directly, so we cannot give it the masks."""
    message = (
        "a compiled model with kernels from kernelize can neither keep documents apart nor skip "
        "padding; give each document its own row, padded on the left, or do not compile it"
    )
    if masks.reset is not None:
        require(~masks.reset, message)
    if masks.mask is not None:
        require(masks.mask.int().diff() >= 0, message)


def _call_in(kwargs: dict[str, Any], value: Tensor) -> _MixerCall:
    if (call := kwargs.get(_CALL_KWARG)) is not None:
        return call  # type: ignore[no-any-return]
    # A user's subclass has replaced the mixer's whole `forward`.
    masks = masks_for_mixer(kwargs, value)
    if any(each is not None and each.shape != value.shape[:2] for each in masks):
        raise ValueError(
            "a subclass of the mixer splits its steps, so their documents and padding are unknown; "
            "let its forward call that of transformers"
        )
    return _MixerCall(masks)


def chunked(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    chunk_size: int = 64,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    **kwargs: Any,
) -> Results:
    call, state = _call_in(kwargs, value), initial_state
    if call.in_place and state is not None:
        return _step(query, key, value, g, beta, state, use_qk_l2norm_in_kernel), state
    if state is not None and torch.is_grad_enabled():
        state = state.clone()  # The cache is about to overwrite it.
    masks = call.next_masks(value.shape[1])._asdict()
    y, state = delta_rule(
        query,
        key,
        value,
        g,
        beta,
        normalize_qk=use_qk_l2norm_in_kernel,
        initial_state=state,
        **masks,
    )
    return y, state if output_final_state else None


def recurrent(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    **kwargs: Any,
) -> Results:
    options = (initial_state, output_final_state, use_qk_l2norm_in_kernel)
    return chunked(query, key, value, g, beta, 1, *options, **kwargs)


def _step(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, state: Tensor, normalize_qk: bool
) -> Tensor:
    (batch, _, heads, value_dim), key_dim = v.shape, q.shape[3]
    axes = "batch heads key_dim value_dim"
    expect_shape("the cached state", state, axes, batch, heads, key_dim, value_dim)
    decays = g[:, 0] if g.ndim == 4 else g.mT
    inputs = (q[:, 0], k[:, 0], v[:, 0], state, decays, beta[:, 0])
    return DELTA_STEP(DeltaStepInputs(*inputs, key_dim**-0.5, normalize_qk))[:, None]


def _needs_ours(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """flash-linear-attention takes packed documents only in one row, and has a state for each."""
    value = args[2]
    if _call_in(kwargs, value).masks.reset is None:
        return False
    has_state = kwargs.get("initial_state") is not None or kwargs.get("output_final_state")
    return bool(has_state or value.shape[0] > 1 or torch.compiler.is_compiling())


def _for_others(args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """With a g and a beta of 0, padding leaves the state as it is in any kernel."""
    reset, mask = _call_in(kwargs, args[2]).next_masks(args[2].shape[1])
    return {name: value for name, value in kwargs.items() if name != _CALL_KWARG} | {
        "g": unmasked(kwargs["g"], mask),
        "beta": unmasked(kwargs["beta"], mask),
        "cu_seqlens": None if reset is None else document_bounds(reset).long(),
    }


def _hooks(**functions: Callable[..., Results]) -> dict[str, Replacement]:
    return conv.HOOKS | {
        name: Replacement(function, _needs_ours, package="fla", for_others=_for_others)
        for name, function in functions.items()
    }


GATED_DELTA_NET_HOOKS = _hooks(
    chunk_gated_delta_rule=chunked, fused_recurrent_gated_delta_rule=recurrent
)
KDA_HOOKS = _hooks(chunk_kda=chunked, fused_recurrent_kda=recurrent)
_ALL_HOOKS = {
    name for key, each in GATED_DELTA_NET_HOOKS.items() for name in (key, *each.inner_hooks)
}
_RULE_HOOKS = tuple(name for name in GATED_DELTA_NET_HOOKS | KDA_HOOKS if name not in conv.HOOKS)
