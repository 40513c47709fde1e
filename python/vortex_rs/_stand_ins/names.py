"""The modules that `install` provides, and the names in each."""

from typing import Any

from vortex_rs import mamba
from vortex_rs.mamba import Block, Mamba, Mamba2, MambaConfig, MambaLMHeadModel, compat


def _named(*members: Any, **renamed: Any) -> dict[str, Any]:
    return {member.__name__: member for member in members} | renamed


_CONV = (mamba.causal_conv1d_fn, mamba.causal_conv1d_update)
_SCAN = (mamba.selective_scan_fn, compat.mamba_inner_fn)
_SSD = (mamba.mamba_chunk_scan_combined, mamba.mamba_split_conv1d_scan_combined)
_NORMS = (mamba.RMSNorm, compat.layer_norm_fn, compat.rms_norm_fn)
_FILES = (compat.load_config_hf, compat.load_state_dict_hf)
_UPDATE = mamba.selective_state_update
_VMAMBA = _named(fwd=compat.selective_scan_cuda_core_fwd, bwd=compat.selective_scan_cuda_core_bwd)

# A module also lists what the original merely imports into it, since scripts import those too.
MODULES: dict[str, dict[str, Any]] = {
    "mamba_ssm": _named(Mamba, Mamba2, MambaLMHeadModel, *_SCAN, __version__="2.3.2"),
    "mamba_ssm.modules": {},
    "mamba_ssm.modules.mamba_simple": _named(
        Mamba, *_SCAN, *_CONV, *_NORMS, _UPDATE, Block=compat.BlockWithoutMlp
    ),
    "mamba_ssm.modules.mamba2": _named(
        Mamba2, *_SSD, *_CONV, _UPDATE, RMSNormGated=compat.RMSNormGated
    ),
    "mamba_ssm.modules.block": _named(Block, mamba.RMSNorm, compat.layer_norm_fn),
    "mamba_ssm.modules.mlp": _named(compat.GatedMLP),
    "mamba_ssm.models": {},
    "mamba_ssm.models.config_mamba": _named(MambaConfig),
    "mamba_ssm.models.mixer_seq_simple": _named(
        *(MambaLMHeadModel, compat.MixerModel, compat.create_block, MambaConfig),
        *(Mamba, Mamba2, Block, compat.GatedMLP, compat.GenerationMixin, *_NORMS, *_FILES),
        _init_weights=compat.init_weights,
    ),
    "mamba_ssm.ops": {},
    "mamba_ssm.ops.selective_scan_interface": _named(
        *(*_SCAN, compat.selective_scan_ref, mamba.causal_conv1d_fn),
        # The original `mamba_inner_ref` is not a plain loop either: it calls the same kernels.
        mamba_inner_ref=compat.mamba_inner_fn,
    ),
    "mamba_ssm.ops.triton": {},
    "mamba_ssm.ops.triton.layer_norm": _named(*_NORMS),
    "mamba_ssm.ops.triton.layernorm": _named(*_NORMS),
    "mamba_ssm.ops.triton.layernorm_gated": _named(
        compat.rmsnorm_fn,
        compat.layernorm_fn,
        RMSNorm=compat.RMSNormGated,
        LayerNorm=compat.LayerNormGated,
    ),
    "mamba_ssm.ops.triton.ssd_combined": _named(*_SSD),
    "mamba_ssm.ops.triton.selective_state_update": _named(_UPDATE),
    "mamba_ssm.utils": {},
    "mamba_ssm.utils.generation": _named(mamba.InferenceParams, compat.GenerationMixin),
    "mamba_ssm.utils.hf": _named(*_FILES),
    "causal_conv1d": _named(*_CONV, __version__="1.7.0"),
    "causal_conv1d.causal_conv1d_interface": _named(*_CONV),
    "causal_conv1d.causal_conv1d_varlen": _named(compat.causal_conv1d_varlen_states),
    "selective_scan_cuda": _named(
        fwd=compat.selective_scan_cuda_fwd, bwd=compat.selective_scan_cuda_bwd
    ),
    "selective_scan_cuda_core": _VMAMBA,
    "selective_scan_cuda_oflex": _VMAMBA,
}

# For error messages: if a missing name contains the key, it belongs to this feature, which we lack.
MISSING_FEATURES = {
    "distributed": "tensor parallelism",
    "mha": "attention layers",
    "mamba3": "Mamba-3",
    "bimamba": "Vim's bidirectional fork",
    "no_out_proj": "Vim's bidirectional fork",
}
