"""The selective scan on tensors."""

from torch import Tensor

from vortex_rs._core.shapes import check_shapes
from vortex_rs.torch._ops import SCAN, ScanInputs, check_tensors


def selective_scan(
    u: Tensor,
    delta: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    *,
    z: Tensor | None = None,
    delta_bias: Tensor | None = None,
    delta_softplus: bool = False,
    scale_input: bool = True,
    initial_state: Tensor | None = None,
    reset: Tensor | None = None,
    mask: Tensor | None = None,
    backend: str = "auto",
) -> tuple[Tensor, Tensor]:
    """`vortex_rs.selective_scan` on tensors, with gradients for every float argument.

    Args:
        u, delta, z: (batch, length, dim).
        A: (dim, n), with n up to 1,024.
        B, C: (batch, length, n) or (batch, length, groups, n).
        D, delta_bias: (dim,).
        initial_state: (batch, dim, n); zeros by default.
        reset: bool (batch, length). True zeroes the state before that step.
        mask: bool (batch, length). False skips the step: the state stays and y is 0.
        backend: "rust" (CPU), "triton" (CUDA), "reference" (plain torch, on any device, and the
            only one with second derivatives), or "auto": the fastest, or `use_backend`'s choice.

    Returns:
        y, (batch, length, dim) in the dtype of `u`, and the final state, (batch, dim, n) in
        float32, or float64 if `u` is.
    """
    check_tensors(
        {"u": u, "delta": delta, "A": A, "B": B, "C": C},
        D=D,
        z=z,
        delta_bias=delta_bias,
        initial_state=initial_state,
        reset=reset,
        mask=mask,
    )
    inputs = ScanInputs(
        u,
        delta,
        A,
        B,
        C,
        D=D,
        z=z,
        delta_bias=delta_bias,
        initial_state=initial_state,
        reset=reset,
        mask=mask,
        delta_softplus=bool(delta_softplus),
        scale_input=bool(scale_input),
    )
    check_shapes(inputs)
    B, C = (each.unsqueeze(2) if each.ndim == 3 else each for each in (B, C))
    y, final_state = SCAN(inputs._replace(B=B, C=C), backend)
    return y, final_state
