"""Inputs on which a wrong scan gives a visibly wrong result.

At a layer's initial weights the scan contributes so little that deleting it passes a usual
tolerance. Here every term is of order 1, and half-lives run from under a step to the whole length.
"""

from collections.abc import Iterator

import torch
from torch.nn.functional import softplus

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
from vortex_rs.torch._ops.scan import SCAN, SCAN_STEP


def draw(
    shape: tuple[int, int, int] = SHAPE,
    n: int = 16,
    groups: int | None = None,
    dtype: torch.dtype = torch.float32,
    seed: int = 0,
) -> Arguments:
    """Every argument but `reset` and `mask`. Per-step inputs are in `dtype`, and the others are in
    float32 or wider.
    """
    generator, (batch, length, dim) = torch.Generator().manual_seed(seed), shape
    wide = torch.promote_types(dtype, torch.float32)

    def normal(*size: int) -> torch.Tensor:
        return torch.randn(size, generator=generator, dtype=wide, device="cpu")

    narrow = (batch, length, n) if groups is None else (batch, length, groups, n)
    series = {name: normal(*shape) for name in ("u", "delta", "z")}
    series |= {"B": normal(*narrow), "C": normal(*narrow) / n**0.5}
    return {name: tensor.to(dtype) for name, tensor in series.items()} | {
        "A": -(10 ** normal(dim, n).uniform_(-3, 1, generator=generator)),
        "D": normal(dim),
        "delta_bias": normal(dim) / 2,
        "initial_state": normal(batch, dim, n),
        "delta_softplus": True,
    }


def cases() -> Iterator[tuple[str, Arguments]]:
    full, (reset, mask) = draw(), reset_and_mask()
    bare = {name: full[name] for name in ("u", "A", "B", "C")}
    yield "bare", bare | {"delta": softplus(full["delta"])}
    yield "all options", full
    yield "unscaled input", full | {"scale_input": False}
    yield "reset", full | {"reset": reset}
    yield "mask and reset", with_padding(SCAN, full, mask=mask) | {"reset": reset}
    yield "groups", draw((2, 67, 18), n=5, groups=3)
    yield "strides", reversed_axes(full)
    yield "float16", draw(dtype=torch.float16)
    yield "bfloat16", draw(dtype=torch.bfloat16)


def draw_step(
    shape: tuple[int, int, int] = (3, 2, 19),
    n: int = 16,
    groups: int = 1,
    slots: int = 3,
    dtype: torch.dtype = torch.float32,
) -> Arguments:
    """`shape` is (batch, heads, dim)."""
    batch, heads, dim = shape
    x = draw((batch, 1, heads * dim), n, groups, dtype)
    return {
        "x": x["u"].view(shape),
        "state": draw((slots, 1, heads * dim), n, 1, dtype)["initial_state"].view(
            slots, heads, dim, n
        ),
        "dt": x["delta"].view(shape),
        "A": x["A"].view(heads, dim, n),
        "B": x["B"][:, 0],
        "C": x["C"][:, 0],
        "D": x["D"].view(heads, dim),
        "z": x["z"].view(shape),
        "dt_bias": x["delta_bias"].view(heads, dim),
        "dt_softplus": True,
    }


def step_cases() -> Iterator[tuple[str, Arguments]]:
    # A channel's error is relative to its largest y. With many sequences, that is never near 0.
    many = (9, 2, 19)
    full, indices = draw_step(many, slots=9), torch.arange(9, device="cpu").flip(0) * 2 - 1
    bare = {name: full[name] for name in ("x", "state", "A", "B", "C")}
    yield "bare", bare | {"dt": softplus(full["dt"])}
    yield "groups, strides", reversed_axes(draw_step((9, 2, 18), n=37, groups=3, slots=9))
    yield (
        "slots",
        draw_step(many, slots=17, dtype=torch.bfloat16) | {"state_batch_indices": indices},
    )


def example(batch: int = 2, length: int = 3, dim: int = 4, n: int = 2) -> Arguments:
    return draw((batch, length, dim), n, groups=2) | example_masks(batch, length)


def step_example(batch: int = 3, slots: int = 5, dim: int = 3, n: int = 2) -> Arguments:
    indices = example_indices(batch, slots)
    return draw_step((batch, 2, dim), n, slots=slots) | {"state_batch_indices": indices}


SPECS = {
    "selective_scan": ParitySpec(
        operator=SCAN,
        cases=cases,
        example=example,
        large={"length": 131, "dim": 300, "n": 16},
        batch_axis="batch",
        channel_axis="dim",
        time_axis="length",
    ),
    "scan_step": ParitySpec(
        operator=SCAN_STEP,
        cases=step_cases,
        example=step_example,
        large={"dim": 4096, "n": 16},
        batch_axis="batch",
        channel_axis="dim",
        slot_indices="state_batch_indices",
    ),
}
