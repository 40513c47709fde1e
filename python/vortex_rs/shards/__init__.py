"""Works on corpora of activation files: harvests one, fits an atlas to it, and cleans it."""

from typing import TYPE_CHECKING

from vortex_rs._core.lazy import exports as _exports
from vortex_rs.shards._apply import Applied, apply
from vortex_rs.shards._fit import fit
from vortex_rs.shards._score import score

if TYPE_CHECKING:
    from vortex_rs._harvest import harvest
    from vortex_rs._report import report
else:
    __getattr__ = _exports(__name__, harvest="vortex_rs._harvest", report="vortex_rs._report")

# Pickles name a class or function by this module, which keeps working when the private one moves.
Applied.__module__ = apply.__module__ = fit.__module__ = score.__module__ = __name__

__all__ = ["Applied", "apply", "fit", "harvest", "report", "score"]
