"""Outliers: a few rows whose norm is far above the rest, such as sinks in mid-sequence.

Whether a row is an outlier depends on the median of all rows, which a fit knows only at its end.
Subtracting outliers from finished sums would lose precision, and need the rows again. So
*suspects*, the rows that look like outliers so far, are summed apart from the others. Each set of
rows with sums of its own is a *stratum*, and the end of the fit decides which strata to keep.

There are two *populations* of rows: `BODY` (0) is the rows past the possible sinks, and `FIRST` (1)
is those of position 0 while it may still prove to be a sink. A population's ordinary rows are the
stratum of the same number. Rows that are set aside get a higher number, in which bit 0 is the
population, bit 1 marks suspects, and the other bits give the norm to within a factor of 1.5.
"""

import functools
import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Literal, Self

import numpy as np

from vortex_rs import _native
from vortex_rs._core import checks
from vortex_rs._core.arrays import Array
from vortex_rs._native import Histogram
from vortex_rs.atlas._rows import Activations, Selection, as_sequences
from vortex_rs.atlas._stats import BODY, FIRST, Split, Strata, of_population

MaxNorm = float | Literal["auto"] | None
# The norm above which a row is a suspect, for each population.
Limits = tuple[float, float]
NO_LIMITS = (math.inf, math.inf)

# "auto" leaves out the rows above this many times the median norm, if they are under this share of
# the rows and hold over this share of the variance.
_FACTOR, _FEW_ROWS, _MUCH_VARIANCE = 4.0, 0.05, 0.1
# The median of fewer rows is not trusted, so a fitter sets all of them aside.
_TRUSTED_ROWS = 1024


def checked_max_norm(max_norm: object) -> MaxNorm:
    if isinstance(max_norm, str):
        if max_norm != "auto":
            raise ValueError(f'max_norm is {max_norm!r}; expected "auto", a number or None')
        return "auto"
    return None if max_norm is None else checks.finite("max_norm", max_norm, 0.0, above=True)


def norms_of(x: Activations, rows: Selection) -> Array:
    """The norm of each of `rows`.

    A row that is not finite gets NaN, so it never counts as an outlier. The pass that sums the rows
    then meets it and raises an error.
    """
    norms = np.empty(len(rows))
    _native.norms(as_sequences(x.array), rows.indices, norms, x.threads)
    norms[np.isinf(norms)] = np.nan
    return norms


