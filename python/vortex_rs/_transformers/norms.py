"""Runs the RMS norms of transformers' recurrent families on our kernel, on a CPU.

The gated norms have no kernel hook, so each norm gets a subclass with another `forward`.
"""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers.activations import ACT2FN

from vortex_rs.mamba._interface import SILU
from vortex_rs.torch._fused_decode import Norm
from vortex_rs.torch._ops import NORM, NormInputs, is_hooked


def make_forward(base: Any, is_zero_centred: bool) -> Callable[..., Any]:
    """The `forward` for our subclass of the norm class `base`.

    A zero-centred norm multiplies by 1 + weight.
    """

    def forward(norm: Any, hidden_states: Tensor, gate: Tensor | None = None) -> Any:
        if _kernel_applies(norm, hidden_states, gate):
            weight = 1 + norm.weight.float() if is_zero_centred else norm.weight
            return _normalise(norm, hidden_states, weight, gate)
        return base.forward(norm, hidden_states, *([] if gate is None else [gate]))

    return forward


def computes_the_same(norm: nn.Module, base: type[Any], subclass: type[Any]) -> bool:
    """Whether the two classes agree on a fixed input, with the options of `norm`."""
    probe: Any = copy.copy(norm)
    try:
        ramp = torch.arange(1, probe.weight.numel() + 1, dtype=torch.float32, device="cpu")
        vars(probe)["_parameters"] = {"weight": ramp.cos()}
        x = (ramp.sin() * ramp / len(ramp))[None, None]
        gate = [x.flip(2) * 3] if base.__name__.endswith("Gated") else []
        return torch.allclose(
            subclass.forward(probe, x, *gate), base.forward(probe, x, *gate), 1e-4
        )
    except (AttributeError, TypeError):  # Another release of transformers has changed the class.
        return False


def _kernel_applies(norm: Any, x: Tensor, gate: Tensor | None) -> bool:
    weight = norm.weight
    if not (x.is_cpu and weight.is_cpu and type(weight) in (Tensor, nn.Parameter)):
        return False
    if gate is not None:
        return bool(gate.is_cpu and gate.shape == x.shape and weight.shape == x.shape[-1:])
    # A weight of a wider dtype widens transformers' result, where the kernel keeps the dtype of x.
    # A mixer narrows its gated norm's result again, but the callers of a plain norm may not.
    return bool(weight.shape == x.shape[-1:] and x.dtype in (weight.dtype, torch.float32))


def for_fused_step(norm: Any) -> Norm | None:
    """A gated norm's weight and options, or None if the module must be called."""
    if norm is None or type(norm).forward.__module__ != __name__:
        return None
    if is_hooked(norm) or vars(norm).get("activation") not in (None, *SILU):
        return None
    weight = norm.weight
    return Norm(weight, *_options(norm, weight.numel()))


def _options(norm: Any, dim: int) -> tuple[int, float, bool]:
    """The size of a group, epsilon, and whether the gate comes last."""
    options = vars(norm)
    size = options.get("group_size") or dim // options.get("n_groups", 1)
    eps = norm.variance_epsilon if "variance_epsilon" in options else norm.eps
    # The delta rule's norms name their gate's activation, and apply it last.
    return size, eps, options.get("norm_before_gate", options.get("activation") is not None)


def _normalise(norm: Any, x: Tensor, weight: Tensor, gate: Tensor | None) -> Tensor:
    dim = x.shape[-1]
    activation = vars(norm).get("activation")
    if gate is not None and activation not in (None, *SILU):
        gate = ACT2FN[activation](gate.float())
        return torch.mul(_normalise(norm, x, weight, None), gate).to(x.dtype)
    size, eps, gates_last = _options(norm, dim)
    shape, given = (dim // size, size), x.shape
    # Each view slows decoding, and one token in one group has the right shape already.
    if is_reshaped := given[1:] != shape:
        x, gate = x.reshape(-1, *shape), None if gate is None else gate.reshape(-1, *shape)
    y = NORM(NormInputs(x, weight.view(shape), gate, eps, gates_last)).y
    return y.view(given) if is_reshaped else y
