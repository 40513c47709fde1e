//! The solver of symmetric systems.

use numpy::PyReadonlyArray2;
use pyo3::prelude::*;
use vortex_core::atlas;

use super::convert::{Matrix, matrix, to_numpy};
use crate::runtime::python_error;

#[pyfunction]
pub fn solve_symmetric<'py>(
    py: Python<'py>,
    a: PyReadonlyArray2<f64>,
    b: PyReadonlyArray2<f64>,
) -> PyResult<(Matrix<'py>, &'static str)> {
    let (a, b) = (matrix(&a)?, matrix(&b)?);
    let (x, factorization) = py.detach(|| atlas::solve_symmetric(a, b)).map_err(python_error)?;
    Ok((to_numpy(py, &x), factorization.name()))
}
