//! The moments of some rows, and the regression on those moments.

use numpy::{
    IntoPyArray, PyArray1, PyArrayMethods, PyReadonlyArray1, PyReadonlyArray2,
    PyUntypedArrayMethods,
};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use vortex_core::atlas::{self, Mean, Model};
use vortex_core::runtime::memory;

use super::convert::{Matrix, Vector, matrix, to_numpy};
use crate::runtime::python_error;

/// Immutable, so that a failed update cannot leave a fitter half changed.
#[pyclass(frozen, module = "vortex_rs._native")]
pub struct Moments(pub atlas::Moments);

impl Moments {
    fn require_room(&self, copies: usize) -> PyResult<()> {
        self.0.require_room(copies).map_err(python_error)
    }
}

#[pymethods]
impl Moments {
    #[new]
    fn new(count: u64, parts: [Vector; 7]) -> PyResult<Self> {
        memory::require(2 * parts.iter().map(|part| part.len()).sum::<usize>())
            .map_err(python_error)?;
        // An unpickled array may be unaligned, and its copy is not.
        let part = |i: usize| -> PyResult<Vec<f64>> {
            Ok(parts[i].call_method0("copy")?.cast::<PyArray1<f64>>()?.to_vec()?)
        };
        let z = Mean { origin: part(0)?, offset: part(1)? };
        let x = Mean { origin: part(2)?, offset: part(3)? };
        Ok(Moments(atlas::Moments { count, z, x, zz: part(4)?, zx: part(5)?, xx: part(6)? }))
    }

    fn __getnewargs__<'py>(&self, py: Python<'py>) -> PyResult<(u64, [Vector<'py>; 7])> {
        self.require_room(1)?;
        let atlas::Moments { count, z, x, zz, zx, xx } = &self.0;
        let parts = [&z.origin, &z.offset, &x.origin, &x.offset, zz, zx, xx];
        Ok((*count, parts.map(|part| PyArray1::from_slice(py, part))))
    }

    #[getter]
    fn count(&self) -> u64 {
        self.0.count
    }

    #[getter]
    fn x_mean<'py>(&self, py: Python<'py>) -> Vector<'py> {
        self.0.x.values().into_pyarray(py)
    }

    #[getter]
    fn x_squares<'py>(&self, py: Python<'py>) -> Vector<'py> {
        PyArray1::from_slice(py, &self.0.xx)
    }

    /// The first constant column that is not zero, and its value.
    fn intercept(&self) -> Option<(usize, f64)> {
        self.0.intercept()
    }

    fn without_design(&self) -> Self {
        Moments(self.0.without_design())
    }

    fn merged(&self, other: &Self) -> PyResult<Self> {
        self.require_room(1)?;
        let mut merged = self.0.clone();
        merged.merge(&other.0);
        match merged.is_finite() {
            true => Ok(Moments(merged)),
            false => Err(PyValueError::new_err(
                "x or the design is too large: a sum of squares overflows float64",
            )),
        }
    }

    fn restandardised(
        &self,
        first: usize,
        degree: usize,
        shift: f64,
        scale: f64,
    ) -> PyResult<Self> {
        self.require_room(2)?;
        let mut converted = self.0.clone();
        converted.restandardise(first, degree, shift, scale);
        Ok(Moments(converted))
    }

    /// Returns the intercept's coefficient, the slopes, the rank and the factorization's name.
    fn regress<'py>(
        &self,
        py: Python<'py>,
        columns: Vec<usize>,
        fourier: usize,
        intercept: f64,
        ridge: f64,
    ) -> PyResult<(Vector<'py>, Matrix<'py>, usize, &'static str)> {
        let model = Model { columns: &columns, fourier, intercept, ridge };
        let fit = py.detach(|| atlas::regress(&self.0, &model)).map_err(python_error)?;
        let slopes = to_numpy(py, &fit.slopes);
        Ok((fit.intercept.into_pyarray(py), slopes, fit.rank, fit.factorization.name()))
    }

    fn residual_squares<'py>(
        &self,
        py: Python<'py>,
        constant: PyReadonlyArray1<f64>,
        slopes: PyReadonlyArray2<f64>,
    ) -> PyResult<Vector<'py>> {
        self.require_room(3)?;
        let (constant, slopes) = (constant.as_slice()?, matrix(&slopes)?);
        Ok(py.detach(|| atlas::residual_squares(&self.0, constant, slopes)).into_pyarray(py))
    }
}
