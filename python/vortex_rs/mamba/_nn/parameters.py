"""Sizes and initial values of the parameters that the layers share."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from vortex_rs._core import checks


def inner_width(d_model: int, expand: float) -> int:
    width = int(checks.finite("expand", expand, 0, above=True) * d_model)
    return checks.integer("expand · d_model", width, 1)


def divisor(name: str, value: int, total: int, of: str) -> int:
    if total % checks.integer(name, value, 1):
        raise ValueError(f"{name} is {value}, which does not divide {of}, {total}")
    return int(value)


def depthwise(channels: int, width: int, bias: bool, **factory_kwargs: Any) -> nn.Conv1d:
    return nn.Conv1d(
        channels, channels, width, padding=width - 1, groups=channels, bias=bias, **factory_kwargs
    )


def draw_dt_bias(
    count: int, dt_min: float, dt_max: float, floor: float, **factory_kwargs: Any
) -> Tensor:
    """Values whose softplus is log-uniform between the limits, and at least `floor`."""
    low = math.log(checks.finite("dt_min", dt_min, 0, above=True))
    high = math.log(checks.finite("dt_max", dt_max, 0, above=True))
    floor = checks.finite("dt_init_floor", floor)
    dt = (torch.rand(count, **factory_kwargs) * (high - low) + low).exp().clamp(min=floor)
    return dt + dt.neg().expm1().neg().log()


def without_weight_decay(values: Tensor) -> nn.Parameter:
    """A parameter with the attribute by which training scripts leave it out of weight decay."""
    parameter = nn.Parameter(values)
    vars(parameter)["_no_weight_decay"] = True
    return parameter
