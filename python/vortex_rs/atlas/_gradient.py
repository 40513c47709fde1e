"""Connects a result that the kernels computed to torch's autograd.

This imports torch, so it is imported only when a user's tensor needs a gradient.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from vortex_rs._core import arrays
from vortex_rs._core.arrays import Array
from vortex_rs.atlas._model import Model
from vortex_rs.atlas._rows import Batch


class _Affine(torch.autograd.Function):
    """Attaches derivatives to `result`, which is already `x + columns @ slopes` plus a constant.

    `result` and `x` may be on any device. The others are on the CPU, since not every device has
    float64.
    """

    @staticmethod
    def forward(ctx: Any, result: Tensor, x: Tensor, columns: Tensor, slopes: Tensor) -> Tensor:
        ctx.slopes = slopes
        ctx.mark_dirty(result)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        of_columns = grad.cpu().double() @ ctx.slopes.T if ctx.needs_input_grad[2] else None
        return None, grad, of_columns, None

    @staticmethod
    def jvp(ctx: Any, result: Tensor, x: Tensor, columns: Tensor, _: Tensor) -> Tensor:
        return result.add_((x.cpu() + columns @ ctx.slopes).to(result))


def with_gradient(result: Tensor, x: Tensor, columns: Any, slopes: Array) -> Tensor:
    """Connects `result`, which is `x + columns @ slopes` plus a constant, to autograd.

    `columns` is (…, len(slopes)).
    """
    found: Tensor = _Affine.apply(result, x, _as_tensor(columns), torch.tensor(slopes))
    return found


def with_atlas_gradient(
    result: Tensor, x: Tensor, model: Model, batch: Batch, sign: float, **arguments: Any
) -> Tensor:
    """Connects `result`, which is `x` plus `sign` times the prediction, to autograd.

    `arguments` has the user's original `log_frequency` and `covariates`.
    """
    blocks, shape, rows = (
        model.blocks,
        x.shape[:-1],
        model.blocks.prefixes.others(batch, batch.real),
    )
    if len(sinks := np.flatnonzero(blocks.sinks.counts)):
        rows = rows.where(~np.isin(batch.require_positions("the sinks"), sinks))
    is_regressed = torch.ones(shape, dtype=torch.bool)
    if rows.flags is not None:
        is_regressed = torch.tensor(rows.flags).view(shape)

    def masked(name: str, width: int) -> Tensor:
        """The argument, with 0 on the rows where it is unused and may be NaN."""
        return _as_tensor(arguments[name]).reshape(*shape, width).where(is_regressed[..., None], 0)

    columns, slopes = [torch.empty(*shape, 0, dtype=torch.float64)], [model.slopes[:0]]
    spread, start = blocks.frequency.spread, blocks.position.width
    if batch.log_frequency is not None and spread is not None and spread.sd:
        s = (masked("log_frequency", 1).clamp(spread.low, spread.high) - spread.mean) / spread.sd
        columns += [s ** (power + 1) for power in range(blocks.frequency.width)]
        slopes.append(model.slopes[start:][: blocks.frequency.width])
    if blocks.covariates.width:
        columns.append(masked("covariates", blocks.covariates.width))
        slopes.append(model.slopes[start + blocks.frequency.width :])
    return with_gradient(result, x, torch.cat(columns, -1), sign * np.vstack(slopes))


def _as_tensor(value: Any) -> Tensor:
    if isinstance(value, Tensor):
        return value.cpu().double()
    return torch.from_numpy(arrays.numbers("z", value).astype(np.float64))
