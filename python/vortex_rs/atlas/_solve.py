"""Solves for the atlas from a fitter's sufficient statistics."""

import functools
from dataclasses import replace
from typing import Any

import numpy as np

from vortex_rs import _native
from vortex_rs._core.arrays import Array
from vortex_rs.atlas._atlas import Atlas
from vortex_rs.atlas._blocks import Blocks
from vortex_rs.atlas._blocks.base import Setup
from vortex_rs.atlas._blocks.offsets import Offsets
from vortex_rs.atlas._blocks.sinks import SINK_RATIO, Sinks
from vortex_rs.atlas._blocks.tokens import Tokens, fit_jointly
from vortex_rs.atlas._config import AtlasConfig
from vortex_rs.atlas._gaps import unsafe_gaps
from vortex_rs.atlas._ols import absorbed, shares
from vortex_rs.atlas._outliers import OutlierRule
from vortex_rs.atlas._provenance import Provenance
from vortex_rs.atlas._stats import BODY, FIRST, Strata, Stratum, SufficientStats, of_population


def solve(
    stats: SufficientStats | None, sums: _native.GroupSums | None, setup: Setup, rule: OutlierRule
) -> Atlas:
    config = setup.config
    strata, sinks, threshold = (
        ({}, [], None) if stats is None else _classify_strata(stats, config, rule)
    )
    if stats is None or (part := _joined(strata)) is None:
        raise ValueError("x has no rows to fit, apart from padding, exclusions, outliers and sinks")
    moments, layout, is_projection = part.moments, stats.layout, config.ridge == 0

    def regress(columns: range) -> tuple[Array, float, Array, int, str]:
        fourier = layout.widths["position"]
        intercept, slopes, *how = moments.regress(columns, fourier, 1.0, config.ridge)
        found = absorbed(moments, intercept, slopes, is_projection)
        return np.vstack([intercept, slopes]), *found, *how  # type: ignore[return-value]

    alone = {name: regress(own)[1] if own else 0.0 for name, own in layout.columns.items()}
    if sums is None:
        tokens, figures = Tokens.off(layout.dims), regress(range(sum(layout.widths.values())))
    else:
        tokens, fit = fit_jointly(part.blocks, moments, sums, sorted(strata), setup)
        found = shares(moments.x_squares, fit.left, is_projection)
        figures = np.vstack([fit.intercept, fit.slopes]), *found, fit.rank, fit.factorization
        alone["token"] = shares(moments.x_squares, fit.left_by_effects, is_projection)[0]

    offsets = Offsets.off()
    if part.offsets.rows:
        means = part.offsets.residuals(config, part.blocks["frequency"], tokens, figures[0])
        left = (1 - figures[2]) * moments.x_squares
        offsets, gain = Offsets.of(part.offsets, means, left.sum() / moments.count)
        figures = figures[0], *shares(moments.x_squares, left - gain, is_projection), *figures[3:]

    filled = [sink for sink in sinks if sink is not None]
    everything = functools.reduce(_native.Moments.merged, filled, moments.without_design())
    total = everything.x_squares.sum()
    blocks: dict[str, Any] = part.blocks | {"token": tokens, "sinks": Sinks.of(sinks, layout.dims)}
    position, variance = blocks["position"], moments.x_squares.sum() / moments.count
    slopes = figures[0][1 : 1 + position.width]
    gaps = unsafe_gaps(
        position.gaps if position.width else (),
        position.angles,
        slopes,
        variance,
        alone["position"],
    )
    bridged_to = stats.prefixes.last_position if gaps else 0
    blocks["position"] = replace(
        position, seen=stats.seen or (0, 0), gaps=gaps, bridged_to=bridged_to
    )
    return Atlas(
        *figures,
        config=config,
        n_rows=everything.count,
        sink_positions=len(sinks),
        sink_share=float(1 - moments.x_squares.sum() / total) if total else 0.0,
        _shares=alone,
        _blocks=Blocks(**blocks, prefixes=stats.prefixes, offsets=offsets),
        _provenance=Provenance(outlier_threshold=threshold),
    )


def _classify_strata(
    stats: SufficientStats, config: AtlasConfig, rule: OutlierRule
) -> tuple[Strata, list[_native.Moments | None], float | None]:
    """Returns the regression's strata, each sink position's moments, and the outlier threshold.

    Outliers can hide a sink, or mimic one, so position 0 is judged without them. If it is a sink,
    all of its rows are kept. With shared prefixes it is always a sink, since it starts them.
    """
    strata, suspects = stats.strata, rule.suspects(stats.strata)
    has_sink = bool(stats.prefixes) or _is_sink(_without(strata, suspects))
    candidates = of_population(strata, BODY) if has_sink else strata
    outliers, threshold = rule.find_outliers(candidates, suspects & candidates.keys())
    if threshold is None and suspects:
        has_sink = bool(stats.prefixes) or _is_sink(strata)
    kept = _without(strata, outliers)
    if config.sink_positions != "auto":
        return kept, [stats.sinks.get(place) for place in range(config.sink_positions)], threshold
    if has_sink and (first := _joined(of_population(strata, FIRST))):
        return of_population(kept, BODY), [first.moments.without_design()], threshold
    return kept, [], threshold


def _without(strata: Strata, numbers: set[int]) -> Strata:
    return {number: part for number, part in strata.items() if number not in numbers}


def _joined(strata: Strata) -> Stratum | None:
    parts = [part for each in (BODY, FIRST) for part in of_population(strata, each).values()]
    return functools.reduce(Stratum.merged, parts) if parts else None


def _is_sink(strata: Strata) -> bool:
    body, first = (_joined(of_population(strata, each)) for each in (BODY, FIRST))
    if body is None or first is None:
        return False
    rest, zero = body.moments, first.moments
    distance = zero.x_squares.sum() / zero.count + np.square(zero.x_mean - rest.x_mean).sum()
    return bool(distance > SINK_RATIO * rest.x_squares.sum() / rest.count)
