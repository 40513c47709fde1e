"""The settings of an atlas, and its limits."""

from dataclasses import dataclass
from typing import Literal

from vortex_rs import _checks

DEFAULT_ROPE_BASE = 10_000.0

MAX_COLUMNS = 4096
# Design columns times dims: the size of the coefficients, and of each thread's sums.
MAX_COEFFICIENTS = 1 << 27
MAX_SINKS = 4096
# Token counts are a dense table.
MAX_VOCABULARY = 1 << 24


@dataclass(frozen=True)
class AtlasConfig:
    """What an atlas regresses out. A count of 0 turns its block off.

    Attributes:
        positional_harmonics: H. Position p gives cos(θₖp) and sin(θₖp) for k < H, where
            θₖ = rope_base^(−k/H).
        rope_base: The `rope_theta` of the model that made the activations.
        token_frequency_degree: The highest power of the standardised log token frequency.
        ridge: Added to the diagonal of ZᵀZ, for every raw column and the intercept.
        sink_positions: How many leading positions get their own mean instead of the regression.
            "auto" is 1 if position 0's mean squared distance from the other rows' mean is over 25
            times theirs, and otherwise 0.
    """

    positional_harmonics: int = 8
    rope_base: float = DEFAULT_ROPE_BASE
    token_frequency_degree: int = 2
    ridge: float = 0.0
    sink_positions: int | Literal["auto"] = "auto"

    def __post_init__(self) -> None:
        harmonics = _checks.integer("positional_harmonics", self.positional_harmonics, 0)
        degree = _checks.integer("token_frequency_degree", self.token_frequency_degree, 0)
        check_size("positional_harmonics and token_frequency_degree", 1 + 2 * harmonics + degree)
        sinks = self.sink_positions
        if not isinstance(sinks, str):
            sinks = _checks.integer("sink_positions", sinks, 0, MAX_SINKS)
        elif sinks != "auto":
            raise ValueError(f'sink_positions is {sinks!r}; expected "auto" or an integer')
        # NumPy scalars become plain numbers, which compare and serialise alike everywhere.
        vars(self).update(
            positional_harmonics=harmonics,
            rope_base=_checks.finite("rope_base", self.rope_base, 1.0),
            token_frequency_degree=degree,
            ridge=_checks.finite("ridge", self.ridge, 0.0),
            sink_positions=sinks,
        )


def check_config(config: object) -> AtlasConfig:
    if not isinstance(config, AtlasConfig):
        raise TypeError(f"config is a {type(config).__name__}; expected an AtlasConfig")
    return config


def check_size(source: str, columns: int, dims: int = 1) -> None:
    if columns > MAX_COLUMNS:
        raise ValueError(
            f"{source} would make {columns:,} design columns; the limit is {MAX_COLUMNS:,}"
        )
    if columns * dims > MAX_COEFFICIENTS:
        raise ValueError(
            f"x has {dims:,} dims, which with {columns:,} design columns would make more than the "
            f"limit of {MAX_COEFFICIENTS:,} coefficients"
        )


DEFAULT_CONFIG = AtlasConfig()
