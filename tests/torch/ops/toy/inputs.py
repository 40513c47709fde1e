from typing import Annotated, NamedTuple

from torch import Tensor

from vortex_rs.torch._ops.framework.fields import BOOLS


class PoolInputs(NamedTuple):
    probe: Annotated[Tensor, "rows ticks inner"]
    counted: Annotated[Tensor, "rows ticks", BOOLS]
    payload: Annotated[Tensor, "rows ticks outer"]
    gain: Annotated[Tensor | None, "outer"] = None
    factor: float = 1.0


class PoolResults(NamedTuple):
    """There are three, and the first has the shape of no input."""

    pooled: Annotated[Tensor, "rows inner outer"]
    energy: Annotated[Tensor, "rows ticks"]
    total: Annotated[Tensor, "rows outer"]


class TrackInputs(NamedTuple):
    sample: Annotated[Tensor, "rows inner"]
    low: Annotated[Tensor, "rows inner"]
    high: Annotated[Tensor, "rows inner"]


class TrackResults(NamedTuple):
    """There are two states."""

    spread: Annotated[Tensor, "rows inner"]
    low: Annotated[Tensor, "rows inner"]
    high: Annotated[Tensor, "rows inner"]


def check(sizes):
    """Every size is allowed."""


def allocate(x):
    (rows, ticks, inner), outer = x.probe.shape, x.payload.shape[2]
    shapes = (rows, inner, outer), (rows, ticks), (rows, outer)
    return PoolResults(*map(x.probe.new_empty, shapes))


def allocate_step(x):
    return TrackResults(x.sample.new_empty(x.sample.shape), x.low, x.high)
