"""What transformers' mixers and mamba_ssm's layers share, since their parameters are alike."""

from typing import Any

from torch import Tensor, nn
from torch.nn import functional

from vortex_rs._warn import warn
from vortex_rs.torch._ops import SCAN_STEP, SSD_STEP, ScanInputs, ScanStepInputs, SsdStepInputs

# The names of the one activation that the convolution applies itself.
SILU = ("silu", "swish")


def taps_of(conv1d: Any) -> tuple[Tensor, Tensor | None]:
    """The weight, as (dim, width), and the bias."""
    if not isinstance(conv1d, nn.Conv1d):
        kind = type(conv1d).__name__
        warn(f"conv1d is a {kind}, of which only the weight and bias are used; merge any adapter")
    return conv1d.weight.squeeze(1), conv1d.bias


def project_delta(
    dt_proj: Any, low_rank: Tensor, is_quantised: bool = False
) -> tuple[Tensor, Tensor | None]:
    """delta, and any bias that is left for the scan to add in float32."""
    # An adapter or a quantised layer computes more than its weight says.
    if type(dt_proj) is not nn.Linear or is_quantised:
        return dt_proj(low_rank), None
    return functional.linear(low_rank, dt_proj.weight), dt_proj.bias


def step_scan(x: ScanInputs, state: Tensor) -> Tensor:
    """The one step of the series serves as their one head."""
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


def step_ssd(
    mixer: Any,
    state: Tensor,
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    z: Tensor | None = None,
) -> Tensor:
    """Each series is (batch, 1, channels), and `state`, already checked, gives their sizes."""
    batch, heads, head_dim, n = state.shape
    groups = B.shape[2] // n
    inputs = SsdStepInputs(
        x=x.view(batch, heads, head_dim),
        state=state,
        dt=dt.view(batch, heads),
        A=A,
        B=B.view(batch, groups, n),
        C=C.view(batch, groups, n),
        D=mixer.D.view(heads, -1).expand(heads, head_dim),
        z=None if z is None else z.view(batch, heads, head_dim),
        dt_bias=mixer.dt_bias,
        dt_softplus=True,
    )
    return SSD_STEP(inputs).reshape(batch, 1, heads * head_dim)
