"""Refuses slices of sequences that come without `positions`, and so would count from 0 again."""

import numpy as np

from vortex_rs.atlas._blocks.sinks import SINK_RATIO, Sinks
from vortex_rs.atlas._rows import Batch

# About `_SAMPLE` sequences are checked. A first row counts as ordinary if its squared distance from
# its sequence's last row is `_NEARER` times smaller than that from the sink's mean.
_SAMPLE, _NEARER = 16, 4


def refuse_single_steps(batch: Batch, name: str = "x") -> None:
    if batch.positions_are_assumed and batch.real.shape[1] == 1 and len(batch.real):
        raise ValueError(
            f"{name} has length 1 and positions is missing, so every row would count as position "
            "0. Pass positions, which is [0] if these really are first tokens"
        )


def refuse_missing_sink(batch: Batch, sinks: Sinks, sink_share: float, n_rows: int) -> None:
    """Raises if the fit found a strong sink, but these sequences do not start with one.

    Such sequences have probably been cut from longer ones.
    """
    if not batch.positions_are_assumed or not sinks.counts[:1].any():
        return
    # The sinks' squared distance from the other rows, in units of those rows' variance, is
    # `sink_share / (1 − sink_share)` times the ratio of their numbers. A weak sink tells nothing.
    others, least = n_rows - sinks.counts.sum(), SINK_RATIO * len(sinks.counts)
    if sink_share * others <= least * (1 - sink_share) * sinks.counts[0]:
        return
    x, flags = batch.x.array, batch.used.flags
    step = max(1, len(x) // _SAMPLE)
    used = (
        np.ones(x[::step].shape[:2], bool) if flags is None else flags.reshape(x.shape[:2])[::step]
    )
    starts = used & (batch.require_positions("the sinks").reshape(x.shape[:2])[::step] == 0)
    sequences = np.flatnonzero(starts.any(1) & (used.sum(1) > 1))
    if not len(sequences):
        return
    first = x[sequences * step, starts[sequences].argmax(1)].astype(np.float64)
    last = x[sequences * step, -1 - used[sequences, ::-1].argmax(1)].astype(np.float64)
    with np.errstate(all="ignore"):
        to_sink, to_last = (np.square(first - other).sum(1) for other in (sinks.means[0], last))
        are_ordinary = _NEARER * to_last < to_sink
    if are_ordinary.mean() >= 0.5:
        raise ValueError(
            "positions is missing, so each sequence would count from 0, but its first row does not "
            "look like the sink that the fit found there. Pass positions, to say where x starts"
        )
