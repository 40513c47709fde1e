"""Other ways to compute the scan, with softplus, D and z, on torch tensors."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import silu, softplus

from vortex_rs.mamba import selective_scan_fn
from vortex_rs.torch import selective_scan, ssd_scan

Inputs = dict[str, Tensor]
N = 16
# The inputs that have an axis of time.
SERIES = ("u", "delta", "z", "B", "C")


def scan_inputs(batch: int, length: int, dim: int, n: int, device: str = "cpu") -> Inputs:
    torch.manual_seed(0)
    wide, narrow = (batch, length, dim), (batch, length, n)
    shapes = {"u": wide, "delta": wide, "z": wide, "B": narrow, "C": narrow, "D": (dim,)}
    inputs = {name: torch.randn(shape, device=device) for name, shape in shapes.items()}
    return inputs | {"A": -(10 ** torch.empty(dim, n, device=device).uniform_(-3, 1))}


def ssd_inputs(shape: tuple[int, ...], device: str = "cpu") -> Inputs:
    """For Mamba-2's scan, with n 128. Steps and rates are those that a layer starts with."""
    torch.manual_seed(0)
    narrow = (*shape[:2], 1, 128)
    shapes = {"x": shape, "dt": shape[:3], "B": narrow, "C": narrow, "D": shape[2:3]}
    x = {name: torch.randn(size, device=device) for name, size in shapes.items()}
    return x | {"dt": x["dt"] - 4, "A": -torch.linspace(1, 16, shape[2], device=device)}


def step(
    h: Tensor, u: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor
) -> tuple[Tensor, Tensor]:
    h = torch.exp(dt[..., None] * A) * h + (dt * u)[..., None] * B[:, None]
    return h, (h * C[:, None]).sum(-1)


def torch_loop(x: Inputs, step: Callable[..., tuple[Tensor, Tensor]] = step) -> Tensor:
    h, ys = x["A"].new_zeros(len(x["u"]), *x["A"].shape), []
    series = (x["u"], softplus(x["delta"]), x["B"], x["C"])
    for u, dt, B, C in zip(*(tensor.unbind(1) for tensor in series), strict=True):
        h, y = step(h, u, dt, x["A"], B, C)
        ys.append(y)
    return (torch.stack(ys, 1) + x["D"] * x["u"]) * silu(x["z"])


def mambapy_scan(x: Inputs) -> Tensor:
    from mambapy.mamba import MambaBlock

    y = MambaBlock.selective_scan(
        None, x["u"], softplus(x["delta"]), x["A"], x["B"], x["C"], x["D"]
    )
    return y * silu(x["z"])


def numba_scan(x: Inputs) -> Tensor:
    """The recurrence as one would write it for numba. torch does the softplus and the gate."""
    arrays = (x["u"], softplus(x["delta"]), x["A"], x["B"], x["C"])
    y = torch.from_numpy(_numba_kernel()(*(tensor.numpy() for tensor in arrays)))
    return (y + x["D"] * x["u"]) * silu(x["z"])


@functools.cache
def _numba_kernel() -> Callable[..., np.ndarray]:
    import numba

    @numba.njit(parallel=True, fastmath=True)
    def kernel(u: Any, dt: Any, A: Any, B: Any, C: Any) -> Any:
        (batch, length, dim), n = u.shape, A.shape[1]
        y = np.empty_like(u)
        for block in numba.prange(dim // 64):
            for b in range(batch):
                h = np.zeros((64, n), np.float32)
                for t in range(length):
                    for i in range(64):
                        d, total = block * 64 + i, np.float32(0)
                        size, drive = dt[b, t, d], dt[b, t, d] * u[b, t, d]
                        for k in range(n):
                            h[i, k] = np.exp(size * A[d, k]) * h[i, k] + B[b, t, k] * drive
                            total += C[b, t, k] * h[i, k]
                        y[b, t, d] = total
        return y

    return kernel


def with_backward(scan: Callable[[Inputs], Tensor], inputs: Inputs) -> Callable[[], object]:
    leaves = {name: tensor.detach().requires_grad_() for name, tensor in inputs.items()}
    grad_y = torch.randn_like(inputs["u" if "u" in inputs else "x"])
    return lambda: torch.autograd.grad(scan(leaves), list(leaves.values()), grad_y)


def ours(x: Inputs) -> Tensor:
    return selective_scan(**x, delta_softplus=True)[0]


def ours_by_time(x: Inputs) -> Tensor:
    """In mamba_ssm's layout, where time is contiguous."""
    return selective_scan_fn(**x, delta_softplus=True)


def ours_ssd(x: Inputs) -> Tensor:
    return ssd_scan(**x, dt_softplus=True)[0]
