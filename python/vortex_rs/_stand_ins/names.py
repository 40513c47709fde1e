"""The modules that `install` provides, and what is in each."""

from typing import Any

from vortex_rs.mamba import _conv, _extensions, _inner, _scan, _ssd
from vortex_rs.mamba._nn import backbone, block, files, gated_norm, norm
from vortex_rs.mamba._nn.generation import GenerationMixin
from vortex_rs.mamba._nn.language_model import MambaConfig, MambaLMHeadModel
from vortex_rs.mamba._nn.mamba import Mamba
from vortex_rs.mamba._nn.mamba2 import Mamba2
from vortex_rs.mamba._nn.states import InferenceParams


def _named(*members: Any, **renamed: Any) -> dict[str, Any]:
    return {member.__name__: member for member in members} | renamed


_CONV = (_conv.causal_conv1d_fn, _conv.causal_conv1d_update)
_SCAN = (_scan.selective_scan_fn, _inner.mamba_inner_fn)
_SSD = (_ssd.mamba_chunk_scan_combined, _ssd.mamba_split_conv1d_scan_combined)
_NORMS = (norm.RMSNorm, norm.layer_norm_fn, norm.rms_norm_fn)
_FILES = (files.load_config_hf, files.load_state_dict_hf)
_UPDATE = _scan.selective_state_update
_VMAMBA = _named(fwd=_extensions.core_fwd, bwd=_extensions.core_bwd)

# Programs also import from a module what the original only imports into it, so those are here too.
MODULES: dict[str, dict[str, Any]] = {
    "mamba_ssm": _named(Mamba, Mamba2, MambaLMHeadModel, *_SCAN, __version__="2.3.2"),
    "mamba_ssm.modules": {},
    "mamba_ssm.modules.mamba_simple": _named(
        Mamba, *_SCAN, *_CONV, *_NORMS, _UPDATE, Block=block.BlockWithoutMlp
    ),
    "mamba_ssm.modules.mamba2": _named(
        Mamba2, *_SSD, *_CONV, _UPDATE, RMSNormGated=gated_norm.RMSNorm
    ),
    "mamba_ssm.modules.block": _named(block.Block, norm.RMSNorm, norm.layer_norm_fn),
    "mamba_ssm.modules.mlp": _named(block.GatedMLP),
    "mamba_ssm.models": {},
    "mamba_ssm.models.config_mamba": _named(MambaConfig),
    "mamba_ssm.models.mixer_seq_simple": _named(
        *(MambaLMHeadModel, backbone.MixerModel, backbone.create_block, MambaConfig),
        *(Mamba, Mamba2, block.Block, block.GatedMLP, GenerationMixin, *_NORMS, *_FILES),
        _init_weights=backbone.init_weights,
    ),
    "mamba_ssm.ops": {},
    "mamba_ssm.ops.selective_scan_interface": _named(
        *(*_SCAN, _scan.selective_scan_ref, _conv.causal_conv1d_fn),
        # The original's is not a loop either, but the same kernels called one by one.
        mamba_inner_ref=_inner.mamba_inner_fn,
    ),
    "mamba_ssm.ops.triton": {},
    "mamba_ssm.ops.triton.layer_norm": _named(*_NORMS),
    "mamba_ssm.ops.triton.layernorm": _named(*_NORMS),
    "mamba_ssm.ops.triton.layernorm_gated": _named(
        gated_norm.RMSNorm, gated_norm.LayerNorm, gated_norm.rmsnorm_fn, gated_norm.layernorm_fn
    ),
    "mamba_ssm.ops.triton.ssd_combined": _named(*_SSD),
    "mamba_ssm.ops.triton.selective_state_update": _named(_UPDATE),
    "mamba_ssm.utils": {},
    "mamba_ssm.utils.generation": _named(InferenceParams, GenerationMixin),
    "mamba_ssm.utils.hf": _named(*_FILES),
    "causal_conv1d": _named(*_CONV, __version__="1.7.0"),
    "causal_conv1d.causal_conv1d_interface": _named(*_CONV),
    "causal_conv1d.causal_conv1d_varlen": _named(_conv.causal_conv1d_varlen_states),
    "selective_scan_cuda": _named(_extensions.fwd, _extensions.bwd),
    "selective_scan_cuda_core": _VMAMBA,
    "selective_scan_cuda_oflex": _VMAMBA,
}

# By a part of the missing name, what it belongs to.
MISSING_FEATURES = {
    "distributed": "tensor parallelism",
    "mha": "attention layers",
    "mamba3": "Mamba-3",
    "bimamba": "Vim's bidirectional fork",
    "no_out_proj": "Vim's bidirectional fork",
}
