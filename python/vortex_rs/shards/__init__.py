"""Corpora of activation files: make one, fit an atlas to it, look at the result, and clean it."""

from vortex_rs.shards._apply import Applied, apply
from vortex_rs.shards._fit import fit, recorded_rope_base
from vortex_rs.shards._harvest.run import harvest
from vortex_rs.shards._report import report
from vortex_rs.shards._score import score

__all__ = [
    "Applied",
    "apply",
    "fit",
    "harvest",
    "recorded_rope_base",
    "report",
    "score",
]
