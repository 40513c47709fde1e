"""Turns what earlier releases' pickles hold into today's objects.

Those pickles name private classes. Each name must stay importable from its module, and pickle then
fills an instance with the old attributes, whatever the class has become.
"""

import dataclasses
from typing import Any

from vortex_rs._native import Histogram
from vortex_rs.atlas._blocks.base import Columns, Setup
from vortex_rs.atlas._blocks.covariates import Covariates
from vortex_rs.atlas._blocks.frequency import Frequency
from vortex_rs.atlas._blocks.position import Position
from vortex_rs.atlas._design import angles
from vortex_rs.atlas._file import Stored
from vortex_rs.atlas._outliers import OutlierRule
from vortex_rs.atlas._stats import BODY, FIRST, Layout, Part, Tally


class Record:
    """Stands in for an old private class. `pickle` fills it with that class's attributes."""


def stored_atlas(state: dict[str, Any]) -> Stored:
    """What the atlas would have saved."""
    fields = state | vars(state["_support"])
    names = ("coefficients", "per_dim_absorbed", "sink_means", "sink_counts")
    arrays = {name: fields.pop(name) for name in names}
    if fields["vocabulary"] is not None:
        arrays["token_log_frequency"] = fields["vocabulary"].log_frequency
    blocks = ("position", "frequency", "covariates")
    fields["absorbed_by_block"] = dict(zip(blocks, fields["_block_shares"], strict=True))
    fields["config"] = dataclasses.asdict(fields["config"])
    fields["log_frequency"] = fields["frequency"] and vars(fields["frequency"])
    return Stored(fields, arrays)


def fitter_state(state: dict[str, Any]) -> dict[str, Any]:
    """Those fitters kept every row, and so continue with `max_norm=None`."""
    old, is_first_release = state["_tally"], "_config" in state
    setup = Setup(state["_config"], state["_vocabulary"]) if is_first_release else state["_setup"]
    rule = OutlierRule(None, is_implicit=True)
    new = {"_setup": setup, "_rule": rule, "_sums": state.get("_sums"), "_tally": None}
    if old is None:
        return new
    was = layout = old.layout

    def blocks_of(rows: Any) -> dict[str, Columns]:
        if not is_first_release:
            return dict(rows.blocks)
        degree = setup.config.token_frequency_degree
        return {
            "position": Position(angles(setup.config), rows.positions),
            "frequency": Frequency(
                degree, rows.frequency, setup.vocabulary if was.degree else None
            ),
            "covariates": Covariates(was.n_covariates),
        }

    if is_first_release:
        widths = {"position": was.fourier, "frequency": was.degree, "covariates": was.n_covariates}
        layout = Layout(was.dims, widths, was.has_positions)
    parts = {BODY: old.body, FIRST: old.undecided}
    strata = {n: Part(blocks_of(own), own.moments, Histogram()) for n, own in parts.items() if own}
    return new | {"_tally": Tally(layout, old.seen, strata, old.sinks)}
