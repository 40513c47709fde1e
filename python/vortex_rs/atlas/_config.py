"""The settings of an atlas, and its limits."""

from dataclasses import dataclass, replace
from typing import Any, Literal

from vortex_rs._core import checks
from vortex_rs._core.pickles import State, current_state, with_version
from vortex_rs._migrations.atlas import config_state

DEFAULT_ROPE_BASE = 10_000.0

MAX_COLUMNS = 4096
# The limit on design columns × dims, which is the size of the coefficients and of each thread's
# sums.
MAX_COEFFICIENTS = 1 << 27
# The limit on tokens with an effect × dims: 8 GiB of float64, enough for 262,144 × 4,096.
MAX_EFFECT_VALUES = 1 << 30
MAX_SINKS = 4096
# The limit on token ids, because their counts are kept in a dense table.
MAX_VOCABULARY = 1 << 24


class _UnsetRopeBase(float):
    """The default rotary base. It acts as a float, and its type shows that the user gave none."""

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (AtlasConfig, "rope_base")


@dataclass(frozen=True)
class AtlasConfig:
    """What an atlas regresses out. A count of 0 turns its block off.

    Attributes:
        positional_harmonics: H. Position p gives cos(θₖp) and sin(θₖp) for k < H, where
            θₖ = rope_base^(−k/H).
        rope_base: The `rope_theta` of the model that made the activations. If it is not given,
            or None, `shards.fit` takes the one that the shards record, and otherwise it is 10,000.
        token_frequency_degree: The highest power of the standardised log token frequency.
        ridge: Added to the diagonal of ZᵀZ, for every raw column and the intercept.
        sink_positions: How many leading positions get their own mean instead of the regression.
            "auto" is 1 if position 0's mean squared distance from the other rows' mean is over 25
            times theirs, and otherwise 0. It also gives their own means to the rows of a prefix
            that many sequences share, such as a system prompt.
        token_effects: How many of the commonest tokens get a vector of their own, or "all". That
            removes their identity, which is more than their frequency.
        token_shrinkage: λ > 0, the ridge on those vectors. A token with n rows loses the share
            n / (n + λ) of its mean residual.
    """

    positional_harmonics: int = 8
    rope_base: float = _UnsetRopeBase(DEFAULT_ROPE_BASE)
    token_frequency_degree: int = 2
    ridge: float = 0.0
    sink_positions: int | Literal["auto"] = "auto"
    token_effects: int | Literal["all"] = 0
    token_shrinkage: float = 1.0

    def __post_init__(self) -> None:
        harmonics = checks.integer("positional_harmonics", self.positional_harmonics, 0)
        degree = checks.integer("token_frequency_degree", self.token_frequency_degree, 0)
        check_size("positional_harmonics and token_frequency_degree", 1 + 2 * harmonics + degree)
        base = AtlasConfig.rope_base
        if has_own_rope_base(self):
            base = checks.finite("rope_base", self.rope_base, 1.0)
        # NumPy scalars become plain numbers, which compare and serialise alike everywhere.
        vars(self).update(
            positional_harmonics=harmonics,
            rope_base=base,
            token_frequency_degree=degree,
            ridge=checks.finite("ridge", self.ridge, 0.0),
            sink_positions=_count_or("auto", "sink_positions", self.sink_positions, MAX_SINKS),
            token_effects=_count_or("all", "token_effects", self.token_effects),
            token_shrinkage=checks.finite("token_shrinkage", self.token_shrinkage, 0, above=True),
        )

    def __getstate__(self) -> State:
        return with_version(vars(self))

    def __setstate__(self, state: State) -> None:
        vars(self).update(current_state(self, state, config_state))


def has_own_rope_base(config: AtlasConfig) -> bool:
    return config.rope_base is not None and not isinstance(config.rope_base, _UnsetRopeBase)


def with_default_rope_base(config: AtlasConfig, base: float | None) -> AtlasConfig:
    """The config with `base` as its rotary base, unless the user gave one."""
    if has_own_rope_base(config):
        return config
    return replace(config, rope_base=base or DEFAULT_ROPE_BASE)


def _count_or(word: str, name: str, value: object, limit: int | None = None) -> int | str:
    if not isinstance(value, str):
        return checks.integer(name, value, 0, limit)
    if value != word:
        raise ValueError(f'{name} is {value!r}; expected "{word}" or an integer')
    return word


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


def check_effects_size(tokens: int, dims: int, columns: int = 0) -> None:
    for width, unit in ((dims, "dims"), (columns, "design columns")):
        if tokens * width > MAX_EFFECT_VALUES:
            raise ValueError(
                f"token_effects would make a table of {tokens:,} tokens by {width:,} {unit}; the "
                f"limit is {MAX_EFFECT_VALUES:,} values, or {MAX_EFFECT_VALUES // width:,} tokens"
            )


DEFAULT_CONFIG = AtlasConfig()
