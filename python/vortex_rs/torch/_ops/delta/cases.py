"""Inputs on which a wrong delta rule gives a visibly wrong result.

Every term is of order 1, and the half-lives run from under a step to the whole length.
"""

from collections.abc import Iterator

import torch

from vortex_rs.torch._ops.delta import DELTA, DELTA_STEP
from vortex_rs.torch._ops.framework.cases import (
    SHAPE,
    Arguments,
    ParitySpec,
    example_masks,
    reset_and_mask,
    reversed_axes,
    with_padding,
)


def draw(
    shape: tuple[int, int, int, int] = (*SHAPE[:2], 4, SHAPE[2]),
    key_dim: int = 13,
    key_heads: int = 2,
    dtype: torch.dtype = torch.float32,
    seed: int = 0,
) -> Arguments:
    """Every argument but `reset`, `mask` and `scale`, with a decay for each channel. `shape` is
    that of v. q, k, v and beta are in `dtype`, and the others are in float32 or wider.
    """
    generator, (batch, length, heads, value_dim) = torch.Generator().manual_seed(seed), shape
    wide = torch.promote_types(dtype, torch.float32)

    def normal(*size: int) -> torch.Tensor:
        return torch.randn(size, generator=generator, dtype=wide, device="cpu")

    series = {name: normal(batch, length, key_heads, key_dim) for name in ("q", "k")}
    series |= {"v": normal(*shape), "beta": 2 * normal(batch, length, heads).sigmoid()}
    rates = torch.logspace(-2.5, 0, heads, dtype=wide, device="cpu")[:, None]
    rates = rates * normal(heads, key_dim).exp()
    return {name: tensor.to(dtype) for name, tensor in series.items()} | {
        "g": -rates * normal(batch, length, heads, key_dim).abs(),
        "initial_state": normal(batch, heads, key_dim, value_dim),
        "normalize_qk": True,
    }


def by_head(arguments: Arguments) -> Arguments:
    """The same with one decay for each head."""
    return arguments | {"g": arguments["g"][..., 0].clone()}


def cases() -> Iterator[tuple[str, Arguments]]:
    full, (reset, mask) = draw(), reset_and_mask()
    q, k, v, g, beta = (full[name] for name in ("q", "k", "v", "g", "beta"))
    yield "bare", {"q": q, "k": k / 4, "v": v}
    yield "decay by head", by_head(full) | {"scale": 0.7}
    yield "decay by channel", full
    yield "long memory", full | {"g": g * 1e-5, "beta": beta / 100}
    # A cumulative decay underflows within three of these steps.
    yield "short memory", full | {"g": g - 30}
    # After these, running sums of g are too large to tell the other steps apart.
    sudden = full | {"g": g - 1e5 * reset[..., None, None]}
    yield "sudden decays", sudden
    yield "sudden decays by head", by_head(sudden)
    yield "growth", full | {"g": g + 0.01}
    yield "steep growth", full | {"g": g + 0.1}
    # Each step reflects the state, in nearly the same direction.
    yield "beta of 2", full | {"k": k[:, :1] + k / 4, "beta": torch.full_like(beta, 2)}
    yield "reset", by_head(full) | {"reset": reset}
    yield "mask and reset", with_padding(DELTA, full, mask=mask) | {"reset": reset}
    yield "wide", draw((1, 131, 2, 83), key_dim=70)
    yield "strides", reversed_axes(full)
    yield "float16", by_head(draw(dtype=torch.float16))
    yield "bfloat16", draw(dtype=torch.bfloat16)


def draw_step(
    shape: tuple[int, int, int] = (3, 4, 19), key_dim: int = 37, dtype: torch.dtype = torch.float32
) -> Arguments:
    """`shape` is (batch, heads, value_dim)."""
    x = draw((shape[0], 1, *shape[1:]), key_dim, dtype=dtype)
    series = {name: x[name][:, 0] for name in ("q", "k", "v", "g", "beta")}
    return series | {"state": x["initial_state"], "scale": 0.7, "normalize_qk": True}


def step_cases() -> Iterator[tuple[str, Arguments]]:
    full = draw_step()
    yield "bare", {name: full[name] for name in ("q", "k", "v", "state")}
    yield "decay by head", full | {"g": full["g"][..., :1]}
    yield "strides", reversed_axes(full)
    yield "bfloat16", draw_step(dtype=torch.bfloat16)


def example(
    batch: int = 2, length: int = 3, heads: int = 4, value_dim: int = 3, key_dim: int = 5
) -> Arguments:
    arguments = draw((batch, length, heads, value_dim), key_dim)
    return arguments | {"scale": 0.7} | example_masks(batch, length)


def step_example(batch: int = 3, heads: int = 4, value_dim: int = 3, key_dim: int = 5) -> Arguments:
    return draw_step((batch, heads, value_dim), key_dim)


SPECS = {
    "delta_rule": ParitySpec(
        operator=DELTA,
        cases=cases,
        example=example,
        # So few heads that five threads split each head's columns.
        large={"batch": 1, "length": 259, "heads": 2, "value_dim": 150, "key_dim": 70},
        batch_axis="batch",
        channel_axis="heads",
        time_axis="length",
    ),
    "delta_step": ParitySpec(
        operator=DELTA_STEP,
        cases=step_cases,
        example=step_example,
        large={"heads": 32, "value_dim": 64, "key_dim": 64},
        batch_axis="batch",
        channel_axis="heads",
    ),
}
