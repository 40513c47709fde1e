"""Inputs on which a wrong scan shows.

At a layer's initial weights the scan contributes so little that deleting it passes a usual
tolerance. Here every term is of order 1, and half-lives run from under a step to the whole length.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch.nn.functional import softplus

Arguments = dict[str, Any]
# Neither a whole number of chunks nor of vectors.
SHAPE = (2, 131, 19)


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


def with_padding(arguments: Arguments, mask: torch.Tensor) -> Arguments:
    """Adds the mask, and puts NaN wherever it is false."""
    series = {name: arguments[name].clone() for name in ("u", "delta", "z", "B", "C")}
    for tensor in series.values():
        tensor[~mask] = torch.nan
    return arguments | series | {"mask": mask}


def cases() -> Iterator[tuple[str, Arguments]]:
    full = draw()
    reset, mask = torch.zeros(SHAPE[:2], dtype=torch.bool), torch.ones(SHAPE[:2], dtype=torch.bool)
    reset[0, [37, 64, 100]], reset[1, [0, 70, 71, 127]] = True, True
    mask[0, :5], mask[0, 60:67], mask[1, 90], mask[1, 120:] = False, False, False, False
    bare = {name: full[name] for name in ("u", "A", "B", "C")}
    reversed_axes = {
        name: value.permute(*range(value.ndim)[::-1]).contiguous().permute(*range(value.ndim)[::-1])
        for name, value in full.items()
        if isinstance(value, torch.Tensor)
    }

    yield "bare", bare | {"delta": softplus(full["delta"])}
    yield "all options", full
    yield "unscaled input", full | {"scale_input": False}
    yield "reset", full | {"reset": reset}
    yield "mask and reset", with_padding(full, mask) | {"reset": reset}
    yield "groups", draw((2, 67, 18), n=5, groups=3)
    yield "strides", full | reversed_axes
    yield "float16", draw(dtype=torch.float16)
    yield "bfloat16", draw(dtype=torch.bfloat16)
