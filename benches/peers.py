"""Other ways to compute the scan, with softplus, D and z, on torch tensors."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import silu, softplus

Inputs = dict[str, Tensor]


def scan_inputs(batch: int, length: int, dim: int, n: int, device: str = "cpu") -> Inputs:
    torch.manual_seed(0)
    wide, narrow = (batch, length, dim), (batch, length, n)
    shapes = {"u": wide, "delta": wide, "z": wide, "B": narrow, "C": narrow, "D": (dim,)}
    inputs = {name: torch.randn(shape, device=device) for name, shape in shapes.items()}
    return inputs | {"A": -(10 ** torch.empty(dim, n, device=device).uniform_(-3, 1))}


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
