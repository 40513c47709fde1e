"""mamba_ssm's function for a whole first-generation layer."""

from torch import Tensor

from vortex_rs._core.shapes import expect_axes, expect_shape
from vortex_rs.mamba._conv import causal_conv1d_fn
from vortex_rs.mamba._nn.gated_norm import rmsnorm_fn
from vortex_rs.mamba._scan import refuse_complex, selective_scan_fn
from vortex_rs.torch._linear import linear
from vortex_rs.torch._ops import check_tensors


def mamba_inner_fn(
    xz: Tensor,
    conv1d_weight: Tensor,
    conv1d_bias: Tensor | None,
    x_proj_weight: Tensor,
    delta_proj_weight: Tensor,
    out_proj_weight: Tensor,
    out_proj_bias: Tensor | None,
    A: Tensor,
    B: Tensor | None = None,
    C: Tensor | None = None,
    D: Tensor | None = None,
    delta_bias: Tensor | None = None,
    B_proj_bias: Tensor | None = None,
    C_proj_bias: Tensor | None = None,
    delta_softplus: bool = True,
    checkpoint_lvl: int = 1,
    b_rms_weight: Tensor | None = None,
    c_rms_weight: Tensor | None = None,
    dt_rms_weight: Tensor | None = None,
    b_c_dt_rms_eps: float = 1e-6,
) -> Tensor:
    """`mamba_ssm`'s function of this name: a Mamba layer from after its first projection.

    Args:
        xz: (batch, 2·dim, length).
        conv1d_weight, conv1d_bias: (dim, 1, width) and (dim,).
        x_proj_weight: (rank + 2·n, dim), with n rows fewer for each of B and C that is given.
        delta_proj_weight: (dim, rank).
        out_proj_weight, out_proj_bias: (out, dim) and (out,).
        A, B, C, D, delta_bias, delta_softplus: As in `selective_scan_fn`.
        B_proj_bias, C_proj_bias: (n,), for a B or C that is projected.
        checkpoint_lvl: It tunes the original's memory, and changes nothing here.
        b_rms_weight, c_rms_weight, dt_rms_weight: (n,), (n,) and (dim,): the weights of RMS norms
            of a projected B, C and delta.

    Returns:
        (batch, length, out).
    """
    refuse_complex(A)
    weights = {
        "conv1d_weight": (conv1d_weight, "dim 1 width"),
        "x_proj_weight": (x_proj_weight, "rows dim"),
        "delta_proj_weight": (delta_proj_weight, "dim rank"),
        "out_proj_weight": (out_proj_weight, "out dim"),
        "A": (A, "dim n"),
    }
    check_tensors({"xz": xz} | {name: weight for name, (weight, _) in weights.items()})
    for name, (weight, axes) in weights.items():
        expect_axes(name, weight, axes)
    expect_axes("xz", xz, "batch 2·dim length")
    (dim, n), rank, out = A.shape, delta_proj_weight.shape[1], out_proj_weight.shape[0]
    expect_shape("xz", xz, "batch 2·dim length", xz.shape[0], 2 * dim, xz.shape[2])
    # As in the original, B is the first n rows after delta's and C the last n, whatever is between.
    rows = max(x_proj_weight.shape[0], rank + n * ((B is None) + (C is None)))
    sizes = {"dim": dim, "n": n, "rank": rank, "out": out, "rows": rows}
    sizes |= {"1": 1, "width": conv1d_weight.shape[2]}
    vectors = {
        "conv1d_bias": (conv1d_bias, "dim"),
        "out_proj_bias": (out_proj_bias, "out"),
        "B_proj_bias": (B_proj_bias, "n"),
        "C_proj_bias": (C_proj_bias, "n"),
        "b_rms_weight": (b_rms_weight, "n"),
        "c_rms_weight": (c_rms_weight, "n"),
        "dt_rms_weight": (dt_rms_weight, "dim"),
    }
    check_tensors({"xz": xz}, **{name: vector for name, (vector, _) in vectors.items()})
    for name, (tensor, axes) in (*weights.items(), *vectors.items()):
        expect_shape(name, tensor, axes, *(sizes[axis] for axis in axes.split()))
    for letter, given in (("B", B), ("C", C)):
        for name in (f"{letter}_proj_bias", f"{letter.lower()}_rms_weight"):
            if given is not None and vectors[name][0] is not None:
                raise ValueError(f"{name} is for a projected {letter}, but {letter} is given")

    def finish(series: Tensor, bias: Tensor | None, norm: Tensor | None) -> Tensor:
        series = series if bias is None else series + bias.to(series.dtype)
        return (series if norm is None else rmsnorm_fn(series, norm, None, eps=b_c_dt_rms_eps)).mT

    x, z = xz.chunk(2, 1)
    u = causal_conv1d_fn(x, conv1d_weight.squeeze(1), conv1d_bias, activation="silu")
    projected = linear(u.mT, x_proj_weight)
    delta = finish(linear(projected[..., :rank], delta_proj_weight), None, dt_rms_weight)
    B = finish(projected[..., rank : rank + n], B_proj_bias, b_rms_weight) if B is None else B
    C = finish(projected[..., -n:], C_proj_bias, c_rms_weight) if C is None else C
    y = selective_scan_fn(u, delta, A, B, C, D, z, delta_bias, delta_softplus)
    bias = None if out_proj_bias is None else out_proj_bias.to(out_proj_weight.dtype)
    return linear(y.mT, out_proj_weight, bias)
