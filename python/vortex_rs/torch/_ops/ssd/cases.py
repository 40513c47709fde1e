"""Inputs on which a wrong Mamba-2 scan gives a visibly wrong result.

Every term is of order 1, and the heads' half-lives run from under a step to the whole length.
"""

from collections.abc import Iterator

import torch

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
from vortex_rs.torch._ops.ssd import SSD, SSD_STEP


def draw(
    shape: tuple[int, int, int, int] = (*SHAPE[:2], 4, SHAPE[2]),
    n: int = 13,
    groups: int = 1,
    dtype: torch.dtype = torch.float32,
    seed: int = 0,
) -> Arguments:
    """Every argument but `reset`, `mask` and `dt_limit`. Per-step inputs are in `dtype`, and the
    others are in float32 or wider.
    """
    generator, (batch, length, heads, head_dim) = torch.Generator().manual_seed(seed), shape
    wide = torch.promote_types(dtype, torch.float32)

    def normal(*size: int) -> torch.Tensor:
        return torch.randn(size, generator=generator, dtype=wide, device="cpu")

    series = {"x": normal(*shape), "dt": normal(batch, length, heads), "z": normal(*shape)}
    series |= {
        "B": normal(batch, length, groups, n),
        "C": normal(batch, length, groups, n) / n**0.5,
    }
    return {name: tensor.to(dtype) for name, tensor in series.items()} | {
        "A": -torch.logspace(-2.5, 0.5, heads, dtype=wide, device="cpu"),
        "D": normal(heads),
        "dt_bias": normal(heads) / 2,
        "initial_state": normal(batch, heads, head_dim, n),
        "dt_softplus": True,
    }


def cases() -> Iterator[tuple[str, Arguments]]:
    full, (reset, mask) = draw(), reset_and_mask()
    # Half of these steps are negative, which the default limit makes 0.
    yield "bare", {name: full[name] for name in ("x", "dt", "A", "B", "C")}
    yield "all options", full
    yield "D per channel", full | {"D": full["z"][0, 0].clone()}
    yield "dt_limit", full | {"dt_limit": (0.3, 1.2)}
    yield "long memory", full | {"A": full["A"] * 1e-5}
    yield "short memory", full | {"A": full["A"] - 30, "dt": full["dt"].abs()}
    # After these, running sums of dt are too large to tell the other steps apart.
    sudden = full["dt"] + 1e5 * reset[..., None]
    quiet = torch.where(reset[..., None, None], 0, full["x"])
    yield "sudden steps", full | {"dt": sudden, "x": quiet}
    yield "reset", full | {"reset": reset}
    yield "mask and reset", with_padding(SSD, full, mask=mask) | {"reset": reset}
    yield "groups", draw((2, 131, 6, 5), n=70, groups=3)
    yield "strides", reversed_axes(full)
    yield "float16", draw(dtype=torch.float16)
    yield "bfloat16", draw(dtype=torch.bfloat16)


def draw_step(
    shape: tuple[int, int, int] = (3, 2, 19),
    n: int = 37,
    groups: int = 1,
    slots: int = 3,
    dtype: torch.dtype = torch.float32,
) -> Arguments:
    """`shape` is (batch, heads, head_dim)."""
    x = draw((shape[0], 1, *shape[1:]), n, groups, dtype)
    other = draw((slots, 1, *shape[1:]), n, groups, dtype, seed=1)
    series = {name: x[name][:, 0] for name in ("x", "dt", "B", "C", "z")}
    same = {name: x[name] for name in ("A", "dt_bias", "dt_softplus")}
    return series | same | {"state": other["initial_state"], "D": other["x"][0, 0]}


def step_cases() -> Iterator[tuple[str, Arguments]]:
    full, indices = draw_step(n=32), torch.tensor([4, -1, 1], device="cpu")
    yield "bare", {name: full[name] for name in ("x", "state", "dt", "A", "B", "C")}
    yield "few states", draw_step(n=5)
    yield "groups, strides", reversed_axes(draw_step((3, 6, 19), groups=3))
    yield "slots", draw_step(slots=5, dtype=torch.bfloat16) | {"state_batch_indices": indices}


def example(
    batch: int = 2, length: int = 3, heads: int = 4, head_dim: int = 3, n: int = 5
) -> Arguments:
    arguments = draw((batch, length, heads, head_dim), n, groups=2)
    skip = arguments["initial_state"][0, ..., 0].clone()
    return arguments | {"D": skip} | example_masks(batch, length)


def step_example(
    batch: int = 3, slots: int = 5, heads: int = 2, head_dim: int = 3, n: int = 2
) -> Arguments:
    indices = example_indices(batch, slots)
    return draw_step((batch, heads, head_dim), n, slots=slots) | {"state_batch_indices": indices}


SPECS = {
    "ssd_scan": ParitySpec(
        operator=SSD,
        cases=cases,
        example=example,
        large={"length": 131, "heads": 10, "head_dim": 40, "n": 70},
        batch_axis="batch",
        channel_axis="heads",
        time_axis="length",
    ),
    "ssd_step": ParitySpec(
        operator=SSD_STEP,
        cases=step_cases,
        example=step_example,
        large={"heads": 32, "head_dim": 64, "n": 64},
        batch_axis="batch",
        channel_axis="heads",
        slot_indices="state_batch_indices",
    ),
}
