//! Summaries of the row arguments, which a fit needs before it reads the activations.

use numpy::{IntoPyArray, PyArray1, PyReadonlyArray1};
use pyo3::prelude::*;
use vortex_core::atlas;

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
