"""The design Z, whose columns the activations are regressed on.

The kernels take a description of Z as a list of *terms*, and never build the matrix.
`nuisance_design` builds it for users.
"""

import functools
import math
from dataclasses import dataclass, field
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from vortex_rs import _native
from vortex_rs._core import arrays, checks
from vortex_rs._core.arrays import Array
from vortex_rs.atlas import _rows
from vortex_rs.atlas._config import DEFAULT_CONFIG, AtlasConfig, check_config

# The limit on the values in a cached table of the first positions' Fourier columns.
_KNOWN_WAVES = 1 << 20


class Waves:
    """The Fourier columns of the position. A position outside `bounds` is clamped to them."""

    def __init__(
        self, angles: tuple[float, ...], positions: Array, bounds: _rows.Extent | None = None
    ) -> None:
        self.angles, self.positions = angles, positions
        self.bounds = bounds or (0, _rows.MAX_POSITION)
        self.known = np.empty(0)
        if angles and bounds:
            count = min(1 << bounds[1].bit_length(), _KNOWN_WAVES // (2 * len(angles)))
            self.known = _first_waves(angles, count)


class Powers(NamedTuple):
    """s, s², …, where s is one of `values`, clamped to `bounds` and standardised."""

    degree: int
    # One value for each row. With `keys`, there is one value for each key, and a key past the end
    # of the values gets the lower bound.
    values: Array
    keys: Array | None
    bounds: tuple[float, float]
    mean: float
    sd: float


class Given(NamedTuple):
    """Columns that the user passed as the argument `name`, as (sequences, length, columns)."""

    name: str
    columns: Array


class Index(NamedTuple):
    """Row r has entry `entries[keys[r]]` of a table, or none if that is negative or missing."""

    keys: Array
    entries: Array


@dataclass
class Lookup:
    """A table of vectors, of which `index` picks at most one for each row."""

    index: Index
    # (1, entries, dims) float64.
    table: Array
    # If True, a row's entry replaces its whole prediction. Otherwise it is added to the prediction.
    replaces: bool
    # If the keys stand for pairs of a position and a token id: those pairs, (entries, 2), in order.
    pairs: Array | None = None


@dataclass
class Design:
    """Every term but the intercept, as the extension reads it. The columns come in this order."""

    waves: Waves | None = None
    dense: list[Powers | Given] = field(default_factory=list)
    lookups: list[Lookup] = field(default_factory=list)


def angles(config: AtlasConfig) -> tuple[float, ...]:
    harmonics = config.positional_harmonics
    return tuple(config.rope_base ** (-k / harmonics) for k in range(harmonics))


@functools.lru_cache(8)
def _first_waves(angles: tuple[float, ...], count: int) -> Array:
    design = Design(Waves(angles, np.arange(count, dtype=np.int64)))
    return _native.design_matrix(design, count)[:, 1:].flatten()


@dataclass(frozen=True)
class FrequencyStats:
    """The mean, population SD and range of the log frequencies of some rows."""

    mean: float
    sd: float
    low: float
    high: float

    @classmethod
    def of(cls, values: Array, rows: _rows.Selection, keys: Array | None = None) -> Self:
        """`values` has a log frequency for each row, or with `keys`, for each key.

        A key past the end of `values` counts as −inf.
        """
        mean, sd, low, high = _native.spread(values, keys, rows.indices)
        if low == high:
            return cls(low, 0.0, low, high)
        if keys is None and max(-low, high) > 1e100:
            raise ValueError(f"log_frequency reaches {max(low, high, key=abs):g}; is it a log?")
        return cls(mean, sd, low, high)

    def merged(self, other: Self, share: float) -> Self:
        """The statistics of both sets of rows. `share` is the fraction that `other` has."""
        gap = other.mean - self.mean
        variance = (1 - share) * (self.sd**2 + share * gap**2) + share * other.sd**2
        low, high = min(self.low, other.low), max(self.high, other.high)
        return type(self)(self.mean + share * gap, math.sqrt(variance), low, high)

    def powers(self, degree: int, values: Array, keys: Array | None = None) -> Powers:
        return Powers(degree, values, keys, (self.low, self.high), self.mean, self.sd)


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
    given = arrays.to_numpy("positions", positions)
    if given.ndim != 1:
        raise ValueError(f"positions has shape {given.shape}; expected (rows,)")
    rows = _rows.Selection.all(given.shape)
    design = Design(Waves(angles(config), rows.positions(given)))
    if log_frequency is not None:
        values = rows.log_frequency(log_frequency)
        if frequency_moments is not None:
            spread = FrequencyStats(*_checked_moments(frequency_moments), -math.inf, math.inf)
        else:
            spread = (
                FrequencyStats.of(values, rows) if len(rows) else FrequencyStats(0.0, 0.0, 0.0, 0.0)
            )
        design.dense.append(spread.powers(config.token_frequency_degree, values))
    return _native.design_matrix(design, len(rows))


def _checked_moments(moments: tuple[float, float]) -> tuple[float, float]:
    if np.shape(moments) != (2,):
        raise ValueError(f"frequency_moments is {moments!r}; expected (mean, SD)")
    mean = checks.finite("the mean in frequency_moments", moments[0])
    return mean, checks.finite("the SD in frequency_moments", moments[1], 0.0)
