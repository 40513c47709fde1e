"""Linear layers by our own matrix products, on the processors where torch's are slower.

torch's products come from Intel's MKL. On AMD's processors that uses no AVX-512, and only one
thread for a single row. Where a processor has no instructions for half precision, torch's products
in it are several times slower than in float32.

Our products run only in plain eager code, so they are not registered as a torch operator.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from vortex_rs import _native
from vortex_rs._core.threads import threads_for
from vortex_rs.torch import _backends
from vortex_rs.torch._ops import (
    can_bypass_dispatcher,
    has_function_mode,
    has_saved_tensor_hooks,
    is_eager,
    is_hooked,
    is_plain_gradient,
    recycled,
    recycled_bytes,
)
from vortex_rs.torch._submodules import weights_of

_ON_AMD = {"avx512": (torch.float32,), "avx2": (torch.float32, torch.bfloat16, torch.float16)}
# For each instruction set, the dtypes whose products are ours on this processor.
DTYPES: dict[str, tuple[torch.dtype, ...]] = _ON_AMD if _native.amd_family() else {}
_IS_ZEN_3 = _native.amd_family() == 25 and "avx512" not in _native.available_isas()
# With more rows of float32 and no gradient, torch's product is as fast.
MOST_ROWS = 64 if _IS_ZEN_3 else math.inf
# With fewer weights, the Python here takes longer than the product saves.
FEWEST_WEIGHTS = 1 << 16


def project(module: Any, x: Tensor, backend: str = "auto") -> Any:
    """`module(x)`. A module with an adapter or a hook is always called."""
    is_wanted = backend in ("auto", "rust") and may_be_ours(x)
    if is_wanted and type(module) is nn.Linear and not is_hooked(module):
        y = _ours(x, *weights_of(module), backend)
        if y is not None:
            return y
    return module(x)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`functional.linear`."""
    y = _ours(x, weight, bias, "auto") if may_be_ours(x) else None
    return functional.linear(x, weight, bias) if y is None else y


def takes(tensors: list[Tensor], weight: Tensor, backend: str = "auto") -> bool:
    """Whether a layer with this weight, which is among `tensors`, may be computed our way."""
    if not is_eager(tensors) or has_function_mode() or not _suit_kernel(tensors):
        return False
    is_large = weight.ndim == 2 and weight.numel() >= FEWEST_WEIGHTS
    return is_large and _backends.choose(backend, weight) == "rust"


def may_be_ours(x: object) -> bool:
    """A cheap first test, of the processor and the dtype."""
    if torch.compiler.is_compiling() or not isinstance(x, Tensor):
        return False
    return x.is_cpu and x.dtype in DTYPES.get(_native.isa(), ())


def _ours(x: Tensor, weight: Tensor, bias: Tensor | None, backend: str) -> Any:
    """The result, or None if the call is left to torch, which also reports any bad argument."""
    tensors = [x, weight] if bias is None else [x, weight, bias]
    if not takes(tensors, weight, backend) or x.shape[-1:] != weight.shape[1:]:
        return None
    if bias is not None and bias.shape != weight.shape[:1]:
        return None
    if not (torch.is_grad_enabled() and any(each.requires_grad for each in tensors)):
        is_as_fast = x.dtype == torch.float32 and x.numel() > MOST_ROWS * x.shape[-1]
        return None if is_as_fast else _multiply(x, weight.T, bias)
    # Activation checkpointing needs a recomputed call to save the same tensors. If a hook is added
    # or removed in between, one of the two calls is the module's.
    if has_saved_tensor_hooks():
        return None
    return _Linear.apply(x, weight, bias)


def _suit_kernel(tensors: list[Tensor]) -> bool:
    dtype = tensors[0].dtype
    for each in tensors:
        if each.dtype != dtype or not each.is_cpu or each.layout != torch.strided:
            return False
        if each.is_nested or not each.numel():
            return False
    return True


def _multiply(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    """`left @ right + bias`. It is no view, so that the caller may change it in place."""
    depth, columns = right.shape
    out: Tensor = recycled(left.new_empty((*left.shape[:-1], columns), dtype=torch.float32))
    rows = left.reshape(-1, depth)
    _native.multiply(rows, right, bias, out.view(-1, columns), threads_for(is_torch=True))
    return out if left.dtype == torch.float32 else out.to(left.dtype)


def _weight_gradient(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right`, to which autograd can add a tied embedding's gradient in place.

    It does that only if nothing else has the storage, and a tensor that was given to a kernel
    shares its storage with a Python object. So the kernel fills an array.
    """
    rows, columns = left.shape[0], right.shape[1]
    out = recycled_bytes(4 * rows * columns).view(np.float32).reshape(rows, columns)
    _native.multiply(left, right, None, out, threads_for(is_torch=True))
    return torch.from_numpy(out).to(left.dtype)


def _in_backward(ours: Callable[[Tensor, Tensor], Tensor], left: Tensor, right: Tensor) -> Tensor:
    """A backward pass may itself be differentiated, batched or traced, which needs torch's."""
    is_ours = (
        is_plain_gradient(left) and can_bypass_dispatcher([right]) and _suit_kernel([left, right])
    )
    return ours(left, right) if is_ours else left @ right


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        of_x, of_weight, _ = ctx.needs_input_grad
        ctx.save_for_backward(x if of_weight else None, weight if of_x else None)
        return _multiply(x, weight.T, bias)

    @staticmethod
    def backward(ctx: Any, grad_y: Tensor) -> Any:
        (x, weight), (of_x, of_weight, of_bias) = ctx.saved_tensors, ctx.needs_input_grad
        rows = grad_y.reshape(-1, grad_y.shape[-1])
        return (
            _in_backward(_multiply, grad_y, weight) if of_x else None,
            _in_backward(_weight_gradient, rows.T, x.reshape(-1, x.shape[-1]))
            if of_weight
            else None,
            rows.sum(0) if of_bias else None,
        )
