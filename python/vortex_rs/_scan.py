"""The selective scan on NumPy arrays."""

from types import SimpleNamespace

import numpy as np
from numpy.typing import ArrayLike

from vortex_rs import _native
from vortex_rs._core import arrays
from vortex_rs._core.arrays import Array
from vortex_rs._core.shapes import check_shapes
from vortex_rs._core.threads import threads_for


def selective_scan(
    u: ArrayLike,
    delta: ArrayLike,
    A: ArrayLike,
    B: ArrayLike,
    C: ArrayLike,
    D: ArrayLike | None = None,
    *,
    z: ArrayLike | None = None,
    delta_bias: ArrayLike | None = None,
    delta_softplus: bool = False,
    scale_input: bool = True,
    initial_state: ArrayLike | None = None,
    reset: ArrayLike | None = None,
    mask: ArrayLike | None = None,
) -> tuple[Array, Array]:
    """Runs the recurrence of a Mamba-style layer. For each sequence, channel d and step t:

        dt   = delta[t,d] + delta_bias[d];  dt = softplus(dt) if delta_softplus
        h[d] = exp(dt · A[d]) · h[d] + (dt if scale_input else 1) · B[t] · u[t,d]
        y    = (C[t]·h[d] + D[d] · u[t,d]) · silu(z[t,d])

    Arrays may be float16, bfloat16, float32 or float64, mixed, with any strides. Arithmetic is
    float32, or float64 if `u` is. For gradients use `vortex_rs.torch.selective_scan`.

    Args:
        u, delta, z: (batch, length, dim).
        A: (dim, n), with n up to 1,024.
        B, C: (batch, length, n), or (batch, length, groups, n) where channel d uses group
            d // (dim // groups).
        D, delta_bias: (dim,).
        initial_state: (batch, dim, n); zeros by default.
        reset: bool (batch, length). True zeroes the state before that step.
        mask: bool (batch, length). False skips the step: the state stays and y is 0.

    Returns:
        y, (batch, length, dim) in the dtype of `u`, and the final state, (batch, dim, n) in the
        dtype of the arithmetic.
    """
    required = {"u": u, "delta": delta, "A": A, "B": B, "C": C}
    optional = {"D": D, "z": z, "delta_bias": delta_bias, "initial_state": initial_state}
    given = required | {name: value for name, value in optional.items() if value is not None}
    for name, value in (given | {"reset": reset, "mask": mask}).items():
        if arrays.is_on_device(value):
            raise ValueError(f"{name} is not on the CPU; use vortex_rs.torch.selective_scan")
    floats = {name: arrays.floats(name, value) for name, value in given.items()}
    flags = {"reset": _flags("reset", reset), "mask": _flags("mask", mask)}
    inputs = SimpleNamespace(
        **dict.fromkeys(optional) | {name: arrays.for_kernel(x) for name, x in floats.items()},
        **flags,
        delta_softplus=bool(delta_softplus),
        scale_input=bool(scale_input),
    )
    check_shapes(inputs)
    inputs.B, inputs.C = (x[:, :, None] if x.ndim == 3 else x for x in (inputs.B, inputs.C))

    y = np.empty(floats["u"].shape, floats["u"].dtype)
    final_state = np.empty((len(y), *inputs.A.shape), arrays.wide_dtype(y))
    threads = threads_for(is_torch=False)
    _native.scan_forward(inputs, arrays.for_kernel(y), final_state, None, threads)
    return y, final_state


def _flags(name: str, value: ArrayLike | None) -> Array | None:
    if value is None:
        return None
    array = arrays.to_numpy(name, value)
    if array.dtype != np.bool_:
        raise TypeError(f"{name} has dtype {array.dtype}; expected bool")
    return array
