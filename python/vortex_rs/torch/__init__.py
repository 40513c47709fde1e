"""The scans and the delta rule as torch operators, and the `VortexSSM` layer."""

from vortex_rs._core.extras import needs as _needs

with _needs("torch"):
    from vortex_rs.torch._backends import use_backend
    from vortex_rs.torch._delta import delta_rule
    from vortex_rs.torch._layer import VortexSSM
    from vortex_rs.torch._scan import selective_scan
    from vortex_rs.torch._ssd import ssd_scan
    from vortex_rs.torch._state import SSMState

__all__ = ["SSMState", "VortexSSM", "delta_rule", "selective_scan", "ssd_scan", "use_backend"]
