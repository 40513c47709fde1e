"""The shape rules of the selective scan, shared by NumPy and every torch backend."""

from typing import Any

MAX_N = 1024


def expect_shape(name: str, array: Any, axes: str, *sizes: int, hint: str = "") -> None:
    """Raises unless `array` is None or has the `sizes`, which `axes` names, separated by spaces."""
    if array is not None and array.shape != sizes:
        expected = ", ".join(f"{a}={size}" for a, size in zip(axes.split(), sizes, strict=True))
        raise ValueError(f"{name} has shape {tuple(array.shape)}; expected ({expected}).{hint}")


def expect_axes(name: str, array: Any, axes: str) -> None:
    if array.ndim != len(axes.split()):
        expected = ", ".join(axes.split())
        raise ValueError(f"{name} has shape {tuple(array.shape)}; expected ({expected})")


def check_n(n: int, name: str = "A") -> None:
    if not 1 <= n <= MAX_N:
        raise ValueError(f"{name} has n={n} states per channel; expected 1 to {MAX_N:,}")


def check_groups(name: str, groups: int, dim: int) -> None:
    if groups == 0 or dim % groups != 0:
        raise ValueError(f"{name} has {groups} groups, which do not divide dim={dim}")


def check_shapes(x: Any) -> None:
    """Checks the shapes of the scan's arguments, which are the attributes of `x`."""
    u, A = x.u, x.A
    if u.ndim != 3 or A.ndim != 2:
        expect_axes("u", u, "batch length dim")
        expect_axes("A", A, "dim n")
    (batch, length, dim), (rows, n) = u.shape, A.shape
    if rows != dim:
        hint = " For the (batch, dim, length) layout use vortex_rs.mamba."
        expect_shape("A", A, "dim n", dim, n, hint=hint if rows == length else "")
    check_n(n)
    expect_shape("delta", x.delta, "batch length dim", batch, length, dim)
    expect_shape("z", x.z, "batch length dim", batch, length, dim)
    for name, array in (("B", x.B), ("C", x.C)):
        if array.ndim == 4:
            groups = array.shape[2]
            expect_shape(name, array, "batch length groups n", batch, length, groups, n)
            check_groups(name, groups, dim)
        elif array.shape != (batch, length, n):
            swapped = array.shape == (batch, n, length)
            hint = " For the (batch, n, length) layout use vortex_rs.mamba." if swapped else ""
            expect_shape(name, array, "batch length n", batch, length, n, hint=hint)
    expect_shape("D", x.D, "dim", dim)
    expect_shape("delta_bias", x.delta_bias, "dim", dim)
    expect_shape("initial_state", x.initial_state, "batch dim n", batch, dim, n)
    expect_shape("reset", x.reset, "batch length", batch, length)
    expect_shape("mask", x.mask, "batch length", batch, length)
