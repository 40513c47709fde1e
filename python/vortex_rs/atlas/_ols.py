"""Least squares on any design, and the symmetric solve behind it."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from vortex_rs import _native
from vortex_rs._core import arrays, checks
from vortex_rs._core.arrays import Array
from vortex_rs._core.errors import RowError
from vortex_rs._core.pickles import State, current_state, with_version
from vortex_rs.atlas._apply import apply
from vortex_rs.atlas._config import MAX_COLUMNS, check_size
from vortex_rs.atlas._design import Design, Given
from vortex_rs.atlas._rows import Activations, as_sequences


@dataclass(frozen=True, eq=False, repr=False)
class Fit:
    """The results that `OlsFit` and `Atlas` have in common. The arrays are read-only."""

    coefficients: NDArray[np.float64]
    variance_absorbed: float
    per_dim_absorbed: NDArray[np.float64]
    rank: int
    factorization: str

    def __post_init__(self) -> None:
        # Arrays from a file or from Dask's pickles may not be aligned.
        for name in ("coefficients", "per_dim_absorbed"):
            vars(self)[name] = arrays.dense(vars(self)[name], np.float64)
            vars(self)[name].flags.writeable = False

    def __getstate__(self) -> State:
        return with_version(vars(self))

    def __setstate__(self, state: State) -> None:
        vars(self).update(current_state(self, state))
        self.__post_init__()

    @property
    def n_design(self) -> int:
        """The number of design columns."""
        return len(self.coefficients)

    @property
    def design_rank_deficient(self) -> bool:
        """Whether `rank < n_design`. That is usual: the dependent columns are left out."""
        return self.rank < self.n_design

    def __repr__(self) -> str:
        return (
            f"{type(self).__name__}(variance_absorbed={self.variance_absorbed:.6g}, "
            f"rank={self.rank}, n_design={self.n_design}, dims={self.coefficients.shape[1]})"
        )


@dataclass(frozen=True, eq=False, repr=False)
class OlsFit(Fit):
    """The result of `fit_ols`.

    Attributes:
        coefficients: (columns, dims) float64, for z as given. A dropped column's are 0.
        variance_absorbed: 1 − Σ‖residual‖² / Σ‖x − mean‖². With ridge or without an intercept it
            can be negative.
        per_dim_absorbed: (dims,): the same for each dim, and 0 for a constant one.
        rank: The rank of z, whatever the ridge.
        factorization: "llt", "ldlt" or "lblt": the method that solved the normal equations.
    """

    def residual(self, x: Any, z: ArrayLike) -> Any:
        """`x − z @ coefficients`, computed in float64 and rounded once.

        `x` is (rows, dims) and `z` is (rows, columns). The result is like `x`, in float32, or
        float64 if `x` is. A tensor keeps its gradient.
        """
        data, design, columns = _arguments(x, z)
        data.require_dims(self.coefficients.shape[1])
        if columns != self.n_design:
            raise ValueError(f"z has {columns} columns; the fit had {self.n_design}")
        predictor = _native.Predictor(design, np.zeros(data.dims), self.coefficients, data.threads)
        result = apply(predictor, design, data, data.rows, -1.0)
        if data.is_tensor and arrays.is_differentiated(x, z):
            from vortex_rs.atlas._gradient import with_gradient

            return with_gradient(result, x, z, -self.coefficients)
        return result


def fit_ols(x: Any, z: ArrayLike, *, ridge: float = 0.0) -> OlsFit:
    """Fits `(zᵀz + ridge·I)⁻¹ zᵀx` in float64, in one pass and without copying `x`.

    No column is added. The first non-zero constant column of `z` is the intercept; without one the
    fit goes through the origin. Columns that depend on others are dropped.

    Args:
        x: (rows, dims), a float array or tensor.
        z: (rows, columns), with up to 4,096 columns.
    """
    ridge = checks.finite("ridge", ridge, 0.0)
    data, design, columns = _arguments(x, z)
    check_size("z", columns, data.dims)
    moments = _native.accumulate(as_sequences(data.array), design, data.rows.indices, data.threads)
    index, value = moments.intercept() or (None, 0.0)
    others = [column for column in range(columns) if column != index]
    intercept, coefficients, rank, factorization = moments.regress(others, 0, value, ridge)
    share, per_dim = absorbed(moments, intercept * value, coefficients, ridge == 0 and value != 0)
    if index is not None:
        coefficients[index] = intercept
    return OlsFit(coefficients, share, per_dim, rank, factorization)


def absorbed(
    moments: _native.Moments, constant: Array, slopes: Array, is_projection: bool
) -> tuple[float, Array]:
    return shares(moments.x_squares, moments.residual_squares(constant, slopes), is_projection)


def shares(total: Array, left: Array, is_projection: bool) -> tuple[float, Array]:
    """The share of variance that a prediction absorbs: in all, and for each dim.

    Args:
        total: Each dim's sum of squares about its mean.
        left: Each dim's sum of squared residuals.
        is_projection: Whether the prediction is a projection that includes the mean. That cannot
            add variance, so any excess of `left` over `total` is rounding and is dropped.
    """
    if is_projection:
        left = np.minimum(left, total)
    per_dim = 1 - np.divide(left, total, out=np.ones_like(total), where=total > 0)
    return float(1 - left.sum() / total.sum()) if total.any() else 0.0, per_dim


def _arguments(x: Any, z: ArrayLike) -> tuple[Activations, Design, int]:
    data, columns = Activations(x, flat_only=True), arrays.numbers("z", z)
    if columns.ndim != 2 or len(columns) != len(data.rows) or columns.shape[1] == 0:
        expected = f"(rows={len(data.rows)}, columns) with at least one column"
        raise ValueError(f"z has shape {columns.shape}; expected {expected}")
    return data, Design(dense=[Given("z", as_sequences(columns))]), columns.shape[1]


def solve_symmetric(a: ArrayLike, b: ArrayLike) -> tuple[NDArray[np.float64], str]:
    """Solves `a @ x = b` by the first factorization whose pivots and residual pass their checks.

    Args:
        a: (size, size), symmetric, with size up to 4,096.
        b: (size,) or (size, k).

    Returns:
        x, float64 in the shape of `b`, and the factorization: "llt" for a positive definite
        matrix; "ldlt" where 1×1 pivots of either sign are stable, which includes a consistent
        semidefinite system (dropped unknowns are 0); otherwise "lblt".

    Raises:
        ValueError: If `a` is not symmetric, or the system has no solution.
    """
    matrix, right = arrays.numbers("a", a), arrays.numbers("b", b)
    if matrix.ndim != 2 or matrix.shape[0] != matrix.shape[1] or matrix.size == 0:
        raise ValueError(f"a has shape {matrix.shape}; expected a square matrix that is not empty")
    size = len(matrix)
    if size > MAX_COLUMNS:
        raise ValueError(f"a has {size:,} columns; the limit is {MAX_COLUMNS:,}")
    if right.ndim not in (1, 2) or len(right) != size:
        raise ValueError(f"b has shape {right.shape}; expected ({size},) or ({size}, k)")
    for name, array in (("a", matrix), ("b", right)):
        if not (finite := np.isfinite(array)).all():
            raise RowError(f"{name} has NaN or infinity in", int(np.argwhere(~finite)[0, 0]))
    columns = arrays.dense(right if right.ndim == 2 else right[:, None], np.float64)
    solution, factorization = _native.solve_symmetric(arrays.dense(matrix, np.float64), columns)
    return solution.reshape(right.shape), factorization
