"""What `echoes` finds."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from vortex_rs._core import checks
from vortex_rs._core.arrays import Array
from vortex_rs._core.pickles import State, current_state, with_version

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# The curves of this many of the worst latents are kept for the plot.
N_CURVES = 8
# Some latents, worst first; where each bin lies; and (bins, latents) mean activations.
Curves = tuple[Array, Array, Array]


@dataclass(frozen=True, eq=False)
class Echoes:
    """How much of each latent of a dictionary only repeats its input's position or token.

    Each array is (latents,). A latent that never fires has shares of 0.

    Attributes:
        position: The share of the latent's variance that lies between bins of position, less what
            noise would put there.
        frequency: The share of its variance that different tokens of one frequency have in common.
            NaN if the rows had neither `token_ids` nor `log_frequency`.
        top_token: The token with most of the latent's squared activation. −1 if the latent never
            fires, or the rows had no `token_ids`.
        top_token_share: That token's share of the squared activation. NaN without `token_ids`.
        n_rows: The number of rows measured.
    """

    position: NDArray[np.float64]
    frequency: NDArray[np.float64]
    top_token: NDArray[np.int64]
    top_token_share: NDArray[np.float64]
    n_rows: int
    # For "position", and for "frequency" if the rows give it.
    _curves: dict[str, Curves] = field(repr=False)

    def __getstate__(self) -> State:
        return with_version(vars(self))

    def __setstate__(self, state: State) -> None:
        vars(self).update(current_state(self, state))

    def plot(self, worst: int = 4) -> "Figure":
        """A matplotlib figure of the latents that most follow position, and frequency.

        Each row shows all latents' shares, and then the mean activation of the `worst` latents, at
        most 8. Save it with its `savefig` method. This needs the `report` extra.
        """
        from vortex_rs.atlas._echoes.plot import plot

        shares = {"position": self.position, "frequency": self.frequency}
        return plot(shares, self._curves, checks.integer("worst", worst, 1, N_CURVES))
