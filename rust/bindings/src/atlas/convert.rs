//! Conversions between NumPy's matrices and faer's.

use numpy::ndarray::Array2;
use numpy::{IntoPyArray, PyArray1, PyArray2, PyReadonlyArray2, PyUntypedArrayMethods};
use pyo3::prelude::*;
use vortex_core::atlas::{Mat, MatRef};

pub type Vector<'py> = Bound<'py, PyArray1<f64>>;
pub type Matrix<'py> = Bound<'py, PyArray2<f64>>;

/// Borrows a matrix in C order.
pub fn matrix<'a>(array: &'a PyReadonlyArray2<f64>) -> PyResult<MatRef<'a, f64>> {
    Ok(MatRef::from_row_major_slice(array.as_slice()?, array.shape()[0], array.shape()[1]))
}

pub fn to_numpy<'py>(py: Python<'py>, matrix: &Mat<f64>) -> Matrix<'py> {
    Array2::from_shape_fn(matrix.shape(), |index| matrix[index]).into_pyarray(py)
}
