"""Calls of the operators that our layers share with transformers' mixers.

Both kinds of layer give their parameters the same names.
"""

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn
from torch.nn import functional

from vortex_rs.torch._linear import linear
from vortex_rs.torch._ops import (
    CONV_STEP,
    SCAN_STEP,
    SSD_STEP,
    ConvStepInputs,
    ScanInputs,
    ScanStepInputs,
    SsdStepInputs,
    state_dtype,
)
from vortex_rs.torch._submodules import convolve, is_plain, is_plain_conv

# The names of the one activation that the convolution applies itself.
SILU = ("silu", "swish")


def step_conv(conv1d: Any, x: Tensor, state: Tensor, silu: bool) -> Tensor:
    """Convolves one token, (batch, 1, dim), and shifts it into `state`. It has no gradient."""
    if is_plain_conv(conv1d):
        return CONV_STEP(ConvStepInputs(x, state, conv1d.weight.squeeze(1), conv1d.bias, silu=silu))
    y, history = convolve(conv1d, x, state, silu=silu)
    state.copy_(history)
    return y


def project_delta(
    dt_proj: Any, low_rank: Tensor, is_quantised: bool = False
) -> tuple[Tensor, Tensor | None]:
    """Applies `dt_proj`. Returns delta, and any bias that the scan is to add in float32."""
    # Reading the bare weight would skip an adapter, a hook or dequantisation.
    if not is_plain(dt_proj, nn.Linear) or is_quantised:
        return dt_proj(low_rank), None
    return linear(low_rank, dt_proj.weight), dt_proj.bias


def step_scan(x: ScanInputs, state: Tensor) -> Tensor:
    """Scans inputs of length 1, and updates `state` in place.

    The step operator has an axis of heads and none of time, so the axis of length 1 is passed as
    one head.
    """
    inputs = ScanStepInputs(
        x=x.u,
        state=state.view(state.shape[0], 1, *x.A.shape),
        dt=x.delta,
        A=x.A[None],
        B=x.B.squeeze(1),
        C=x.C.squeeze(1),
        D=None if x.D is None else x.D[None],
        z=x.z,
        dt_bias=None if x.delta_bias is None else x.delta_bias[None],
        dt_softplus=True,
    )
    return SCAN_STEP(inputs)


def limits_dt(dt_limit: Sequence[float]) -> bool:
    """Whether clamping to `dt_limit`, (lowest, highest), can change a positive dt."""
    return dt_limit[0] > 0 or dt_limit[1] < math.inf


def step_ssd(
    mixer: Any,
    state: Tensor,
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    dt_limit: Sequence[float],
    z: Tensor | None = None,
) -> Tensor:
    """One step of Mamba-2's scan, which updates `state` in place.

    x, dt, B, C and z are (batch, 1, channels). Their heads and groups follow from the shape of
    `state`, which the caller has checked.
    """
    batch, heads, head_dim, n = state.shape
    groups, bias = B.shape[2] // n, mixer.dt_bias
    # The step operator has no limit, so a limited dt is computed here.
    if is_limited := limits_dt(dt_limit):
        dt, bias = functional.softplus(dt.to(state_dtype(x)) + bias, threshold=40), None
        dt = dt.clamp(*dt_limit)
    inputs = SsdStepInputs(
        x=x.view(batch, heads, head_dim),
        state=state,
        dt=dt.view(batch, heads),
        A=A,
        B=B.view(batch, groups, n),
        C=C.view(batch, groups, n),
        D=mixer.D.view(heads, -1).expand(heads, head_dim),
        z=None if z is None else z.view(batch, heads, head_dim),
        dt_bias=bias,
        dt_softplus=not is_limited,
    )
    return SSD_STEP(inputs).reshape(batch, 1, heads * head_dim)
