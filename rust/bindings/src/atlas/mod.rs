//! The atlas: designs, moments, solves and residuals.

use numpy::ndarray::Array2;
use numpy::{
    IntoPyArray, PyArray1, PyArray2, PyArrayMethods, PyReadonlyArray1, PyReadonlyArray2,
    PyUntypedArrayMethods,
};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use vortex_core::atlas::{self, Mat, MatRef, Mean, Model, Prediction};

use crate::array::{Array, view};
use crate::runtime::{run, value_error};

type Vector<'py> = Bound<'py, PyArray1<f64>>;
type Matrix<'py> = Bound<'py, PyArray2<f64>>;

/// Borrows a matrix in C order.
fn matrix<'a>(array: &'a PyReadonlyArray2<f64>) -> PyResult<MatRef<'a, f64>> {
    Ok(MatRef::from_row_major_slice(array.as_slice()?, array.shape()[0], array.shape()[1]))
}

fn to_numpy<'py>(py: Python<'py>, matrix: &Mat<f64>) -> Matrix<'py> {
    Array2::from_shape_fn(matrix.shape(), |index| matrix[index]).into_pyarray(py)
}

/// The attributes of `vortex_rs.atlas._design.Design`.
#[derive(FromPyObject)]
pub struct Design<'py> {
    angles: Vec<f64>,
    positions: PyReadonlyArray1<'py, i64>,
    bounds: (i64, i64),
    degree: usize,
    frequency: PyReadonlyArray1<'py, f64>,
    covariates: Option<Array>,
    is_whole_design: bool,
}

impl Design<'_> {
    fn borrow(&self) -> PyResult<atlas::Design<'_>> {
        Ok(atlas::Design {
            angles: &self.angles,
            positions: self.positions.as_slice()?,
            bounds: self.bounds,
            degree: self.degree,
            frequency: self.frequency.as_slice()?,
            covariates: view(&self.covariates),
            covariates_name: if self.is_whole_design { "z" } else { "covariates" },
        })
    }
}

#[pyfunction]
pub fn design_matrix<'py>(py: Python<'py>, design: Design, rows: usize) -> PyResult<Matrix<'py>> {
    let design = design.borrow()?;
    let matrix = py.detach(|| {
        let mut matrix = Array2::ones((rows, 1 + design.columns()));
        for (row, columns) in matrix.rows_mut().into_iter().enumerate() {
            design.row(row, &mut columns.into_slice().unwrap_or_default()[1..]);
        }
        matrix
    });
    Ok(matrix.into_pyarray(py))
}

/// Immutable, so that a failed update cannot leave a fitter half changed.
#[pyclass(frozen, module = "vortex_rs._native")]
pub struct Moments(atlas::Moments);

#[pymethods]
impl Moments {
    #[new]
    fn new(count: u64, parts: [Vector; 7]) -> PyResult<Self> {
        // An unpickled array may be unaligned, and its copy is not.
        let part = |i: usize| -> PyResult<Vec<f64>> {
            Ok(parts[i].call_method0("copy")?.cast::<PyArray1<f64>>()?.to_vec()?)
        };
        let z = Mean { origin: part(0)?, offset: part(1)? };
        let x = Mean { origin: part(2)?, offset: part(3)? };
        Ok(Moments(atlas::Moments { count, z, x, zz: part(4)?, zx: part(5)?, xx: part(6)? }))
    }

