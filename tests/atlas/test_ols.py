import re
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import vortex_rs as vx
from tests.atlas.corpus import share, svd_residual


@pytest.mark.parametrize("name", ["Longley", "Norris", "Wampler1", "Wampler2"])
def test_nist_certified_values(shared_data, name):
    path = shared_data / "nist" / f"{name}.dat"
    text, data = path.read_text(), np.loadtxt(path, skiprows=60)
    certified = [float(value) for value in re.findall(r"^\s+B\d+\s+(\S+)", text, re.M)]
    z = np.column_stack([np.ones(len(data)), data[:, 1:]])
    if name.startswith("Wampler"):
        z = data[:, 1:] ** np.arange(6)
    fit = vx.fit_ols(data[:, :1], z)
    assert_allclose(fit.coefficients[:, 0], certified, rtol=1e-6)
    r_squared = float(re.search(r"R-Squared\s+(\S+)", text)[1])
    assert fit.variance_absorbed == pytest.approx(r_squared, abs=1e-9)


def exact_fit(x, z, ridge):
    """The coefficients and the share absorbed, by Gauss-Jordan elimination in rational numbers."""
    x, z = (np.vectorize(Fraction, otypes=[object])(each.astype(float)) for each in (x, z))
    size = z.shape[1]
    system = np.hstack([z.T @ z + Fraction(ridge) * np.eye(size, dtype=object), z.T @ x])
    for i in range(size):
        pivot_row = system[i] / system[i, i]
        system -= np.outer(system[:, i], pivot_row)
        system[i] = pivot_row
    coefficients = system[:, size:]
    left, total = ((x - each) ** 2 for each in (z @ coefficients, x.sum(0) / len(x)))
    return coefficients.astype(float), float(1 - left.sum() / total.sum())


def polynomial(start, degree):
    return np.arange(start, start + 21.0)[:, None] ** np.arange(degree + 1)


STEPS = np.arange(21.0)
# Each design, and the relative error allowed in its coefficients. The normal equations lose digits
# as the square of the condition number of the centred and scaled columns.
DESIGNS = {
    "line": (polynomial(0, 1), 1e-13),
    "through the origin": (polynomial(1, 2)[:, 1:], 1e-12),
    "quintic": (polynomial(0, 5), 1e-8),
    "degree 7": (polynomial(0, 7), 1e-5),
    "quadratic in calendar years": (polynomial(1950, 2), 1e-8),
    "timestamps": (np.c_[np.ones(21), 4e9 + 60 * STEPS, STEPS % 3], 1e-8),
    "scales 18 orders apart": (polynomial(0, 2) * [1, 1e-9, 1e9], 1e-12),
    "nearly collinear": (np.c_[np.ones(21), STEPS, STEPS + 2**-10 * (STEPS % 2)], 1e-6),
}


@pytest.mark.parametrize("ridge", [0.0, 0.5])
@pytest.mark.parametrize("name", DESIGNS)
def test_coefficients_match_exact_rational_arithmetic(isa, name, ridge):
    z, limit = DESIGNS[name]
    x = np.c_[STEPS**3 % 17, 1000 * np.cos(STEPS)]
    coefficients, absorbed = exact_fit(x, z, ridge)
    fit = vx.fit_ols(x, z, ridge=ridge)
    assert fit.rank == z.shape[1]
    assert_allclose(fit.coefficients, coefficients, rtol=limit)
    assert fit.variance_absorbed == pytest.approx(absorbed, abs=1e-8)


def test_a_planted_quintic_is_recovered_under_a_large_residual(isa):
    """Sixth differences annihilate a quintic, so their weights are orthogonal to every column."""
    z, planted = polynomial(0, 5), np.array([[3.0], [-2], [5], [1], [-4], [2]])
    residual = 1000 * np.convolve(STEPS[:15] % 4 - 1, [1, -6, 15, -20, 15, -6, 1])[:, None]
    x = z @ planted + residual
    fit = vx.fit_ols(x, z)
    assert_allclose(fit.coefficients, planted, rtol=1e-6)
    assert_allclose(fit.residual(x, z), residual, atol=1e-4)


@pytest.mark.parametrize(
    ("a", "method"),
    [([[4, 1], [1, 3]], "llt"), ([[2, 1], [1, -3]], "ldlt"), ([[0, 1], [1, 0]], "lblt")],
)
@pytest.mark.parametrize("b", [[1.0, 2.0], [[1.0, 0.0, 3.0], [2.0, 5.0, -1.0]]])
def test_each_factorization_is_reached(a, method, b):
    solution, factorization = vx.solve_symmetric(a, b)
    assert factorization == method
    assert_allclose(solution, np.linalg.solve(a, b), rtol=1e-14, atol=1e-15)


