"""Inputs on which a wrong convolution gives a visibly wrong result."""

from collections.abc import Iterator

import torch

from vortex_rs.torch._ops.conv import CONV, CONV_STEP
from vortex_rs.torch._ops.framework.cases import (
    SHAPE,
    Arguments,
    ParitySpec,
    example_indices,
    example_masks,
    reset_and_mask,
    reversed_axes,
    with_padding,
)


def draw(
    shape: tuple[int, int, int] = SHAPE, width: int = 4, dtype: torch.dtype = torch.float32
) -> Arguments:
    generator, (batch, _, dim) = torch.Generator().manual_seed(0), shape
    sizes = {"x": shape, "weight": (dim, width), "bias": (dim,)}
    sizes["initial_state"] = (batch, dim, width - 1)
    return {
        name: torch.randn(size, generator=generator, device="cpu").to(dtype)
        for name, size in sizes.items()
    } | {"silu": True}


def draw_step(
    shape: tuple[int, int, int] = (3, 2, 19),
    slots: int = 3,
    kept: int = 4,
    dtype: torch.dtype = torch.float32,
) -> Arguments:
    arguments = draw(shape, dtype=dtype)
    del arguments["initial_state"]
    return arguments | {"conv_state": draw((slots, 1, shape[2]), kept + 1, dtype)["initial_state"]}


def cases() -> Iterator[tuple[str, Arguments]]:
    full, (reset, mask) = draw(), reset_and_mask()
    yield "bare", {"x": full["x"], "weight": full["weight"]}
    yield "all options", with_padding(CONV, full, mask=mask) | {"reset": reset}
    yield "strides", reversed_axes(draw(width=3))
    yield "bfloat16", draw(dtype=torch.bfloat16)


def step_cases() -> Iterator[tuple[str, Arguments]]:
    indices, starts = torch.tensor([[4, -1, 1], [9, 0, 3]], device="cpu")
    yield "one step", draw_step((3, 1, 19), kept=3)
    yield "past the state", reversed_axes(draw_step((3, 6, 19)))
    yield "slots", draw_step(slots=5, dtype=torch.bfloat16) | {"conv_state_indices": indices}
    yield "ring", draw_step(kept=5) | {"cache_seqlens": starts}


def example(batch: int = 2, length: int = 3, dim: int = 4) -> Arguments:
    return draw((batch, length, dim)) | example_masks(batch, length)


def step_example(batch: int = 3, slots: int = 5, dim: int = 3) -> Arguments:
    return draw_step((batch, 2, dim), slots) | {
        "cache_seqlens": torch.full((batch,), 6, device="cpu"),
        "conv_state_indices": example_indices(batch, slots),
    }


SPECS = {
    "conv": ParitySpec(
        operator=CONV,
        cases=cases,
        example=example,
        large={"length": 531, "dim": 300},
        batch_axis="batch",
        channel_axis="dim",
        time_axis="length",
    ),
    "conv_step": ParitySpec(
        operator=CONV_STEP,
        cases=step_cases,
        example=step_example,
        large={"dim": 4096},
        batch_axis="batch",
        channel_axis="dim",
        slot_indices="conv_state_indices",
    ),
}
