"""Each latent's sums by bin of position or by group of tokens, and the shares that follow."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from vortex_rs._core.arrays import Array
from vortex_rs.atlas._echoes.latents import Firings


@dataclass
class LatentSums:
    """For each bin that has rows, in order of first appearance: its number, its count of rows, and
    each latent's sums of the first few powers of its activation.
    """

    bins: Array
    counts: Array
    # (bins, powers, latents)
    table: Array

    @classmethod
    def empty(cls, powers: int, n_latents: int) -> Self:
        return cls(np.zeros(0, np.int64), np.zeros(0), np.zeros((0, powers, n_latents)))

    def count_rows(self, bins: Array) -> Array:
        """Counts one row in each of `bins`, and returns their places in the table."""
        known = np.r_[self.bins, np.setdiff1d(bins, self.bins)]
        if len(known) > len(self.bins):
            # Growing in place avoids holding two copies. No view of the table outlives a method.
            self.table = np.require(self.table, requirements=("OWNDATA", "WRITEABLE"))
            self.table.resize((len(known), *self.table.shape[1:]), refcheck=False)
        order = np.argsort(known)
        places: Array = order[np.searchsorted(known[order], bins)]
        counts = np.pad(self.counts, (0, len(known) - len(self.bins)))
        self.bins, self.counts = known, counts + np.bincount(places, minlength=len(known))
        return places

    def add(self, places: Array, firings: Firings) -> None:
        """`places` has the place in the table of every row of the batch."""
        _, powers, n_latents = self.table.shape
        cells = places[firings.rows] * (powers * n_latents) + firings.latents
        for power in range(powers):
            np.add.at(
                self.table.reshape(-1), cells + power * n_latents, firings.values ** (power + 1)
            )

    def in_order(self, latents: slice | Array) -> tuple[Array, Array, Array]:
        """The bins in ascending order, their counts, and (powers, bins, latents) sums."""
        order = np.argsort(self.bins)
        return self.bins[order], self.counts[order], self.table[:, :, latents][order].swapaxes(0, 1)


def position_squares(bins: Array, counts: Array, sums: Array, squares: Array) -> Array:
    """For each latent: its sum of squares between the bins, less what noise would put there.

    Where all bins have the same number of rows, this is the estimate of `BinMeans.signal`. That
    one assumes that all bins are equally noisy, which fails for a rare latent: a single firing in a
    bin of few rows would look like a strong pattern. So here each bin's noise comes from its own
    spread, and a single firing gives exactly 0.
    """
    rows = counts.sum()
    while len(bins) > max(rows / 2, 1):
        bins, starts = np.unique(bins // 2, return_index=True)
        counts, sums, squares = (np.add.reduceat(each, starts) for each in (counts, sums, squares))
    # A bin of one row has no spread by which to tell a pattern from noise, so it is left out.
    counts, sums, squares = (each[counts > 1] for each in (counts, sums, squares))
    if len(counts) < 2:
        return np.zeros(sums.shape[1])
    rows, means = counts.sum(), sums / counts[:, None]
    between = counts @ np.square(means - sums.sum(0) / rows)
    noise = ((1 - counts / rows) / (counts - 1)) @ (squares - sums * means)
    found: Array = between - noise
    return found