def test_consistent_semidefinite_system_drops_an_unknown():
    solution, factorization = vx.solve_symmetric([[1, 1], [1, 1]], [2, 2])
    assert factorization == "ldlt"
    assert sorted(solution) == [0, 2]


@given(size=st.integers(1, 40), seed=st.integers(0, 99))
def test_indefinite_systems(size, seed):
    rng = np.random.default_rng(seed)
    half, b = rng.normal(size=(size, size)), rng.normal(size=size)
    assert_allclose((half + half.T) @ vx.solve_symmetric(half + half.T, b)[0], b, atol=1e-8)


@pytest.mark.parametrize(
    ("a", "b", "message"),
    [
        ([[1, 1], [1, 1]], [1, 2], "singular"),
        ([[1, 2], [3, 1]], [1, 2], "not symmetric"),
        ([[1, 0], [0, np.nan]], [1, 2], "a has NaN or infinity in row 1"),
        ([[1, 0], [0, 1]], [1, 2, 3], "b has shape"),
        ([[1, 0, 0], [0, 1, 0]], [1, 2], "a has shape"),
    ],
)
def test_bad_systems(a, b, message):
    with pytest.raises(ValueError, match=message):
        vx.solve_symmetric(a, b)


@given(
    rows=st.integers(30, 700),
    dims=st.integers(1, 40),
    columns=st.integers(1, 21),
    intercept=st.none() | st.integers(0, 20),
    ridge=st.sampled_from([0.0, 0.3, 50.0]),
)
def test_fit_is_the_formula(isa, rows, dims, columns, intercept, ridge):
    rng = np.random.default_rng(rows)
    z, x = rng.normal(1, 1, (rows, columns)), rng.normal(2, 1, (rows, dims))
    if intercept is not None:
        z[:, intercept % columns] = -2.5
    fit = vx.fit_ols(x, z, ridge=ridge)
    want = np.linalg.solve(z.T @ z + ridge * np.eye(columns), z.T @ x)
    assert_allclose(fit.coefficients, want, atol=1e-9)
    assert_allclose(fit.residual(x, z), x - z @ want, atol=1e-9)
    assert fit.variance_absorbed == pytest.approx(share(x, x - z @ want), abs=1e-9)
    assert_allclose(fit.per_dim_absorbed, 1 - np.mean((x - z @ want) ** 2, 0) / x.var(0), atol=1e-9)
    assert (fit.rank, fit.n_design, fit.factorization) == (columns, columns, "llt")


@pytest.mark.parametrize("kind", ["repeated", "constant", "zero", "wide"])
def test_deficient_designs_are_flagged_and_exact(rng, kind):
    x, z = rng.normal(size=(50, 7)), np.column_stack([np.ones(50), rng.normal(size=(50, 3))])
    extra = {
        "repeated": z[:, 2],
        "constant": np.full(50, 0.1),
        "zero": np.zeros(50),
        "wide": rng.normal(size=(50, 70)),
    }
    z = np.column_stack([z, extra[kind]])
    fit = vx.fit_ols(x, z)
    assert fit.design_rank_deficient
    assert fit.rank == np.linalg.matrix_rank(z)
    assert_allclose(fit.residual(x, z), svd_residual(x, z), atol=1e-8)


def test_a_constant_dim_absorbs_nothing(rng):
    x = np.column_stack([np.full(40, 0.1), rng.normal(size=40)])
    assert vx.fit_ols(x, np.column_stack([np.ones(40), np.arange(40)])).per_dim_absorbed[0] == 0


def test_bad_fits():
    x, z = np.ones((5, 2)), np.ones((5, 1))
    with pytest.raises(ValueError, match="z has shape"):
        vx.fit_ols(x, z[:4])
    with pytest.raises(ValueError, match="ridge"):
        vx.fit_ols(x, z, ridge=-1)
    with pytest.raises(ValueError, match="no rows"):
        vx.fit_ols(x[:0], z[:0])
    with pytest.raises(ValueError, match="limit is 4,096"):
        vx.fit_ols(x, np.ones((5, 4097)))
    z[3] = np.inf
    with pytest.raises(ValueError, match="z has NaN or infinity in row 3"):
        vx.fit_ols(x, z)
