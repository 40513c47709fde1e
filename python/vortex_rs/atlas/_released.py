"""Turns what the first release's pickles hold into today's objects.

Those pickles name private classes. Each name must stay importable from its module, and pickle then
fills an instance with the old attributes, whatever the class has become.
"""

import dataclasses
from typing import Any

from vortex_rs.atlas._blocks.base import Columns, Setup
from vortex_rs.atlas._blocks.covariates import Covariates
from vortex_rs.atlas._blocks.frequency import Frequency
from vortex_rs.atlas._blocks.position import Position
from vortex_rs.atlas._design import angles
from vortex_rs.atlas._file import Stored
from vortex_rs.atlas._tally import Layout, Part, Tally


class Support:
    """Pickles look for this in `_atlas`."""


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
    setup, old = Setup(state["_config"], state["_vocabulary"]), state["_tally"]
    if old is None:
        return {"_setup": setup, "_tally": None, "_sums": None}
    was = old.layout

    def part(rows: Any) -> Part | None:
        if rows is None:
            return None
        degree = setup.config.token_frequency_degree
        blocks: dict[str, Columns] = {
            "position": Position(angles(setup.config), rows.positions),
            "frequency": Frequency(
                degree, rows.frequency, setup.vocabulary if was.degree else None
            ),
            "covariates": Covariates(was.n_covariates),
        }
        return Part(blocks, rows.moments)

    widths = {"position": was.fourier, "frequency": was.degree, "covariates": was.n_covariates}
    layout = Layout(was.dims, widths, was.has_positions)
    tally = Tally(layout, old.seen, part(old.body), part(old.undecided), old.sinks)
    return {"_setup": setup, "_tally": tally, "_sums": None}
