"""Draws each result against its target."""

from matplotlib.figure import Figure

from benches.harness import Result


def draw(results: list[Result], machine: str, path: str) -> None:
    rows = [result for result in results if result.target]
    margins = [r.ratio / r.at_least if r.at_least else r.at_most / r.ratio for r in rows]
    figure = Figure((9, 0.24 * len(rows) + 1), layout="constrained")
    axes = figure.subplots()
    names = [result.work.replace("`", "") for result in rows]
    colours = ["#1f6fb2" if result.met else "#c2571a" for result in rows]
    bars = axes.barh(names, [margin - 1 for margin in margins], left=1, color=colours)
    axes.bar_label(bars, [f"{r.ratio:.3g} ({r.target})" for r in rows], padding=3, fontsize=8)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xscale="log", xlim=(min(1, *margins) / 2, max(margins) * 2.5), title=machine)
    axes.set(xlabel="times better than the target", ylim=(len(rows), -1))
    axes.xaxis.set_major_formatter("{x:g}")
    axes.tick_params(labelsize=8)
    axes.tick_params(which="minor", labelbottom=False)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)
