//! The atlas: designs, moments, solves and residuals.

use numpy::ndarray::Array2;
use numpy::{
    IntoPyArray, PyArray1, PyArray2, PyReadonlyArray1, PyReadonlyArray2, PyUntypedArrayMethods,
};
use pyo3::prelude::*;
use vortex_core::atlas::{self, Mat, MatRef};

use crate::runtime::python_error;

mod design;
mod groups;
mod moments;
mod outliers;
mod predictor;

pub use design::design_matrix;
pub use groups::{GroupSums, JointFit, regress_jointly};
pub use moments::{Moments, accumulate, accumulate_for_fit};
pub use outliers::{Histogram, norms};
pub use predictor::Predictor;

type Vector<'py> = Bound<'py, PyArray1<f64>>;
type Matrix<'py> = Bound<'py, PyArray2<f64>>;

/// Borrows a matrix in C order.
fn matrix<'a>(array: &'a PyReadonlyArray2<f64>) -> PyResult<MatRef<'a, f64>> {
    Ok(MatRef::from_row_major_slice(array.as_slice()?, array.shape()[0], array.shape()[1]))
}

fn to_numpy<'py>(py: Python<'py>, matrix: &Mat<f64>) -> Matrix<'py> {
    Array2::from_shape_fn(matrix.shape(), |index| matrix[index]).into_pyarray(py)
}

#[pyfunction]
pub fn extent(
    values: PyReadonlyArray1<i64>,
    rows: PyReadonlyArray1<usize>,
) -> PyResult<(i64, i64)> {
    Ok(atlas::extent(values.as_slice()?, rows.as_slice()?))
}

#[pyfunction]
pub fn distinct<'py>(
    py: Python<'py>,
    values: PyReadonlyArray1<i64>,
    rows: PyReadonlyArray1<usize>,
    extent: (i64, i64),
) -> PyResult<Bound<'py, PyArray1<i64>>> {
    let values = values.as_slice()?;
    Ok(atlas::distinct(rows.as_slice()?, extent, |row| values[row]).into_pyarray(py))
}

#[pyfunction]
pub fn spread(
    values: PyReadonlyArray1<f64>,
    keys: Option<PyReadonlyArray1<i64>>,
    rows: PyReadonlyArray1<usize>,
) -> PyResult<[f64; 4]> {
    let keys = keys.as_ref().map(|keys| keys.as_slice()).transpose()?;
    Ok(atlas::spread(values.as_slice()?, keys, rows.as_slice()?))
}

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
