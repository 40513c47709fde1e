"""Sums of rows by group, such as by token or by bin.

Unlike moments, these sums are updated in place, because they can be very large.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from vortex_rs import _native
from vortex_rs._core import arrays
from vortex_rs._core.arrays import Array
from vortex_rs._core.threads import threads_for
from vortex_rs.atlas._design import Design


@dataclass
class Groups:
    """Asks the pass over x to add each row, and its columns, to a group of `sums`."""

    sums: _native.GroupSums
    design: Design
    # The group of each row. A negative number leaves the row out.
    groups: Array


def copied(sums: _native.GroupSums) -> _native.GroupSums:
    copy = _native.GroupSums(*sums.shape)
    copy.merge(sums, threads_for(is_torch=False))
    return copy


def as_arrays(sums: _native.GroupSums) -> dict[str, Any]:
    """The sums as plain data, which `from_arrays` reverses.

    The first of `rows` is an origin. Each later one is a group's sum of differences from that
    origin, for x and then for the design columns.
    """
    groups = sums.groups
    rows = np.empty((1 + len(groups), sum(sums.shape)))
    return {"dims": sums.shape[0], "groups": groups, "counts": sums.write(rows), "rows": rows}


def from_arrays(dims: int, groups: Array, counts: Array, rows: Array) -> _native.GroupSums:
    rows = arrays.dense(rows, np.float64)
    return _native.GroupSums.from_rows(dims, groups.tolist(), counts.tolist(), rows)
