"""Sums of squares of any rows, before and after an atlas has cleaned them."""

import functools
from collections.abc import Callable
from typing import NamedTuple

from vortex_rs import _native
from vortex_rs._core.arrays import Array
from vortex_rs.atlas._blocks.base import design_of
from vortex_rs.atlas._design import Design
from vortex_rs.atlas._model import Model
from vortex_rs.atlas._rows import Batch, Selection, as_sequences

NO_ROWS = "has no rows to score, apart from padding, exclusions, outliers and sinks"


class Squares(NamedTuple):
    x: _native.Moments
    # For each dim: the residual's sum of squares about 0.
    left: Array
    # None if the residual was never computed.
    residual: _native.Moments | None


def scored_rows(model: Model, batch: Batch) -> Selection:
    """The rows that a score covers: the batch's used rows, without sinks and shared prefixes."""
    rows, sinks = model.blocks.prefixes.others(batch, batch.used), len(model.blocks.sinks.counts)
    return rows.where(batch.require_positions("the sinks") >= sinks) if sinks else rows


def squares(
    model: Model,
    batch: Batch,
    rows: Selection,
    visit: Callable[[int, Array, Array], None] | None = None,
) -> Squares:
    """The sums of squares of `rows`, of which there must be at least one.

    If `visit` is given, it is called with each chunk that `Model.residuals` yields.
    """
    design, threads = design_of(model.blocks, batch), batch.x.threads
    # Without token effects, the residual's sum of squares follows from the moments, so the
    # residuals themselves need not be computed.
    has_tables, residual = any(not lookup.replaces for lookup in design.lookups), None
    x, columns = as_sequences(batch.x.array), Design() if has_tables else design
    moments = _native.accumulate(x, columns, rows.indices, threads)

    def moments_of(chunk: tuple[int, Array, Array]) -> _native.Moments:
        if visit is not None:
            visit(*chunk)
        _, indices, residuals = chunk
        return _native.accumulate(residuals, Design(), indices, threads)

    if has_tables or visit is not None:
        parts = map(moments_of, model.residuals(batch, rows))
        residual = functools.reduce(_native.Moments.merged, parts)
    if has_tables and residual is not None:
        left = residual.x_squares + residual.count * residual.x_mean**2
    else:
        left = moments.residual_squares(model.constant, model.slopes)
    return Squares(moments.without_design(), left, residual)
