//! The joint fit of the design's slopes and the token effects.

use numpy::{IntoPyArray, PyArray1, PyReadonlyArray1, PyReadwriteArray2, PyUntypedArrayMethods};
use pyo3::prelude::*;
use vortex_core::atlas::{self, Effects, Model};

use super::convert::to_numpy;
use super::groups::GroupSums;
use super::moments::Moments;
use crate::runtime::threads::Threads;
use crate::runtime::{CtrlC, run};

/// The attributes of the Python class `Problem`.
#[derive(FromPyObject)]
pub struct Problem<'py> {
    moments: Bound<'py, Moments>,
    sums: PyRef<'py, GroupSums>,
    layers: Vec<usize>,
    constants: Vec<Option<PyReadonlyArray1<'py, f64>>>,
    fourier: usize,
    ridge: f64,
    shrinkage: f64,
}

#[pyclass(frozen, get_all, module = "vortex_rs._native")]
pub struct JointFit {
    intercept: Py<PyArray1<f64>>,
    slopes: Py<numpy::PyArray2<f64>>,
    rank: usize,
    factorization: &'static str,
    left: Py<PyArray1<f64>>,
    left_by_effects: Py<PyArray1<f64>>,
    noise_left: f64,
}

/// Writes the effects to `table`.
#[pyfunction]
pub fn regress_jointly(
    py: Python,
    problem: Problem,
    mut table: PyReadwriteArray2<f64>,
    threads: Threads,
) -> PyResult<JointFit> {
    let Problem { moments, sums, layers, constants, fourier, ridge, shrinkage } = problem;
    let (moments, count, table) = (&moments.get().0, table.shape()[0], table.as_slice_mut()?);
    let columns: Vec<usize> = (0..moments.columns()).collect();
    let model = Model { columns: &columns, fourier, intercept: 1.0, ridge };
    let slices = constants.iter().map(|values| values.as_ref().map(|v| v.as_slice()).transpose());
    let constants = slices.collect::<Result<_, _>>()?;
    let effects = Effects { sums: &sums.0, count, layers: &layers, constants, shrinkage };
    let fit = run(py, threads, CtrlC::Stops, |workers| {
        atlas::regress_jointly(workers, moments, &model, &effects, table)
    })?;
    let vector = |values: Vec<f64>| values.into_pyarray(py).unbind();
    Ok(JointFit {
        slopes: to_numpy(py, &fit.regression.slopes).unbind(),
        intercept: vector(fit.regression.intercept),
        rank: fit.regression.rank,
        factorization: fit.regression.factorization.name(),
        left: vector(fit.left),
        left_by_effects: vector(fit.left_by_effects),
        noise_left: fit.noise_left,
    })
}
