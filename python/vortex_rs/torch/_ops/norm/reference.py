"""The definition of the norm, in plain torch."""

from torch.nn import functional

from vortex_rs.torch._ops.framework.checks import state_dtype
from vortex_rs.torch._ops.norm.inputs import NormInputs, NormResults


def norm(given: NormInputs) -> NormResults:
    x = given.x.to(state_dtype(given.x))
    gate = None if given.z is None else functional.silu(given.z.to(x.dtype))
    if gate is not None and not given.norm_before_gate:
        x = x * gate
    scale = (x.square().mean(-1) + given.eps).rsqrt()
    y = x * scale[..., None] * given.weight.to(x.dtype)
    if gate is not None and given.norm_before_gate:
        y = y * gate
    return NormResults(y.to(given.x.dtype).contiguous(), scale)
