"""The three functions of `causal_conv1d_cuda`, the compiled extension that forks call directly.

Their arguments changed from release to release, and their number tells which release a caller was
written for. From 1.5.1 on, the extension fills tensors that it is given, and `cpp_functions` has
the earlier form.
"""

from typing import Any

import torch
from torch import Tensor

from vortex_rs._core.shapes import expect_shape
from vortex_rs.mamba import _conv
from vortex_rs.mamba._documents import sequence_masks
from vortex_rs.torch._ops import CONV, ConvInputs, check_tensors

# The arguments after `bias`, or after `dout`, in each form.
_FORWARD = ("silu", "seq_idx silu", "seq_idx initial final silu", "seq_idx initial out final silu")
_BACKWARD = (
    "dx silu",
    "seq_idx dx silu",
    "seq_idx initial dfinal dx return_dinitial silu",
    "seq_idx initial dfinal dx dweight dbias dinitial silu",
)
_UPDATE = (
    "silu",
    "silu cache_seqlens",
    "silu cache_seqlens indices",
    "out silu cache_seqlens indices",
)


def _by_name(function: str, forms: tuple[str, ...], args: tuple[Any, ...]) -> dict[str, Any]:
    for names in map(str.split, forms):
        if len(names) == len(args):
            return dict(zip(names, args, strict=True))
    expected = "; or ".join(form.replace(" ", ", ") for form in forms)
    raise TypeError(f"{function} got {len(args)} further arguments; expected {expected}")


def _deliver(y: Tensor, given: dict[str, Any], name: str) -> Tensor:
    """Writes `y` to the caller's tensor of this name, if there is one."""
    target: Tensor | None = given.get(name)
    if target is not None and target.shape != y.shape:
        raise ValueError(f"{name} has shape {tuple(target.shape)}; expected {tuple(y.shape)}")
    return y if target is None else target.copy_(y)


@torch.no_grad()
def causal_conv1d_fwd(x: Tensor, weight: Tensor, bias: Tensor | None, *args: Any) -> Tensor | None:
    """y, laid out like `x`."""
    given = _by_name("causal_conv1d_fwd", _FORWARD, args)
    states = given.get("seq_idx"), given.get("initial"), True, given.get("final")
    y, _ = _conv.causal_conv1d_fn(x, weight, bias, *states, "silu" if given["silu"] else None)
    y = _deliver(y, given, "out")
    return None if "out" in given else y


def causal_conv1d_bwd(
    x: Tensor, weight: Tensor, bias: Tensor | None, dout: Tensor, *args: Any
) -> list[Tensor | None] | None:
    """The gradients of `x`, `weight` and `bias` and, from 1.2 on, of the initial states.

    It calls the backward kernel itself, since autograd is off inside a caller's custom operator.
    """
    given = _by_name("causal_conv1d_bwd", _BACKWARD, args)
    initial, dfinal = given.get("initial"), given.get("dfinal")
    check_tensors(
        {"x": x, "weight": weight, "dout": dout}, bias=bias, initial=initial, dfinal=dfinal
    )
    batch, dim, length, width = _conv.sizes(x, weight, bias)
    expect_shape("dout", dout, "batch dim length", batch, dim, length)
    for name, states in (("initial_states", initial), ("dfinal_states", dfinal)):
        expect_shape(name, states, "batch dim width-1", batch, dim, width - 1)
    if initial is None and (given.get("return_dinitial") or given.get("dinitial") is not None):
        initial = x.new_zeros(batch, dim, width - 1)
    masks = sequence_masks(given.get("seq_idx"), x.mT)
    inputs = ConvInputs(x.mT, weight, bias, initial, *masks, silu=bool(given["silu"]))
    dx, dweight, dbias, dinitial = CONV.gradients(inputs, dout.mT, dfinal)
    assert dx is not None
    dx = _deliver(dx.mT, given, "dx")
    if "dweight" not in given:
        later = [dinitial if given["return_dinitial"] else None] if "dfinal" in given else []
        return [dx, dweight, dbias, *later]
    # The original adds to these two, which its callers have zeroed.
    for name, gradient in (("dweight", dweight), ("dbias", dbias)):
        if gradient is not None:
            given[name].add_(gradient)
    if dinitial is not None:
        _deliver(dinitial, given, "dinitial")
    return None


@torch.no_grad()
def causal_conv1d_update(
    x: Tensor, conv_state: Tensor, weight: Tensor, bias: Tensor | None, *args: Any
) -> Tensor | None:
    """y, like `x`. It updates `conv_state` in place."""
    given = _by_name("causal_conv1d_update", _UPDATE, args)
    options = "silu" if given["silu"] else None, given.get("cache_seqlens"), given.get("indices")
    y = _deliver(_conv.causal_conv1d_update(x, conv_state, weight, bias, *options), given, "out")
    return None if "out" in given else y
