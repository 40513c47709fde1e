"""The gated delta rule on tensors."""

import math
import numbers

from torch import Tensor

from vortex_rs._core.shapes import expect_axes, expect_shape
from vortex_rs.torch._ops import DELTA, DeltaInputs, check_delta_sizes, check_tensors


def delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None = None,
    beta: Tensor | None = None,
    *,
    scale: float | None = None,
    normalize_qk: bool = False,
    initial_state: Tensor | None = None,
    reset: Tensor | None = None,
    mask: Tensor | None = None,
    backend: str = "auto",
) -> tuple[Tensor, Tensor]:
    """The gated delta rule, with gradients for every tensor of floats. For each head and step:

        q, k = each / sqrt(Σ each² + 1e-6)      only if normalize_qk
        S = diag(exp(g)) · S
        S = S + k ⊗ (beta · (v − Sᵀk))
        y = scale · Sᵀq

    Args:
        q, k: (batch, length, key_heads, key_dim), with key_dim up to 512. Adjacent heads share a
            key head.
        v: (batch, length, heads, value_dim), with value_dim up to 512.
        g: The log of the decay. (batch, length, heads) as in Gated DeltaNet, (batch, length, heads,
            key_dim) as in Kimi Delta Attention, or None for no decay.
        beta: (batch, length, heads); 1 by default.
        scale: 1 / sqrt(key_dim) by default.
        initial_state: (batch, heads, key_dim, value_dim); zeros by default.
        reset: bool (batch, length). True zeroes the state before that step.
        mask: bool (batch, length). False skips the step: the state stays and y is 0.
        backend: "rust" (CPU), "chunked" (matrix products in plain torch, on any device),
            "reference" (a loop), or "auto": the fastest, or `use_backend`'s choice.

    Returns:
        y, in the shape of `v` and the dtype of `q`, and the final state, (batch, heads, key_dim,
        value_dim) in float32, or float64 if `q` is.

    Raises:
        ValueError: If the g of some consecutive steps add up to more than 50, except in the
            reference.
    """
    optional = {"g": g, "beta": beta, "initial_state": initial_state, "reset": reset, "mask": mask}
    check_tensors({"q": q, "k": k, "v": v}, **optional)
    inputs = DeltaInputs(q, k, v, g, beta, initial_state, reset, mask)
    _check_shapes(inputs)
    inputs = inputs._replace(
        g=g[..., None] if g is not None and g.ndim == 3 else g,
        scale=q.shape[3] ** -0.5 if scale is None else _checked_scale(scale),
        normalize_qk=bool(normalize_qk),
    )
    y, final_state = DELTA(inputs, backend)
    return y, final_state


def _checked_scale(scale: object) -> float:
    if not isinstance(scale, numbers.Real):
        raise TypeError(f"scale is a {type(scale).__name__}; expected a number or None")
    if not -math.inf < float(scale) < math.inf:
        raise ValueError(f"scale is {scale}; expected a finite number")
    return float(scale)


def _check_shapes(x: DeltaInputs) -> None:
    keys, values = "batch length key_heads key_dim", "batch length heads value_dim"
    expect_axes("q", x.q, keys)
    expect_axes("v", x.v, values)
    (batch, length, key_heads, key_dim), (heads, value_dim) = x.q.shape, x.v.shape[2:]
    expect_shape("k", x.k, keys, *x.q.shape)
    expect_shape("v", x.v, values, batch, length, heads, value_dim)
    check_delta_sizes(
        {"heads": heads, "key_heads": key_heads, "key_dim": key_dim, "value_dim": value_dim}
    )
    if x.g is not None and x.g.ndim == 4:
        hint = " For one decay for each head, leave out the last axis."
        expect_shape(
            "g", x.g, "batch length heads key_dim", batch, length, heads, key_dim, hint=hint
        )
    else:
        expect_shape("g", x.g, "batch length heads", batch, length, heads)
    expect_shape("beta", x.beta, "batch length heads", batch, length, heads)
    state_axes = "batch heads key_dim value_dim"
    expect_shape("initial_state", x.initial_state, state_axes, batch, heads, key_dim, value_dim)
    for name, flags in (("reset", x.reset), ("mask", x.mask)):
        expect_shape(name, flags, "batch length", batch, length)
