"""A nuisance atlas for activations and a selective scan, on a Rust core.

Importing this package needs only NumPy. The torch operators and layer are in `vortex_rs.torch`.
`accelerate`, which is `vortex_rs.mamba.accelerate`, imports torch only when it is called.
"""

from typing import TYPE_CHECKING

from vortex_rs._core import lazy as _lazy
from vortex_rs._core.threads import get_num_threads, set_num_threads

# This adds the import hook for older pickles, which has to precede the modules that it serves.
from vortex_rs._migrations import names as _names  # noqa: F401
from vortex_rs._native import __version__
from vortex_rs._scan import selective_scan
from vortex_rs.atlas._atlas import Atlas
from vortex_rs.atlas._config import DEFAULT_ROPE_BASE, AtlasConfig
from vortex_rs.atlas._design import nuisance_design
from vortex_rs.atlas._echoes import EchoCounter, Echoes, echoes
from vortex_rs.atlas._evaluation import Evaluation
from vortex_rs.atlas._fitter import AtlasFitter, fit_atlas
from vortex_rs.atlas._ols import OlsFit, fit_ols, solve_symmetric

if TYPE_CHECKING:
    from vortex_rs.mamba import accelerate as accelerate
else:
    __getattr__ = _lazy.exports(__name__, accelerate="vortex_rs._transformers.accelerate")

# `accelerate` is left out, because `from vortex_rs import *` would then import torch.
__all__ = [
    "DEFAULT_ROPE_BASE",
    "Atlas",
    "AtlasConfig",
    "AtlasFitter",
    "EchoCounter",
    "Echoes",
    "Evaluation",
    "OlsFit",
    "__version__",
    "echoes",
    "fit_atlas",
    "fit_ols",
    "get_num_threads",
    "nuisance_design",
    "selective_scan",
    "set_num_threads",
    "solve_symmetric",
]

# Pickles name a class or function by its module, so that has to be the public one.
for _name in __all__:
    if callable(globals()[_name]):
        globals()[_name].__module__ = __name__
