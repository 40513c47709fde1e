"""The rest of the stand-ins for `mamba_ssm`: those that `vortex_rs.mamba` does not export.

Scripts usually import them by their original names, after `install`. Pickles hold the names below,
so that a saved model opens without `install`.
"""

from vortex_rs.mamba._conv import causal_conv1d_varlen_states
from vortex_rs.mamba._extensions import bwd as selective_scan_cuda_bwd
from vortex_rs.mamba._extensions import core_bwd as selective_scan_cuda_core_bwd
from vortex_rs.mamba._extensions import core_fwd as selective_scan_cuda_core_fwd
from vortex_rs.mamba._extensions import fwd as selective_scan_cuda_fwd
from vortex_rs.mamba._inner import mamba_inner_fn
from vortex_rs.mamba._nn.backbone import MixerModel, create_block, init_weights
from vortex_rs.mamba._nn.block import BlockWithoutMlp, GatedMLP
from vortex_rs.mamba._nn.files import load_config_hf, load_state_dict_hf
from vortex_rs.mamba._nn.gated_norm import LayerNorm as LayerNormGated
from vortex_rs.mamba._nn.gated_norm import RMSNorm as RMSNormGated
from vortex_rs.mamba._nn.gated_norm import layernorm_fn, rmsnorm_fn
from vortex_rs.mamba._nn.generation import GenerateOutput, GenerationMixin
from vortex_rs.mamba._nn.language_model import CausalLMOutput
from vortex_rs.mamba._nn.norm import layer_norm_fn, rms_norm_fn
from vortex_rs.mamba._scan import selective_scan_ref

__all__ = [
    "BlockWithoutMlp",
    "CausalLMOutput",
    "GatedMLP",
    "GenerateOutput",
    "GenerationMixin",
    "LayerNormGated",
    "MixerModel",
    "RMSNormGated",
    "causal_conv1d_varlen_states",
    "create_block",
    "init_weights",
    "layer_norm_fn",
    "layernorm_fn",
    "load_config_hf",
    "load_state_dict_hf",
    "mamba_inner_fn",
    "rms_norm_fn",
    "rmsnorm_fn",
    "selective_scan_cuda_bwd",
    "selective_scan_cuda_core_bwd",
    "selective_scan_cuda_core_fwd",
    "selective_scan_cuda_fwd",
    "selective_scan_ref",
]

# Pickle names a class or function by these two attributes. `__name__` stays that of the original.
for _name in __all__:
    globals()[_name].__module__, globals()[_name].__qualname__ = __name__, _name
