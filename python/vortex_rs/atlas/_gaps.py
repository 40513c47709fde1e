"""Gaps: runs of positions that have no rows, between positions that do.

The position block's coefficients are huge, and cancel only where the fit had rows. Across a narrow
gap the curve stays smooth, but across a wide one it can reach thousands of times the data.
"""

import itertools
import math

import numpy as np

from vortex_rs import _native
from vortex_rs._core.arrays import Array
from vortex_rs.atlas._design import Design, Waves
from vortex_rs.atlas._rows import Extent, Selection, span

# The first and last position of each gap, in ascending order.
Gaps = tuple[Extent, ...]
# Only this many of the widest gaps are kept, so that a fitter stays small.
_MOST_GAPS = 16
# How many positions in each gap the fitted curve is evaluated at.
_SAMPLES = 64


def gaps_in(positions: Array, rows: Selection, extent: Extent) -> Gaps:
    distinct = _native.distinct(positions, rows.indices, extent)
    if len(distinct) > extent[1] - extent[0]:
        return ()
    steps = np.diff(distinct)
    places = np.flatnonzero(steps > 1)
    places = np.sort(places[np.argsort(-steps[places], kind="stable")[:_MOST_GAPS]])
    return tuple((int(distinct[i]) + 1, int(distinct[i + 1]) - 1) for i in places)


def outside_gaps(positions: Array, gaps: Gaps) -> Array:
    """The positions, with each one that is in a gap moved to the nearest one that has rows."""
    for first, last in gaps:
        nearest = np.where(2 * positions <= first + last, first - 1, last + 1)
        positions = np.where((positions >= first) & (positions <= last), nearest, positions)
    return positions


def shared_gaps(a: tuple[Extent, Gaps], b: tuple[Extent, Gaps]) -> Gaps:
    """The gaps that remain when two sets of rows are joined, given each set's extent and gaps."""
    if a == b:
        return a[1]
    low, high = span(a[0], b[0])
    empty = ([(low, first - 1), *gaps, (last + 1, high)] for (first, last), gaps in (a, b))
    overlaps = ((max(x[0], y[0]), min(x[1], y[1])) for x, y in itertools.product(*empty))
    found = sorted((gap for gap in overlaps if gap[0] <= gap[1]), key=lambda gap: gap[0] - gap[1])
    return tuple(sorted(found[:_MOST_GAPS]))


def unsafe_gaps(
    gaps: Gaps, angles: tuple[float, ...], slopes: Array, variance: float, position_share: float
) -> Gaps:
    """The gaps in which the fitted curve moves further than position moves any real row.

    Args:
        slopes: (2 × len(angles), dims): the coefficients of the Fourier columns.
        variance: The variance of the regression's rows, summed over dims.
        position_share: The share of that variance that position absorbs.
    """
    reach = math.sqrt(variance) * (0.5 + 3 * math.sqrt(max(position_share, 0)))

    def strays(gap: Extent) -> bool:
        points = np.linspace(gap[0] - 1, gap[1] + 1, _SAMPLES).round().astype(np.int64)
        curve = _native.design_matrix(Design(Waves(angles, points)), _SAMPLES)[:, 1:] @ slopes
        to_ends = [np.linalg.norm(curve - end, axis=1) for end in curve[[0, -1]]]
        return bool(np.minimum(*to_ends).max() > reach)

    return tuple(filter(strays, gaps))
