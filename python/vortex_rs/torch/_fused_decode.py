"""Decodes one token through a whole Mamba-1 style layer in a single native call.

At a small batch, reading a layer's weights evicts Python's and torch's code from the CPU's cache.
The Python between the four matrix products would then take about as long as the products. The fused
call skips the submodules' `forward`, so it is used only when no gradient, hook, adapter, torch mode
or autocast is active. For the same reason it is not registered as a torch operator.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from vortex_rs import _native
from vortex_rs._core.threads import threads_for
from vortex_rs.torch import _backends
from vortex_rs.torch._ops import can_bypass_dispatcher, has_function_mode, is_hooked
from vortex_rs.torch._submodules import is_plain_conv, is_plain_silu

# For a larger batch, torch's matrix products are faster.
MAX_BATCH = 16
_PROJECTIONS = ("in_proj", "x_proj", "dt_proj", "out_proj")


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


class _Inputs(NamedTuple):
    x: Tensor
    y: Tensor
    history: Tensor
    state: Tensor
    new_history: Tensor | None
    new_state: Tensor | None
    in_weight: Tensor
    in_bias: Tensor | None
    x_weight: Tensor
    x_bias: Tensor | None
    dt_weight: Tensor
    dt_bias: Tensor | None
    out_weight: Tensor
    out_bias: Tensor | None
    taps: Tensor
    conv_bias: Tensor | None
    A: Tensor
    D: Tensor
    A_is_log: bool
    scale_input: bool
    silu: bool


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


def step(
    layer: nn.Module, A: Tensor, options: LayerOptions, x: Tensor, states: States
) -> Tensor | None:
    """Returns the layer's output. If the fused call cannot be used, it returns None and changes
    nothing, and the caller must run the submodules.
    """
    children: dict[str, Any] = layer._modules
    weights: list[Any] = []
    for name in _PROJECTIONS:
        module = children.get(name)
        if type(module) is not nn.Linear or is_hooked(module):
            return None
        weights += (module.weight, module.bias)
    conv1d = children["conv1d"]
    if not is_plain_conv(conv1d) or (options.silu and not is_plain_silu(children.get("act"))):
        return None
    weights += (conv1d.weight, conv1d.bias, A, layer.D)
    if not can_bypass_dispatcher([each for each in (x, *states, *weights) if each is not None]):
        return None
    in_place = states[:2] if states.new_state is None else ()
    # The elements of a state that is not contiguous might share memory.
    if not all(each.is_contiguous() for each in in_place):
        return None
    y = x.new_empty(x.shape)
    inputs = _Inputs._make((x, y, *states, *weights, *options))
    if not _native.token_step(inputs, threads_for(is_torch=True)):
        return None
    torch.autograd.graph.increment_version(in_place)
    return y
