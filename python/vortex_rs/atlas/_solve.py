"""From a fitter's sums to its atlas."""

import functools
from dataclasses import replace
from typing import Any

import numpy as np

from vortex_rs import _native
from vortex_rs._arrays import Array
from vortex_rs.atlas._atlas import Atlas
from vortex_rs.atlas._blocks import Blocks
from vortex_rs.atlas._blocks.base import Setup
from vortex_rs.atlas._blocks.sinks import SINK_RATIO, Sinks
from vortex_rs.atlas._blocks.tokens import Tokens, fit_jointly
from vortex_rs.atlas._config import AtlasConfig
from vortex_rs.atlas._ols import absorbed, shares
from vortex_rs.atlas._tally import Part, Tally, combine


def solve(tally: Tally | None, sums: _native.GroupSums | None, setup: Setup) -> Atlas:
    config = setup.config
    part, sinks = (None, []) if tally is None else _resolve_sinks(tally, config)
    if tally is None or part is None:
        raise ValueError("x has no rows to fit, apart from padding, exclusions and sinks")
    moments, layout, is_projection = part.moments, tally.layout, config.ridge == 0

    def regress(columns: range) -> tuple[Array, float, Array, int, str]:
        fourier = layout.widths["position"]
        intercept, slopes, *how = moments.regress(columns, fourier, 1.0, config.ridge)
        found = absorbed(moments, intercept, slopes, is_projection)
        return np.vstack([intercept, slopes]), *found, *how  # type: ignore[return-value]

    alone = {name: regress(own)[1] if own else 0.0 for name, own in layout.columns.items()}
    if sums is None:
        tokens, figures = Tokens.off(layout.dims), regress(range(sum(layout.widths.values())))
    else:
        tokens, fit = fit_jointly(part.blocks, moments, sums, 1 if sinks else 2, setup)
        found = shares(moments.x_squares, fit.left, is_projection)
        figures = np.vstack([fit.intercept, fit.slopes]), *found, fit.rank, fit.factorization
        alone["token"] = shares(moments.x_squares, fit.left_by_effects, is_projection)[0]

    filled = [sink for sink in sinks if sink is not None]
    everything = functools.reduce(_native.Moments.merged, filled, moments.without_design())
    total = everything.x_squares.sum()
    blocks: dict[str, Any] = part.blocks | {"token": tokens, "sinks": Sinks.of(sinks, layout.dims)}
    blocks["position"] = replace(blocks["position"], seen=tally.seen or (0, 0))
    return Atlas(
        *figures,
        config=config,
        n_rows=everything.count,
        sink_positions=len(sinks),
        sink_share=float(1 - moments.x_squares.sum() / total) if total else 0.0,
        _shares=alone,
        _blocks=Blocks(**blocks),
    )


def _resolve_sinks(
    tally: Tally, config: AtlasConfig
) -> tuple[Part | None, list[_native.Moments | None]]:
    """The regression's rows, and the rows of each sink position."""
    body, first = tally.body, tally.undecided
    if config.sink_positions != "auto":
        return body, [tally.sinks.get(position) for position in range(config.sink_positions)]
    if body is not None and first is not None:
        rest, zero = body.moments, first.moments
        distance = zero.x_squares.sum() / zero.count + np.square(zero.x_mean - rest.x_mean).sum()
        if distance > SINK_RATIO * rest.x_squares.sum() / rest.count:
            return body, [zero.without_design()]
    return combine(body, first, Part.merged), []
