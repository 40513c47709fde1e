"""The rest of the stand-ins for `mamba_ssm`: those that `vortex_rs.mamba` does not export.

Scripts usually import them by their original names, after `install`. Pickles hold the names below,
so that a saved model opens without `install`.
"""

from vortex_rs.mamba._amp import custom_bwd, custom_fwd
from vortex_rs.mamba._conv import causal_conv1d_varlen_states
from vortex_rs.mamba._conv_extension import causal_conv1d_bwd as causal_conv1d_cuda_bwd
from vortex_rs.mamba._conv_extension import causal_conv1d_fwd as causal_conv1d_cuda_fwd
from vortex_rs.mamba._conv_extension import causal_conv1d_update as causal_conv1d_cuda_update
from vortex_rs.mamba._extensions import bwd as selective_scan_cuda_bwd
from vortex_rs.mamba._extensions import core_bwd as selective_scan_cuda_core_bwd
from vortex_rs.mamba._extensions import core_fwd as selective_scan_cuda_core_fwd
from vortex_rs.mamba._extensions import fwd as selective_scan_cuda_fwd
from vortex_rs.mamba._inner import mamba_inner_fn
from vortex_rs.mamba._nn.attention import MHA
from vortex_rs.mamba._nn.backbone import MixerModel, create_block, init_weights
from vortex_rs.mamba._nn.block import BlockWithoutMlp, GatedMLP
from vortex_rs.mamba._nn.files import load_config_hf, load_state_dict_hf
from vortex_rs.mamba._nn.gated_norm import LayerNorm as LayerNormGated
from vortex_rs.mamba._nn.gated_norm import RMSNorm as RMSNormGated
from vortex_rs.mamba._nn.gated_norm import layernorm_fn, rmsnorm_fn
from vortex_rs.mamba._nn.generation import GenerateOutput, GenerationMixin
from vortex_rs.mamba._nn.language_model import CausalLMOutput
from vortex_rs.mamba._nn.mamba2_simple import Mamba2Simple
from vortex_rs.mamba._nn.mamba3 import heavy_tail_activation
from vortex_rs.mamba._nn.norm import layer_norm_fn, rms_norm_fn
from vortex_rs.mamba._norm_v1 import layer_norm_fn as layer_norm_fn_v1
from vortex_rs.mamba._norm_v1 import layer_norm_ref as layer_norm_ref_v1
from vortex_rs.mamba._norm_v1 import rms_norm_fn as rms_norm_fn_v1
from vortex_rs.mamba._norm_v1 import rms_norm_ref as rms_norm_ref_v1
from vortex_rs.mamba._references import (
    causal_conv1d_ref,
    causal_conv1d_update_ref,
    causal_conv1d_varlen_states_ref,
    gated_rms_norm_ref,
    layer_norm_ref,
    mamba_conv1d_scan_ref,
    mamba_inner_ref,
    mamba_split_conv1d_scan_ref,
    rms_norm_ref,
    selective_scan_ref,
    selective_state_update_ref,
    ssd_chunk_scan_combined_ref,
    ssd_selective_scan,
)
from vortex_rs.mamba._ssd_blocks import (
    chunk_scan_ref,
    chunk_state_ref,
    segsum,
    ssd_minimal_discrete,
    state_passing_ref,
)
from vortex_rs.mamba._trapezoid import mamba3_siso_combined

__all__ = [
    "MHA",
    "BlockWithoutMlp",
    "CausalLMOutput",
    "GatedMLP",
    "GenerateOutput",
    "GenerationMixin",
    "LayerNormGated",
    "Mamba2Simple",
    "MixerModel",
    "RMSNormGated",
    "causal_conv1d_cuda_bwd",
    "causal_conv1d_cuda_fwd",
    "causal_conv1d_cuda_update",
    "causal_conv1d_ref",
    "causal_conv1d_update_ref",
    "causal_conv1d_varlen_states",
    "causal_conv1d_varlen_states_ref",
    "chunk_scan_ref",
    "chunk_state_ref",
    "create_block",
    "custom_bwd",
    "custom_fwd",
    "gated_rms_norm_ref",
    "heavy_tail_activation",
    "init_weights",
    "layer_norm_fn",
    "layer_norm_fn_v1",
    "layer_norm_ref",
    "layer_norm_ref_v1",
    "layernorm_fn",
    "load_config_hf",
    "load_state_dict_hf",
    "mamba3_siso_combined",
    "mamba_conv1d_scan_ref",
    "mamba_inner_fn",
    "mamba_inner_ref",
    "mamba_split_conv1d_scan_ref",
    "rms_norm_fn",
    "rms_norm_fn_v1",
    "rms_norm_ref",
    "rms_norm_ref_v1",
    "rmsnorm_fn",
    "segsum",
    "selective_scan_cuda_bwd",
    "selective_scan_cuda_core_bwd",
    "selective_scan_cuda_core_fwd",
    "selective_scan_cuda_fwd",
    "selective_scan_ref",
    "selective_state_update_ref",
    "ssd_chunk_scan_combined_ref",
    "ssd_minimal_discrete",
    "ssd_selective_scan",
    "state_passing_ref",
]

# Pickle names a class or function by these two attributes. `__name__` stays that of the original.
for _name in __all__:
    globals()[_name].__module__, globals()[_name].__qualname__ = __name__, _name
