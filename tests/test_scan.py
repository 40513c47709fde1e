"""The NumPy entry point on each instruction set, against the formula in float64."""

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import vortex_rs as vx

LIMITS = {np.float64: 1e-12, np.float32: 5e-5, np.float16: 2e-3, ml_dtypes.bfloat16: 1.6e-2}


def naive(u, delta, A, B, C, D, z, delta_bias, initial_state, reset, mask, scale_input):
    B, C = (each.repeat(len(A) // each.shape[2], 2) for each in (B, C))
    h, y, dts = initial_state.copy(), np.zeros(u.shape), np.logaddexp(0, delta + delta_bias)
    for b, t in np.argwhere(mask):
        dt = dts[b, t, :, None]
        drive = (dt if scale_input else 1) * B[b, t] * u[b, t, :, None]
        h[b] = np.exp(dt * A) * (0 if reset[b, t] else h[b]) + drive
        y[b, t] = ((C[b, t] * h[b]).sum(1) + D * u[b, t]) * z[b, t] / (1 + np.exp(-z[b, t]))
    return y, h


@given(
    shape=st.tuples(st.integers(1, 3), st.integers(1, 140), st.integers(1, 40), st.integers(1, 21)),
    groups=st.integers(1, 3),
    dtype=st.sampled_from(list(LIMITS)),
    order=st.sampled_from("CF"),
    scale_input=st.booleans(),
)
def test_matches_the_formula(isa, shape, groups, dtype, order, scale_input):
    (batch, length, width, n), rng = shape, np.random.default_rng(shape)
    dim = width * groups
    shapes = dict.fromkeys(["u", "delta", "z"], (batch, length, dim))
    shapes |= dict.fromkeys("BC", (batch, length, groups, n))
    shapes |= {"D": dim, "delta_bias": dim, "initial_state": (batch, dim, n)}
    arrays = {name: rng.normal(size=size) for name, size in shapes.items()}
    arrays["A"] = -(10 ** rng.uniform(-3, 1, (dim, n)))
    arrays = {name: array.astype(dtype, order) for name, array in arrays.items()}
    flags = {"reset": rng.random((batch, length)) < 0.03, "mask": rng.random((batch, length)) < 0.9}
    flags["scale_input"] = scale_input
    y, state = vx.selective_scan(**arrays, **flags, delta_softplus=True)
    want = naive(**{name: array.astype(np.float64) for name, array in arrays.items()}, **flags)
    assert (y.dtype, state.dtype) == (dtype, np.float64 if dtype == np.float64 else np.float32)
    for got, exact in zip((y, state), want, strict=True):
        assert np.abs(got - exact).max() <= LIMITS[got.dtype.type] * np.abs(exact).max()


def test_offsets_past_32_bits(tmp_path):
    sparse = np.memmap(tmp_path / "u", np.float16, "w+", shape=(3, 2**30 + 64))
    sparse[:, :16] = [[1], [2], [4]]
    u, ones = sparse[None, :, :16], np.ones((1, 3, 1))
    y, _ = vx.selective_scan(u, u, np.zeros((16, 1)), ones, ones, scale_input=False)
    assert (y[0].T == [1, 3, 7]).all()


def test_bad_dtypes_and_instruction_sets(monkeypatch):
    ones = np.ones((1, 1, 1))
    with pytest.raises(TypeError, match="delta has dtype int64"):
        vx.selective_scan(ones, ones.astype(int), ones[0], ones, ones)
    with pytest.raises(TypeError, match="mask has dtype float64"):
        vx.selective_scan(ones, ones, ones[0], ones, ones, mask=ones[0])
    monkeypatch.setenv("VORTEX_RS_ISA", "sse9")
    with pytest.raises(ValueError, match="VORTEX_RS_ISA"):
        vx.selective_scan(ones, ones, ones[0], ones, ones)