@dataclass(frozen=True)
class OutlierRule:
    """Decides how a fit splits its rows into strata, and which strata it keeps."""

    max_norm: MaxNorm
    # Fixed limits, for a caller that can read its rows twice. If None, the fit is *streaming*: it
    # compares each batch with the median of the rows so far.
    limits: Limits | None = None
    # True for a fitter from an older release's pickle, which kept every row without being asked to.
    # It can merge with a fitter of another `max_norm`, if that one has found no suspects.
    is_implicit: bool = False

    def merged(self, other: Self, own: Strata, theirs: Strata) -> Self:
        """The rule for two fitters' rows together. Raises if their rules conflict."""
        if self.max_norm == other.max_norm:
            return self
        for stored, rule, strata in ((self, other, theirs), (other, self, own)):
            if stored.is_implicit and not rule.suspects(strata):
                return stored
        raise ValueError(f"other has max_norm {other.max_norm!r}; expected {self.max_norm!r}")

    def with_limits(self, limits: Limits) -> Self:
        return replace(self, limits=limits)

    @property
    def _factor(self) -> float:
        return _FACTOR if self.max_norm == "auto" else self.max_norm or math.inf

    @property
    def _is_streaming(self) -> bool:
        return self.max_norm is not None and self.limits is None

    def splitter(self, x: Activations, earlier: Strata, optimistic: bool) -> Split | None:
        """The function that splits rows of `x` into strata, or None if every row is kept."""
        return (
            None
            if self.max_norm is None
            else functools.partial(self._split, x, earlier, optimistic)
        )

    def _split(
        self, x: Activations, earlier: Strata, optimistic: bool, population: int, rows: Selection
    ) -> dict[int, Selection]:
        """Splits some rows of one population into strata.

        If `optimistic`, and no earlier row was a suspect, this assumes that all rows are ordinary
        and does not read them. The pass that sums them takes their norms anyway, and
        `missed_suspects` then checks the assumption.
        """
        if self._is_streaming:
            seen = _norms(earlier, population)
            is_trusted = seen.count + len(rows) >= _TRUSTED_ROWS
            had_suspects = any(map(_is_suspect, of_population(earlier, population)))
            if optimistic and is_trusted and not had_suspects:
                return {population: rows}
            numbers = self._assign_strata(norms_of(x, rows), seen, is_trusted)
        elif self.limits is None or self.limits[population] == math.inf:
            return {population: rows}
        else:
            limit = self.limits[population]
            numbers = np.where(norms_of(x, rows) > limit, _stratum_number(np.array(limit), True), 0)
        if numbers.min() == numbers.max():
            return {int(numbers[0]) + population: rows}
        return {
            int(n) + population: rows.where(rows.scatter(numbers == n)) for n in np.unique(numbers)
        }

    def _assign_strata(self, norms: Array, seen: Histogram, is_trusted: bool) -> Array:
        """Each row's stratum number, without the population's bit. `seen` has the earlier norms."""
        own = Histogram.of(norms)
        are_suspects = norms > self._factor * seen.merged(own).median
        if is_trusted:
            return np.where(are_suspects, _stratum_number(norms, True), 0)
        # The batch's typical rows stay together, so that ordinary data is summed as in one fit.
        are_apart = are_suspects | (norms > _FACTOR * own.median) | (_FACTOR * norms < own.median)
        return _stratum_number(np.where(are_apart, norms, own.median), are_suspects)

    def missed_suspects(self, earlier: Strata, new: Strata) -> bool:
        """Whether an optimistic split left a suspect among the ordinary rows of a batch."""

        def has_suspect(population: int) -> bool:
            median = _norms(earlier, population).merged(_norms(new, population)).median
            return bool(len(new[population].norms.above(self._factor * median)[0]))

        return self._is_streaming and any(
            has_suspect(each) for each in (BODY, FIRST) if each in new
        )

    def _limits_of(self, strata: Strata) -> Limits:
        """The norm above which a row is a suspect, for each population, judged by these strata.

        A row at position 0 has to stand out both from the body and from the other rows there.
        """
        medians = [_norms(strata, population).median for population in (BODY, FIRST)]
        # If most rows are zero, the non-zero rows are the data and not outliers.
        if self.max_norm == "auto" and medians[BODY] < np.finfo(float).tiny:
            return NO_LIMITS
        return self._factor * medians[BODY], self._factor * max(medians)

    def limits_for_second_pass(self, strata: Strata) -> Limits | None:
        """After a first pass that set nothing aside, the limits with which to read the rows again.

        It is None if the first pass already shows that no row will be left out.
        """
        if self.max_norm is None or BODY not in strata:
            return None
        limits = self._limits_of(strata)
        above = [_norms(strata, each).above(limits[each]) for each in (BODY, FIRST)]
        norms, counts = map(np.concatenate, zip(*above, strict=True))
        if not len(norms):
            return None
        if self.max_norm != "auto":
            return limits
        body, whole = strata[BODY].moments, _pooled(strata, strata)
        # By the triangle inequality, no row is further than this from the mean.
        reach = norms + max(np.linalg.norm(body.x_mean), np.linalg.norm(whole.x_mean))
        may_matter = counts @ reach**2 > _MUCH_VARIANCE * body.x_squares.sum()
        return limits if may_matter and above[BODY][1].sum() < _FEW_ROWS * whole.count else None

    def suspects(self, strata: Strata) -> set[int]:
        """The strata that were set aside, and whose norms are above the limits of all the rows."""
        aside = strata.keys() - {BODY, FIRST}
        limits = self._limits_of(strata) if aside else NO_LIMITS
        return {number for number in aside if strata[number].norms.median > limits[number % 2]}

    def find_outliers(self, strata: Strata, suspects: set[int]) -> tuple[set[int], float | None]:
        """Which of the regression's strata to leave out, and the atlas's outlier threshold."""
        limit = self._limits_of(strata)[BODY]
        if limit == math.inf:
            return set(), None
        if self._is_streaming:
            self._refuse_fitted_outliers(strata, suspects, limit)
        if self.max_norm != "auto":
            return suspects, limit
        if suspects:
            far, whole = _pooled(strata, suspects), _pooled(strata, strata)
            held = far.x_squares.sum() + far.count * np.square(far.x_mean - whole.x_mean).sum()
            is_few = far.count < _FEW_ROWS * whole.count
            if is_few and held > _MUCH_VARIANCE * whole.x_squares.sum():
                return suspects, limit
        return set(), None

    def _refuse_fitted_outliers(self, strata: Strata, suspects: set[int], limit: float) -> None:
        """Raises if enough outliers to spoil the fit were summed with the ordinary rows.

        That happens if they were the usual rows when the fitter met them, and it cannot be undone.
        """
        ordinary = {n: part for n, part in of_population(strata, BODY).items() if n not in suspects}
        norms, counts = _norms(ordinary, BODY).above(2 * limit)
        if not len(norms):
            return
        every_norm, rest = _norms(strata, BODY), _pooled(ordinary, ordinary)
        is_few = every_norm.above(limit)[1].sum() < _FEW_ROWS * every_norm.count
        held = counts @ np.maximum(norms - np.linalg.norm(rest.x_mean), 0) ** 2
        if (is_few or self.max_norm != "auto") and held > _MUCH_VARIANCE * rest.x_squares.sum():
            raise ValueError(
                f"{int(counts.sum()):,} rows with norms far above {limit:.4g} are outliers, but "
                "were fitted, since a fitter met them before it met ordinary rows. Start each "
                "fitter with whole, typical sequences, or leave those rows out with exclude"
            )


def _stratum_number(norms: Array, are_suspects: Array | bool) -> Array:
    """The stratum number for rows that are set aside, without the population's bit."""
    # These bits of a float64 are its exponent and the first bit of its fraction.
    bands = np.abs(norms).view(np.int64) >> 51
    return np.asarray(4 * (bands + 1) + 2 * are_suspects)


def _is_suspect(number: int) -> bool:
    return bool(number & 2)


def _norms(strata: Strata, population: int) -> Histogram:
    found = [part.norms for part in of_population(strata, population).values()]
    return functools.reduce(Histogram.merged, found or [Histogram()])


def _pooled(strata: Strata, numbers: Iterable[int]) -> _native.Moments:
    """The moments of x alone, over the strata with these numbers."""
    found = (strata[number].moments.without_design() for number in sorted(numbers))
    return functools.reduce(_native.Moments.merged, found)
