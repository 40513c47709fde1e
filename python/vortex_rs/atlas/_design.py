"""The design matrix: its description for the kernels, and the matrix itself for users."""

import math
from dataclasses import dataclass, field
from typing import Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from vortex_rs import _arrays, _checks, _native
from vortex_rs._arrays import Array
from vortex_rs.atlas import _rows
from vortex_rs.atlas._config import DEFAULT_CONFIG, AtlasConfig, check_config


@dataclass(frozen=True)
class Design:
    """Every column but the intercept, as the extension reads it. Arrays have one entry a row."""

    angles: tuple[float, ...] = ()
    positions: Array = field(default_factory=lambda: np.empty(0, np.int64))
    # Positions outside these take the Fourier columns of the nearest.
    bounds: tuple[int, int] = (0, _rows.MAX_POSITION)
    degree: int = 0
    frequency: Array = field(default_factory=lambda: np.empty(0))
    covariates: Array | None = None
    # Whether the user passed the covariates as `z`.
    is_whole_design: bool = False


def angles(config: AtlasConfig) -> tuple[float, ...]:
    harmonics = config.positional_harmonics
    return tuple(config.rope_base ** (-k / harmonics) for k in range(harmonics))


def standardise(values: Array, mean: float, sd: float) -> Array:
    """Entries that belong to padding may be anything, so this never warns."""
    if sd == 0:
        return np.zeros(len(values))
    with np.errstate(all="ignore"):
        centred = values - mean
        centred /= sd
    return centred


@dataclass(frozen=True)
class Spread:
    """The mean, population SD and range of the log frequencies of some rows."""

    mean: float
    sd: float
    low: float
    high: float

    @classmethod
    def of(cls, values: Array) -> Self:
        low, high = float(values.min()), float(values.max())
        if low == high:
            return cls(low, 0.0, low, high)
        if max(-low, high) > 1e100:
            raise ValueError(f"log_frequency reaches {max(low, high, key=abs):g}; is it a log?")
        return cls(float(values.mean()), float(values.std()), low, high)

    def merged(self, other: Self, share: float) -> Self:
        """The spread of both sets of rows, of which `other` holds this `share`."""
        gap = other.mean - self.mean
        variance = (1 - share) * (self.sd**2 + share * gap**2) + share * other.sd**2
        low, high = min(self.low, other.low), max(self.high, other.high)
        return type(self)(self.mean + share * gap, math.sqrt(variance), low, high)


def nuisance_design(
    positions: ArrayLike,
    log_frequency: ArrayLike | None = None,
    *,
    config: AtlasConfig = DEFAULT_CONFIG,
    frequency_moments: tuple[float, float] | None = None,
) -> NDArray[np.float64]:
    """Builds the design matrix Z. An atlas never needs it; it is for your own analyses.

    Args:
        positions: (rows,) non-negative integers.
        log_frequency: (rows,). Without it there are no frequency columns.
        frequency_moments: The (mean, SD) that standardise `log_frequency` into s. By default they
            are those of these rows; pass `atlas.frequency_moments` to match an atlas.

    Returns:
        (rows, columns) float64: 1, cos(θ₀p), sin(θ₀p), cos(θ₁p), …, s, s², …
    """
    check_config(config)
    given = _arrays.to_numpy("positions", positions)
    if given.ndim != 1:
        raise ValueError(f"positions has shape {given.shape}; expected (rows,)")
    rows = _rows.Selection.all(given.shape)
    checked = rows.positions(given)
    degree, frequency = 0, np.empty(0)
    if log_frequency is not None:
        values = rows.log_frequency(log_frequency)
        if frequency_moments is not None:
            frequency = standardise(values, *_checked_moments(frequency_moments))
        elif len(values):
            spread = Spread.of(values)
            frequency = standardise(values, spread.mean, spread.sd)
        degree = config.token_frequency_degree
    design = Design(angles(config), checked, degree=degree, frequency=frequency)
    return _native.design_matrix(design, len(checked))


def _checked_moments(moments: tuple[float, float]) -> tuple[float, float]:
    if np.shape(moments) != (2,):
        raise ValueError(f"frequency_moments is {moments!r}; expected (mean, SD)")
    mean = _checks.finite("the mean in frequency_moments", moments[0])
    return mean, _checks.finite("the SD in frequency_moments", moments[1], 0.0)
