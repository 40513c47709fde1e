"""Draws the report as one HTML page, with inline figures and no external resources."""

import html
import io
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from vortex_rs._core.extras import needs
from vortex_rs._core.files import StrPath, atomic_write
from vortex_rs._report.data import ReportData

with needs("report"):
    import matplotlib
    from matplotlib.figure import Figure

# A file that starts with this is a report, and may be replaced. So this text must never change.
_START = (
    '<!doctype html>\n<html lang="en"><head><meta charset="utf-8"><title>Nuisance atlas</title>'
)
_BEFORE, _AFTER, _GREY = "#c2571a", "#1f6fb2", "#777777"
_PLOT_STYLE: Any = {
    "svg.fonttype": "none",
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
}
_CSS = """
body { font: 15px/1.45 system-ui, sans-serif; color: #222; background: #fff; max-width: 1100px;
       margin: 2em auto; padding: 0 1em; overflow-wrap: anywhere }
h1, h2, p { margin: .2em 0 } h2 { font-size: 1.1em } section p, footer, dt { color: #555 }
dl { display: flex; flex-wrap: wrap; gap: .5em 3em; margin: .6em 0 1.2em }
body > section { margin: 1.2em 0 }
dd { margin: 0; font-size: 1.6em; font-weight: 600 }
main { display: grid; grid-template-columns: 1fr 1fr; gap: 1.2em 2.5em }
.wide { grid-column: 1 / -1 } svg { width: 100%; height: auto } footer { margin-top: 1.5em }
@media (max-width: 720px) { main { grid-template-columns: 1fr } }
"""


def check_replaceable(path: StrPath) -> None:
    """Raises if writing a report at `path` would destroy a file that is not a report."""
    if not (path := Path(path)).exists():
        return
    if path.is_file():
        with path.open(encoding="utf-8", errors="replace") as file:
            if file.read(len(_START)) in ("", _START):
                return
    raise FileExistsError(
        f"{path} exists and is not a vortex-rs report, so it is not replaced. "
        "Remove it, or choose another name"
    )


def write(data: ReportData, source: str, path: StrPath) -> None:
    atlas = data.atlas
    headline = {
        "absorbed in the fit": _percent(atlas.variance_absorbed),
        "noise floor": _percent(atlas.noise_floor),
        "sink's share": _percent(atlas.sink_share) if atlas.sink_positions else "no sink",
        "rows × dims": f"{atlas.n_rows:,} × {len(atlas.per_dim_absorbed):,}",
        "rank of the design": f"{atlas.rank} of {atlas.n_design}",
    }
    if atlas.outlier_threshold is not None:
        headline["outliers left out"] = f"norm over {atlas.outlier_threshold:.3g}"
    if len(atlas.prefix_pairs):
        headline["tokens in shared prefixes"] = f"{len(atlas.prefix_pairs):,}"
    if atlas.config.token_effects:
        headline["token effects"] = f"{len(atlas.effect_token_ids):,}"
    sections = "".join(_section(data, draw) for draw in (_sources, _dims, _helix, _trend, _sink))
    page = f"""{_START}
<meta name="viewport" content="width=device-width, initial-scale=1"><style>{_CSS}</style></head>
<body><h1>Nuisance atlas</h1><p>{html.escape(source)}</p>{_evaluation_section(data)}
<h2>The fit</h2>{_facts(headline)}<main>{sections}</main>
<footer>The plots draw on {data.n_rows:,} rows. {html.escape(repr(atlas.config))}</footer>
</body></html>
"""
    check_replaceable(path)
    with atomic_write(path) as file:
        file.write(page.encode(errors="replace"))


def _evaluation_section(data: ReportData) -> str:
    if (found := data.evaluation) is None:
        return ""
    figures = {
        f"{kind}, before → after": f"{before:.2%} → {found.after[kind]:.2%}"
        for kind, before in found.before.items()
        if not math.isnan(before)
    }
    figures["variance absorbed"] = _percent(found.absorbed)
    title = f"On {found.n_rows:,} held-out rows"
    caption = "Shares of the variance. Position is what the rows at one position have in common. "
    if found.frequency_measure == "across tokens":
        caption += "Frequency is what different tokens of one frequency have in common."
    else:
        caption += "An older release measured the frequency, and counted token identity in it."
    if data.atlas.held_out is None:
        title = f"On {found.n_rows:,} rows of these files"
        caption += " Rows that the fit saw flatter it: --holdout 0.1 gives held-out figures."
    return f"<section><h2>{title}</h2><p>{caption}</p>{_facts(figures)}</section>"


def _facts(figures: dict[str, str]) -> str:
    items = (f"<div><dt>{name}</dt><dd>{text}</dd></div>" for name, text in figures.items())
    return f"<dl>{''.join(items)}</dl>"


def _percent(share: float) -> str:
    return f"{share * 100:.3g}%"