    fn __getnewargs__<'py>(&self, py: Python<'py>) -> (u64, [Vector<'py>; 7]) {
        let atlas::Moments { count, z, x, zz, zx, xx } = &self.0;
        let parts = [&z.origin, &z.offset, &x.origin, &x.offset, zz, zx, xx];
        (*count, parts.map(|part| PyArray1::from_slice(py, part)))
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
        let mut merged = self.0.clone();
        merged.merge(&other.0);
        match merged.is_finite() {
            true => Ok(Moments(merged)),
            false => Err(PyValueError::new_err(
                "x or the design is too large: a sum of squares overflows float64",
            )),
        }
    }

    fn restandardised(&self, first: usize, degree: usize, shift: f64, scale: f64) -> Self {
        let mut converted = self.0.clone();
        converted.restandardise(first, degree, shift, scale);
        Moments(converted)
    }

    /// Gives the intercept's coefficient, the slopes, the rank and the factorization.
    fn regress<'py>(
        &self,
        py: Python<'py>,
        columns: Vec<usize>,
        fourier: usize,
        intercept: f64,
        ridge: f64,
    ) -> PyResult<(Vector<'py>, Matrix<'py>, usize, &'static str)> {
        let model = Model { columns: &columns, fourier, intercept, ridge };
        let fit = py.detach(|| atlas::regress(&self.0, &model)).map_err(value_error)?;
        let slopes = to_numpy(py, &fit.slopes);
        Ok((fit.intercept.into_pyarray(py), slopes, fit.rank, fit.factorization.name()))
    }

    fn residual_squares<'py>(
        &self,
        py: Python<'py>,
        constant: PyReadonlyArray1<f64>,
        slopes: PyReadonlyArray2<f64>,
    ) -> PyResult<Vector<'py>> {
        let (constant, slopes) = (constant.as_slice()?, matrix(&slopes)?);
        Ok(py.detach(|| atlas::residual_squares(&self.0, constant, slopes)).into_pyarray(py))
    }
}

#[pyfunction]
pub fn accumulate(
    py: Python,
    x: Array,
    design: Design,
    rows: PyReadonlyArray1<usize>,
    threads: usize,
) -> PyResult<Moments> {
    let (x, design, rows) = (x.view(), design.borrow()?, rows.as_slice()?);
    run(py, threads, true, |workers| atlas::accumulate(workers, &x, &design, rows)).map(Moments)
}

#[pyfunction]
pub fn norms(py: Python, x: Array, out: Array, threads: usize) -> PyResult<()> {
    let (x, out) = (x.view(), out.output()?);
    run(py, threads, true, |workers| atlas::norms(workers, &x, &out))
}

/// The attributes of `vortex_rs.atlas._apply.Predictor`.
#[derive(FromPyObject)]
pub struct Predictor<'py> {
    design: Design<'py>,
    constant: PyReadonlyArray1<'py, f64>,
    slopes: PyReadonlyArray2<'py, f64>,
    sinks: Vec<Option<PyReadonlyArray1<'py, f64>>>,
    sign: f64,
}

/// If `out` is `precious`, nothing is written unless everything will be.
#[pyfunction]
pub fn apply(
    py: Python,
    x: Array,
    predictor: Predictor,
    rows: PyReadonlyArray1<usize>,
    out: Array,
    precious: bool,
    threads: usize,
) -> PyResult<()> {
    let sinks =
        predictor.sinks.iter().map(|mean| mean.as_ref().map(|mean| mean.as_slice()).transpose());
    let prediction = Prediction {
        design: predictor.design.borrow()?,
        constant: predictor.constant.as_slice()?,
        slopes: predictor.slopes.as_slice()?,
        sinks: sinks.collect::<Result<_, _>>()?,
        sign: predictor.sign,
    };
    let (x, rows, out) = (x.view(), rows.as_slice()?, out.output()?);
    if precious {
        run(py, threads, true, |workers| atlas::apply(workers, &x, &prediction, rows, &out, true))?;
    }
    run(py, threads, !precious, |workers| atlas::apply(workers, &x, &prediction, rows, &out, false))
}

#[pyfunction]
pub fn solve_symmetric<'py>(
    py: Python<'py>,
    a: PyReadonlyArray2<f64>,
    b: PyReadonlyArray2<f64>,
) -> PyResult<(Matrix<'py>, &'static str)> {
    let (a, b) = (matrix(&a)?, matrix(&b)?);
    let (x, factorization) = py.detach(|| atlas::solve_symmetric(a, b)).map_err(value_error)?;
    Ok((to_numpy(py, &x), factorization.name()))
}
