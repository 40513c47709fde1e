"""The functions of `mamba_ssm` and `causal_conv1d`, and a switch for transformers models."""

from vortex_rs._extras import needs as _needs

with _needs("torch"):
    from vortex_rs.mamba._accelerate import accelerate
    from vortex_rs.mamba._conv import causal_conv1d_fn, causal_conv1d_update
    from vortex_rs.mamba._scan import selective_scan_fn, selective_state_update
    from vortex_rs.mamba._ssd import mamba_chunk_scan_combined, mamba_split_conv1d_scan_combined

__all__ = [
    "accelerate",
    "causal_conv1d_fn",
    "causal_conv1d_update",
    "mamba_chunk_scan_combined",
    "mamba_split_conv1d_scan_combined",
    "selective_scan_fn",
    "selective_state_update",
]
