"""Inputs on which a wrong scan shows.

At a layer's initial weights the scan contributes so little that deleting it passes a usual
tolerance. Here every term is of order 1, and half-lives run from under a step to the whole length.
"""

from collections.abc import Iterator

import torch
from torch.nn.functional import softplus

from vortex_rs.torch import selective_scan
from vortex_rs.torch._ops.framework.parity import (
    SHAPE,
    Arguments,
    Subject,
    flags,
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
    """Every argument but the flags. Series are in `dtype`; the rest are float32 or wider."""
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
    full, (reset, mask) = draw(), flags()
    bare = {name: full[name] for name in ("u", "A", "B", "C")}
    yield "bare", bare | {"delta": softplus(full["delta"])}
    yield "all options", full
    yield "unscaled input", full | {"scale_input": False}
    yield "reset", full | {"reset": reset}
    yield "mask and reset", with_padding(full, mask) | {"reset": reset}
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
    # A channel has one y for each sequence. With many, no channel's are all near 0.
    many = (9, 2, 19)
    full, indices = draw_step(many, slots=9), torch.arange(9, device="cpu").flip(0) * 2 - 1
    bare = {name: full[name] for name in ("x", "state", "A", "B", "C")}
    yield "bare", bare | {"dt": softplus(full["dt"])}
    yield "groups, strides", reversed_axes(draw_step((9, 2, 18), n=37, groups=3, slots=9))
    yield (
        "slots",
        draw_step(many, slots=17, dtype=torch.bfloat16) | {"state_batch_indices": indices},
    )


SUBJECTS = {
    "selective_scan": Subject(SCAN, selective_scan, cases),
    "scan_step": Subject.of(SCAN_STEP, step_cases),
}