def _section(data: ReportData, draw: Callable[[ReportData, Figure], tuple[str, str]]) -> str:
    wide, svg = draw is _helix, io.StringIO()
    with matplotlib.rc_context(_PLOT_STYLE):
        figure = Figure((11 if wide else 5.3, 2.9 if wide else 2.2), layout="constrained")
        title, caption = draw(data, figure)
        if figure.axes:
            blank = dict.fromkeys(["Creator", "Date", "Format", "Type"])
            figure.savefig(svg, format="svg", metadata=blank)
    picture = "".join(svg.getvalue().partition("<svg")[1:])
    return f'<section class="{"wide" * wide}"><h2>{title}</h2><p>{caption}</p>{picture}</section>'


def _sources(data: ReportData, figure: Figure) -> tuple[str, str]:
    atlas, axes = data.atlas, figure.subplots()
    shares = {f"{name} alone": share for name, share in atlas.absorbed_by_block.items() if share}
    shares |= {"together": atlas.variance_absorbed, "noise floor": atlas.noise_floor}
    colours = [_BEFORE] * (len(shares) - 1) + [_GREY]
    bars = axes.barh(list(shares), [100 * share for share in shares.values()], color=colours)
    axes.bar_label(bars, list(map(_percent, shares.values())), padding=3)
    axes.axvline(100 * atlas.noise_floor, color=_GREY, linestyle="--", linewidth=1)
    axes.invert_yaxis()
    axes.margins(x=0.12)
    axes.set_xlabel("variance absorbed (%)")
    return "Variance by source", "The noise floor is what this design absorbs of pure noise."


def _dims(data: ReportData, figure: Figure) -> tuple[str, str]:
    shares, axes = data.atlas.per_dim_absorbed, figure.subplots()
    order = np.argsort(-shares)
    axes.stairs(100 * shares[order], fill=True, color=_BEFORE)
    axes.set(xlabel="dimensions, sorted", ylabel="absorbed (%)")
    top = ", ".join(f"{dim} ({_percent(shares[dim])})" for dim in order[:4])
    return "Share of each dimension", f"Most affected: {top}."


def _helix(data: ReportData, figure: Figure) -> tuple[str, str]:
    title, (positions, before, after) = "Position helix", data.helix.result()
    if not len(positions):
        return title, "This atlas has no position block."
    before, after = before - before.mean(0), after - after.mean(0)
    reach, panels = (
        np.abs([before, after]).max() or 1.0,
        figure.subplot_mosaic(
            [["before", "after", "along"]],
            width_ratios=[1, 1, 1.5],
            per_subplot_kw={("before", "after"): {"projection": "3d"}},
        ),
    )
    for name, curve, colour in (("before", before, _BEFORE), ("after", after, _AFTER)):
        axes: Any = panels[name]
        points = axes.scatter(*curve.T, c=positions, s=7, depthshade=False)
        limits = {f"{axis}lim": (-reach, reach) for axis in "xyz"}
        axes.set(title=name, xticklabels=[], yticklabels=[], zticklabels=[], **limits)
        axes.set_box_aspect(None, zoom=1.1)
        panels["along"].plot(positions, curve, color=colour, linewidth=1)[0].set_label(name)
    figure.colorbar(points, ax=panels["after"], label="position", shrink=0.8)
    panels["along"].set(xlabel="position", ylabel="mean along each axis")
    panels["along"].legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=2)
    return (
        title,
        "The mean row at each position, on the fitted curve's three main axes, to one scale.",
    )


def _trend(data: ReportData, figure: Figure) -> tuple[str, str]:
    title, (logs, before, after) = "Trend with token frequency", data.trend.result()
    if not len(logs):
        return title, "This atlas has no frequency block."
    axes = figure.subplots()
    axes.plot(np.exp(logs), before - before.mean(), ".-", color=_BEFORE, label="before")
    axes.plot(np.exp(logs), after, ".-", color=_AFTER, label="after")
    axes.set(xscale="log", xlabel="token frequency", ylabel="mean")
    axes.legend()
    return title, (
        "The mean row along the fitted trend's main axis. "
        "Points at the right hold few tokens, and show their identity too."
    )


def _sink(data: ReportData, figure: Figure) -> tuple[str, str]:
    title, (positions, before, after) = "Attention sink", data.norms.result()
    if not len(positions):
        return title, "These rows have no early positions."
    atlas, axes = data.atlas, figure.subplots()
    axes.bar(positions - 0.2, before[:, 0], 0.4, color=_BEFORE, label="before")
    axes.bar(positions + 0.2, after[:, 0], 0.4, color=_AFTER, label="after")
    axes.set(xlabel="position", ylabel="mean norm", xticks=positions)
    axes.legend()
    if not atlas.sink_positions:
        return title, "No position is treated as a sink."
    last = atlas.sink_positions - 1
    which = f"Positions 0 to {last} hold" if last else "Position 0 holds"
    return title, f"{which} {_percent(atlas.sink_share)} of all variance, outside the regression."
