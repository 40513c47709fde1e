"""The modules that `install` provides, and the names in each."""

from typing import Any

from vortex_rs import mamba
from vortex_rs.mamba import Block, Mamba, Mamba2, Mamba3, MambaConfig, MambaLMHeadModel, compat
from vortex_rs.mamba._interface import STAND_IN_MARK as STAND_IN_MARK


def _named(*members: Any, **renamed: Any) -> dict[str, Any]:
    return {member.__name__: member for member in members} | renamed


def _compat(names: str) -> list[Any]:
    return [getattr(compat, name) for name in names.split()]


_CONV = (mamba.causal_conv1d_fn, mamba.causal_conv1d_update)
_SCAN = (mamba.selective_scan_fn, compat.mamba_inner_fn)
_SSD = (mamba.mamba_chunk_scan_combined, mamba.mamba_split_conv1d_scan_combined)
_NORMS = (mamba.RMSNorm, compat.layer_norm_fn, compat.rms_norm_fn)
_FILES = (compat.load_config_hf, compat.load_state_dict_hf)
_UPDATE = mamba.selective_state_update
_VMAMBA = _named(fwd=compat.selective_scan_cuda_core_fwd, bwd=compat.selective_scan_cuda_core_bwd)
_CONV_EXTENSION = _named(
    compat.causal_conv1d_cuda_fwd, compat.causal_conv1d_cuda_bwd, compat.causal_conv1d_cuda_update
)

# A module also lists what the original merely imports into it, since scripts import those too.
MODULES: dict[str, dict[str, Any]] = {
    "mamba_ssm": _named(Mamba, Mamba2, Mamba3, MambaLMHeadModel, *_SCAN, __version__="2.3.2"),
    "mamba_ssm.distributed": {},
    "mamba_ssm.distributed.distributed_utils": {},
    "mamba_ssm.distributed.tensor_parallel": {},
    "mamba_ssm.modules": {},
    "mamba_ssm.modules.mamba_simple": _named(
        Mamba, *_SCAN, *_CONV, *_NORMS, _UPDATE, Block=compat.BlockWithoutMlp
    ),
    "mamba_ssm.modules.mamba2": _named(
        Mamba2, *_SSD, *_CONV, _UPDATE, RMSNormGated=compat.RMSNormGated
    ),
    "mamba_ssm.modules.mamba2_simple": _named(
        compat.Mamba2Simple, *_SSD, mamba.causal_conv1d_fn, RMSNormGated=compat.RMSNormGated
    ),
    "mamba_ssm.modules.mamba3": _named(
        Mamba3, *_compat("heavy_tail_activation mamba3_siso_combined")
    ),
    "mamba_ssm.modules.mha": _named(compat.MHA),
    "mamba_ssm.modules.ssd_minimal": _named(
        compat.ssd_minimal_discrete, compat.segsum, segsum_unstable=compat.segsum
    ),
    "mamba_ssm.modules.block": _named(Block, mamba.RMSNorm, compat.layer_norm_fn),
    "mamba_ssm.modules.mlp": _named(compat.GatedMLP),
    "mamba_ssm.models": {},
    "mamba_ssm.models.config_mamba": _named(MambaConfig),
    "mamba_ssm.models.mixer_seq_simple": _named(
        *(MambaLMHeadModel, MambaConfig, Mamba, Mamba2, Mamba3, Block, *_NORMS, *_FILES),
        *_compat("MixerModel create_block MHA GatedMLP GenerationMixin"),
        _init_weights=compat.init_weights,
    ),
    "mamba_ssm.ops": {},
    "mamba_ssm.ops.selective_scan_interface": _named(
        *_SCAN, compat.selective_scan_ref, compat.mamba_inner_ref, mamba.causal_conv1d_fn
    ),
    "mamba_ssm.ops.triton": {},
    "mamba_ssm.ops.triton.k_activations": {},
    "mamba_ssm.ops.triton.layer_norm": _named(*_NORMS, compat.layer_norm_ref, compat.rms_norm_ref),
    "mamba_ssm.ops.triton.layernorm": _named(
        mamba.RMSNorm, *_compat("layer_norm_fn_v1 rms_norm_fn_v1 layer_norm_ref_v1 rms_norm_ref_v1")
    ),
    "mamba_ssm.ops.triton.layernorm_gated": _named(
        compat.rmsnorm_fn,
        compat.layernorm_fn,
        rms_norm_ref=compat.gated_rms_norm_ref,
        RMSNorm=compat.RMSNormGated,
        LayerNorm=compat.LayerNormGated,
    ),
    "mamba_ssm.ops.triton.mamba3": {},
    "mamba_ssm.ops.triton.mamba3.mamba3_siso_combined": _named(compat.mamba3_siso_combined),
    "mamba_ssm.ops.triton.selective_state_update": _named(
        _UPDATE, compat.selective_state_update_ref
    ),
    "mamba_ssm.ops.triton.softplus": {},
    "mamba_ssm.ops.triton.ssd_bmm": {},
    "mamba_ssm.ops.triton.ssd_chunk_scan": _named(compat.chunk_scan_ref),
    "mamba_ssm.ops.triton.ssd_chunk_state": _named(compat.chunk_state_ref),
    "mamba_ssm.ops.triton.ssd_combined": _named(
        *_SSD,
        *_compat("ssd_chunk_scan_combined_ref ssd_selective_scan"),
        *_compat("mamba_conv1d_scan_ref mamba_split_conv1d_scan_ref"),
    ),
    "mamba_ssm.ops.triton.ssd_state_passing": _named(compat.state_passing_ref),
    "mamba_ssm.utils": {},
    "mamba_ssm.utils.generation": _named(mamba.InferenceParams, compat.GenerationMixin),
    "mamba_ssm.utils.hf": _named(*_FILES),
    "mamba_ssm.utils.torch": _named(compat.custom_fwd, compat.custom_bwd),
    "causal_conv1d": _named(*_CONV, __version__="1.7.0"),
    "causal_conv1d.causal_conv1d_interface": _named(
        *_CONV, compat.causal_conv1d_ref, compat.causal_conv1d_update_ref
    ),
    "causal_conv1d.causal_conv1d_varlen": _named(
        compat.causal_conv1d_varlen_states, compat.causal_conv1d_varlen_states_ref
    ),
    "causal_conv1d.cpp_functions": {
        f"{name}_function": function for name, function in _CONV_EXTENSION.items()
    },
    "causal_conv1d_cuda": _CONV_EXTENSION,
    "selective_scan_cuda": _named(
        fwd=compat.selective_scan_cuda_fwd, bwd=compat.selective_scan_cuda_bwd
    ),
    "selective_scan_cuda_core": _VMAMBA,
    "selective_scan_cuda_oflex": _VMAMBA,
}

# Public names that we lack, and that copies of the original's files import but seldom call.
UNUSED = {
    "mamba_ssm.distributed.distributed_utils": ("all_reduce", "reduce_scatter"),
    "mamba_ssm.distributed.tensor_parallel": ("ColumnParallelLinear", "RowParallelLinear"),
    "mamba_ssm.ops.triton.softplus": ("softplus",),
}

_IN_FORK = "it is in Vim's fork, so put the folder that holds the fork's mamba_ssm on PYTHONPATH"
# For error messages: if a missing name contains the key, this is why it is missing.
MISSING_FEATURES = {
    "distributed": "it lacks tensor parallelism",
    "mimo": "it lacks Mamba-3's multi-input form",
    "bimamba": _IN_FORK,
    "no_out_proj": _IN_FORK,
}
