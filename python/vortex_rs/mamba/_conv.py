"""The causal convolution, in the layouts of `causal_conv1d`."""

from typing import Any

import torch
from torch import Tensor

from vortex_rs._core import checks
from vortex_rs._core.shapes import expect_axes, expect_shape
from vortex_rs.mamba._documents import document_bounds, sequence_masks
from vortex_rs.torch._ops import (
    CONV,
    CONV_STEP,
    ConvInputs,
    ConvStepInputs,
    check_integers,
    check_tensors,
    refuse_repeats,
    without_gradient,
)

_NO_GRADIENT = (
    "causal_conv1d_update has no gradient; to train through a state, pass it as initial_states "
    "to causal_conv1d_fn"
)


def causal_conv1d_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    seq_idx: Tensor | None = None,
    initial_states: Tensor | None = None,
    return_final_states: bool = False,
    final_states_out: Tensor | None = None,
    activation: str | None = None,
) -> Any:
    """`causal_conv1d`'s function of this name, with gradients for every float tensor.

    Args:
        x: (batch, dim, length).
        weight: (dim, width), with the last tap on the newest step.
        bias: (dim,).
        seq_idx: (batch, length) integers. A change starts a new document, and a negative one marks
            padding, which gives 0.
        initial_states: (batch, dim, width − 1): the inputs before `x`, oldest first.
        final_states_out: Where to write the final states, which have that shape too.
        activation: None, "silu" or "swish".

    Returns:
        y, like `x`, or `(y, final_states)`.
    """
    # In causal_conv1d 1.0 the activation was the fourth argument, and in 1.1 the fifth.
    if activation is None and isinstance(seq_idx, str):
        seq_idx, activation = None, seq_idx
    if activation is None and isinstance(initial_states, str):
        initial_states, activation = None, initial_states
    states = {"initial_states": initial_states, "final_states_out": final_states_out}
    check_tensors({"x": x, "weight": weight}, bias=bias, **states)
    batch, dim, _, width = sizes(x, weight, bias)
    for name, each in states.items():
        expect_shape(name, each, "batch dim width-1", batch, dim, width - 1)
    reset, mask = sequence_masks(seq_idx, x.mT)
    if initial_states is not None and final_states_out is not None and torch.is_grad_enabled():
        # The two may be one tensor, and the backward pass needs its old values.
        initial_states = initial_states.clone()

    silu = _is_silu(activation)
    y, final = CONV(
        ConvInputs(x.mT, weight, bias, initial_states, reset=reset, mask=mask, silu=silu)
    )
    if not return_final_states:
        return y.mT
    return y.mT, final if final_states_out is None else final_states_out.copy_(final)


def causal_conv1d_update(
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    cache_seqlens: Tensor | None = None,
    conv_state_indices: Tensor | None = None,
) -> Tensor:
    """`causal_conv1d`'s function of this name: a few steps that update a state in place.

    It has no gradient, and a backward pass through it raises.

    Args:
        x: (batch, dim) or (batch, dim, length).
        conv_state: (batch, dim, state_len), with state_len ≥ width − 1: the last inputs, oldest
            first. It is updated.
        weight, bias, activation: As in `causal_conv1d_fn`.
        cache_seqlens: (batch,). Makes the state a ring buffer, into which `x` is written from this
            index on, modulo state_len.
        conv_state_indices: (batch,): the row of a larger `conv_state` for each sequence. A negative
            index marks padding, which changes no state and gives 0. No other may be repeated.

    Returns:
        y, like `x`.
    """
    check_tensors({"x": x, "conv_state": conv_state, "weight": weight}, bias=bias)
    series = x[..., None] if x.ndim == 2 else x
    batch, dim, _, width = sizes(series, weight, bias)
    expect_axes("conv_state", conv_state, "batch dim state_len")
    rows, kept = batch if conv_state_indices is None else len(conv_state), conv_state.shape[2]
    expect_shape("conv_state", conv_state, "batch dim state_len", rows, dim, kept)
    if kept < width - 1:
        raise ValueError(f"conv_state has state_len={kept}; expected at least width-1={width - 1}")
    check_integers("cache_seqlens", cache_seqlens, x, "batch", batch)
    check_integers("conv_state_indices", conv_state_indices, x, "batch", batch)
    refuse_repeats("conv_state_indices", conv_state_indices)
    inputs = ConvStepInputs(
        series.mT,
        conv_state,
        weight,
        bias,
        cache_seqlens=cache_seqlens,
        conv_state_indices=conv_state_indices,
        silu=_is_silu(activation),
    )
    with torch.no_grad():
        y = CONV_STEP(inputs)
    y = without_gradient(y, inputs, _NO_GRADIENT)
    return y[:, 0] if x.ndim == 2 else y.mT


def causal_conv1d_varlen_states(x: Tensor, cu_seqlens: Tensor, state_len: int) -> Tensor:
    """`causal_conv1d`'s function of this name: each packed document's last inputs.

    Args:
        x: (length, dim).
        cu_seqlens: (documents + 1,) integers: where each document starts, and the last one ends.

    Returns:
        (documents, dim, state_len), oldest first, with zeros before a shorter document.
    """
    check_tensors({"x": x})
    expect_axes("x", x, "length dim")
    document_bounds(cu_seqlens, x[None])
    state_len = checks.integer("state_len", state_len, 0)
    rows = cu_seqlens[1:, None] + torch.arange(-state_len, 0, device=x.device)
    is_inside = rows >= cu_seqlens[:-1, None]
    states = x.new_zeros(*rows.shape, x.shape[1])
    return states.index_put((is_inside,), x[rows[is_inside]]).mT


def sizes(x: Tensor, weight: Tensor, bias: Tensor | None) -> tuple[int, int, int, int]:
    expect_axes("x", x, "batch dim length")
    expect_axes("weight", weight, "dim width")
    (batch, dim, length), width = x.shape, weight.shape[1]
    expect_shape("weight", weight, "dim width", dim, width or 1)
    expect_shape("bias", bias, "dim", dim)
    return batch, dim, length, width


def _is_silu(activation: str | None) -> bool:
    if activation not in (None, "silu", "swish"):
        raise NotImplementedError(f"activation is {activation!r}; expected None, 'silu' or 'swish'")
    return activation is not None
