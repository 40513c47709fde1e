import torch

from tests.torch.ops.toy import POOL, TRACK
from vortex_rs.torch._ops.framework.cases import ParitySpec


def draw(**shapes):
    generator = torch.Generator().manual_seed(0)
    return {name: torch.randn(shape, generator=generator) for name, shape in shapes.items()}


def example(rows=2, ticks=3):
    floats = draw(probe=(rows, ticks, 4), payload=(rows, ticks, 5), gain=(5,))
    return floats | {"counted": torch.arange(rows * ticks).view(rows, ticks) != 1, "factor": 0.5}


def step_example(rows=3):
    return draw(**dict.fromkeys(["sample", "low", "high"], (rows, 4)))


SPECS = {
    "toy_pool": ParitySpec(
        operator=POOL,
        cases=lambda: [("small", example())],
        example=example,
        large={},
        batch_axis="rows",
        channel_axis="outer",
        time_axis="ticks",
    ),
    "toy_track": ParitySpec(
        operator=TRACK,
        cases=lambda: [("small", step_example())],
        example=step_example,
        large={},
        batch_axis="rows",
    ),
}
