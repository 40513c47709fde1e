"""An embedding whose gradient is cheap to make on a CPU.

That gradient is as large as the table, and almost all zeros. torch writes each zero, and so faults
in every page, which can take a tenth of a training step. NumPy's zeros are pages that the operating
system maps only when they are written.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from vortex_rs.torch import _linear
from vortex_rs.torch._ops import (
    can_bypass_dispatcher,
    has_saved_tensor_hooks,
    is_hooked,
    is_plain_gradient,
)


def embed(module: Any, ids: Tensor) -> Any:
    """`module(ids)`. A module with an adapter, a hook or an unusual option is always called."""
    if not torch.is_grad_enabled() or type(module) is not nn.Embedding or is_hooked(module):
        return module(ids)
    weight = module.weight
    is_usual = module.max_norm is None and not (module.sparse or module.scale_grad_by_freq)
    is_trained = weight.requires_grad and _linear.may_be_ours(weight)
    if not (is_usual and is_trained and _linear.takes([weight], weight)):
        return module(ids)
    if not isinstance(ids, Tensor) or not can_bypass_dispatcher([ids]) or has_saved_tensor_hooks():
        return module(ids)
    return _Embedding.apply(weight, ids, module.padding_idx)


class _Embedding(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, ids: Tensor, padding: int | None) -> Tensor:
        ctx.save_for_backward(ids)
        ctx.count, ctx.padding = len(weight), -1 if padding is None else padding % len(weight)
        # torch's result is a view, which autograd would not let the caller change in place.
        return functional.embedding(ids, weight).detach()

    @staticmethod
    def backward(ctx: Any, grad_y: Tensor) -> Any:
        (ids,), width = ctx.saved_tensors, grad_y.shape[-1]
        if not is_plain_gradient(grad_y):
            by_torch = torch.ops.aten.embedding_dense_backward
            return by_torch(grad_y, ids, ctx.count, ctx.padding, False), None, None
        zeros = np.zeros((ctx.count, width * grad_y.itemsize), np.uint8)
        grad = torch.from_numpy(zeros).view(grad_y.dtype)
        grad.index_add_(0, ids.flatten(), grad_y.reshape(-1, width))
        if ctx.padding >= 0:
            grad[ctx.padding] = 0
        return grad, None, None
