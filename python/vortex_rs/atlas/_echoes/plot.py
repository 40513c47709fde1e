"""Draws the latents that most follow position and frequency."""

import numpy as np

from vortex_rs._core.arrays import Array
from vortex_rs._core.extras import needs

with needs("report"):
    from matplotlib.figure import Figure

_COLOURS = {"position": "#c2571a", "frequency": "#1f6fb2"}


def plot(
    shares: dict[str, Array], curves: dict[str, tuple[Array, Array, Array]], worst: int
) -> Figure:
    worst = min(worst, len(shares["position"]))
    figure = Figure((2.5 * (worst + 1), 2.4 * len(curves)), layout="constrained")
    panels = figure.subplots(len(curves), worst + 1, squeeze=False)
    for (kind, (latents, where, means)), (overview, *row) in zip(
        curves.items(), panels, strict=True
    ):
        ranked, colour = 100 * np.sort(shares[kind])[::-1], _COLOURS[kind]
        overview.semilogx(np.arange(1, len(ranked) + 1), ranked, color=colour)
        overview.plot(np.arange(1, worst + 1), ranked[:worst], "o", color=colour, markersize=4)
        overview.set(xlabel="latents, worst first", ylabel="share of variance (%)", ylim=(0, None))
        overview.set_title(kind, fontweight="bold")
        row[0].set_ylabel("mean activation")
        for axes, latent, curve in zip(row, latents, means.T, strict=False):
            axes.set_title(f"latent {latent}: {shares[kind][latent]:.1%}")
            if kind == "position":
                axes.plot(where, curve, color=colour, linewidth=1)
                axes.set_xlabel("position")
            else:
                axes.plot(where, curve, ".-", color=colour, linewidth=1)
                axes.set_xlabel("log token frequency")
    for axes in panels.flat:
        axes.spines[["top", "right"]].set_visible(False)
    return figure
