"""Stand-ins for the layers and functions of `mamba_ssm` and `causal_conv1d`.

`install` makes those packages' own names import them. `accelerate` is for transformers' models.
"""

from typing import TYPE_CHECKING

from vortex_rs._core.extras import needs as _needs
from vortex_rs._core.lazy import exports as _exports

with _needs("torch"):
    from vortex_rs.mamba import compat as compat
    from vortex_rs.mamba._conv import causal_conv1d_fn, causal_conv1d_update
    from vortex_rs.mamba._nn.block import Block
    from vortex_rs.mamba._nn.language_model import MambaConfig, MambaLMHeadModel
    from vortex_rs.mamba._nn.mamba import Mamba
    from vortex_rs.mamba._nn.mamba2 import Mamba2
    from vortex_rs.mamba._nn.mamba3 import Mamba3
    from vortex_rs.mamba._nn.norm import RMSNorm
    from vortex_rs.mamba._nn.states import InferenceParams
    from vortex_rs.mamba._scan import selective_scan_fn, selective_state_update
    from vortex_rs.mamba._ssd import mamba_chunk_scan_combined, mamba_split_conv1d_scan_combined

if TYPE_CHECKING:
    from vortex_rs._stand_ins.install import install
    from vortex_rs._transformers.accelerate import accelerate
    from vortex_rs._transformers.subclasses import restore_accelerated
else:
    __getattr__ = _exports(
        __name__,
        accelerate="vortex_rs._transformers.accelerate",
        install="vortex_rs._stand_ins.install",
        restore_accelerated="vortex_rs._transformers.subclasses",
    )

__all__ = [
    "Block",
    "InferenceParams",
    "Mamba",
    "Mamba2",
    "Mamba3",
    "MambaConfig",
    "MambaLMHeadModel",
    "RMSNorm",
    "accelerate",
    "causal_conv1d_fn",
    "causal_conv1d_update",
    "install",
    "mamba_chunk_scan_combined",
    "mamba_split_conv1d_scan_combined",
    "restore_accelerated",
    "selective_scan_fn",
    "selective_state_update",
]

# Pickle names a class or function by its module. The lazy exports set their own.
for _name in __all__:
    if _name in globals():
        globals()[_name].__module__ = __name__
