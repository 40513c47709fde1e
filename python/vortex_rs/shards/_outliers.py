"""Rows whose norm is far above the rest, such as sinks at the start of a document."""

from vortex_rs.atlas._bulk import AtlasConfig, Batch
from vortex_rs.atlas._outliers import norms_of


def without_outliers(batch: Batch, config: AtlasConfig, threshold: float | None) -> Batch:
    if threshold is None:
        return batch
    rows = batch.used
    if batch.positions is not None:
        sinks = 1 if config.sink_positions == "auto" else config.sink_positions
        rows = rows.where(batch.positions >= sinks)
    return batch.without(rows.scatter(norms_of(batch.x, rows) > threshold))
