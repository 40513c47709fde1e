"""Decodes one token through a whole layer in a single native call.

At a small batch, reading a layer's weights evicts Python's and torch's code from the CPU's cache.
The Python between the matrix products would then take about as long as the products. The fused
call skips the submodules' `forward`, so it is used only when no gradient, hook, adapter, torch mode
or autocast is active. For the same reason it is not registered as a torch operator.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from vortex_rs import _native
from vortex_rs._core.threads import threads_for
from vortex_rs.torch import _backends
from vortex_rs.torch._ops import can_bypass_dispatcher, has_function_mode, is_hooked
from vortex_rs.torch._submodules import is_plain_conv, is_plain_silu, weights_of

# For a larger batch, torch's matrix products are faster.
MAX_BATCH = 16
# A weight, and perhaps a bias.
Weights = tuple[Tensor, Tensor | None]


class LayerOptions(NamedTuple):
    """The ways in which `VortexSSM` and Mamba differ."""

    A_is_log: bool
    scale_input: bool
    silu: bool


MAMBA = LayerOptions(A_is_log=True, scale_input=True, silu=True)


class States(NamedTuple):
    history: Tensor
    state: Tensor
    # Where to write the new states. If these are None, the two above are updated in place.
    new_history: Tensor | None = None
    new_state: Tensor | None = None


class Norm(NamedTuple):
    """A gated RMS norm."""

    weight: Tensor
    size: int
    eps: float
    norm_before_gate: bool


# The extension reads these four by their fields' names.
class _Token(NamedTuple):
    x: Tensor
    y: Tensor
    history: Tensor
    state: Tensor
    new_history: Tensor | None
    new_state: Tensor | None
    conv1d: Weights
    silu: bool
    out_proj: Weights


class _Mamba(NamedTuple):
    in_proj: Weights
    x_proj: Weights
    dt_proj: Weights
    A: Tensor
    D: Tensor
    A_is_log: bool
    scale_input: bool


class _Mamba2(NamedTuple):
    in_proj: Weights
    A_log: Tensor
    dt_bias: Tensor
    D: Tensor
    dt_limit: tuple[float, ...]
    groups: int
    norm_weight: Tensor
    norm_size: int
    eps: float
    norm_before_gate: bool


class _DeltaNet(NamedTuple):
    in_projs: list[Weights]
    A_log: Tensor
    dt_bias: Tensor
    key_heads: int
    max_beta: float
    norm_weight: Tensor
    eps: float


def is_eligible(x: object, axes: int, backend: str = "auto") -> bool:
    """A cheap test of whether `step` is worth trying. `x` should be (batch, d_model) if `axes` is
    2, and (batch, 1, d_model) if it is 3.
    """
    if torch.is_grad_enabled() or torch.compiler.is_compiling() or type(x) is not Tensor:
        return False
    if x.ndim != axes or x.is_nested or not x.is_cpu or has_function_mode():
        return False
    is_small = x.shape[0] <= MAX_BATCH and (axes == 2 or x.shape[1] == 1)
    return is_small and _backends.choose(backend, x) == "rust"


def mamba(layer: Any, A: Tensor, options: LayerOptions, x: Tensor, states: States) -> Tensor | None:
    """Returns the layer's output. If the fused call cannot be used, it returns None and changes
    nothing, and the caller must run the submodules. So do the next two functions.
    """
    found = _weights(layer, ("in_proj", "x_proj", "dt_proj", "out_proj"))
    if found is None or (options.silu and not is_plain_silu(layer._modules.get("act"))):
        return None
    own = _Mamba(found[0], found[1], found[2], A, layer.D, options.A_is_log, options.scale_input)
    return _step(_native.mamba_token, own, found, layer, x, states, options.silu)


def mamba2(
    layer: Any, groups: int, dt_limit: Sequence[float], norm: Norm, x: Tensor, states: States
) -> Tensor | None:
    found = _weights(layer, ("in_proj", "out_proj"))
    if found is None or not is_plain_silu(layer._modules.get("act")):
        return None
    own = _Mamba2(found[0], layer.A_log, layer.dt_bias, layer.D, tuple(dt_limit), groups, *norm)
    return _step(_native.mamba2_token, own, found, layer, x, states, silu=True)


def delta_net(
    layer: Any,
    projections: tuple[str, ...],
    key_heads: int,
    max_beta: float,
    norm: Norm,
    x: Tensor,
    states: States,
) -> Tensor | None:
    """`projections` name the linear layers for q, k, v, the gate, beta and the decay, which may be
    fewer than six, and then the last one. The convolution's activation must be SiLU.
    """
    found = _weights(layer, projections)
    if found is None or not norm.norm_before_gate or norm.size != norm.weight.numel():
        return None
    own = _DeltaNet(
        found[:-1], layer.A_log, layer.dt_bias, key_heads, max_beta, norm.weight, norm.eps
    )
    return _step(_native.delta_token, own, found, layer, x, states, silu=True)


def _weights(layer: nn.Module, names: tuple[str, ...]) -> list[Weights] | None:
    """Those of these linear layers, or None unless each is plain."""
    found = []
    for name in names:
        module: Any = layer._modules.get(name)
        if type(module) is not nn.Linear or is_hooked(module):
            return None
        found.append(weights_of(module))
    return found


def _step(
    native: Callable[..., bool],
    own: tuple[Any, ...],
    linears: list[Weights],
    layer: nn.Module,
    x: Tensor,
    states: States,
    silu: bool,
) -> Tensor | None:
    """`own` is what only this kind of layer has. The last of `linears` gives the output."""
    conv1d: Any = layer._modules.get("conv1d")
    if not is_plain_conv(conv1d):
        return None
    taps = weights_of(conv1d)
    tensors = [
        each for group in ((x,), states, taps, *linears) for each in group if each is not None
    ]
    if not can_bypass_dispatcher(tensors + [each for each in own if isinstance(each, Tensor)]):
        return None
    in_place = states[:2] if states.new_state is None else ()
    # The elements of a state that is not contiguous might share memory.
    if in_place and not (states.history.is_contiguous() and states.state.is_contiguous()):
        return None
    y = x.new_empty(x.shape)
    token = _Token(x, y, *states, taps, silu, linears[-1])
    if not native(token, own, threads_for(is_torch=True)):
        return None
    torch.autograd.graph.increment_version(in_place)
    return y
