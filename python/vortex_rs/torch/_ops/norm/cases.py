"""Inputs on which a wrong norm gives a visibly wrong result.

The rows differ in magnitude, so that `eps` matters to the small ones.
"""

from collections.abc import Iterator

import torch

from vortex_rs.torch._ops.framework.cases import (
    Arguments,
    ParitySpec,
    reversed_axes,
)
from vortex_rs.torch._ops.norm import NORM


def draw(
    shape: tuple[int, int, int] = (67, 3, 75), dtype: torch.dtype = torch.float32
) -> Arguments:
    generator = torch.Generator().manual_seed(0)
    x, z, weight = torch.randn(3, *shape, generator=generator, device="cpu")
    x = x * torch.logspace(-1, 1, shape[0], device="cpu")[:, None, None]
    return {"x": x.to(dtype), "weight": weight[0].to(dtype), "z": z.to(dtype), "eps": 0.01}


def cases() -> Iterator[tuple[str, Arguments]]:
    full = draw()
    yield "bare", {name: full[name] for name in ("x", "weight")}
    yield "gate first", full
    yield "gate last", full | {"norm_before_gate": True}
    yield "strides", reversed_axes(full)
    yield "bfloat16", draw(dtype=torch.bfloat16)


def example(batch: int = 3, groups: int = 2, size: int = 5) -> Arguments:
    return draw((batch, groups, size))


SPECS = {
    "norm": ParitySpec(
        operator=NORM,
        cases=cases,
        example=example,
        large={"batch": 531, "size": 300},
        batch_axis="batch",
    )
}
