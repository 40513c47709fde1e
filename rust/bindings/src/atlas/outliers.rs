//! The norms of rows, and their histogram.

use numpy::{PyArray1, PyReadonlyArray1};
use pyo3::prelude::*;
use vortex_core::atlas;

use super::convert::Vector;
use crate::array::Array;
use crate::runtime::threads::Threads;
use crate::runtime::{CtrlC, run};

#[pyfunction]
pub fn norms(
    py: Python,
    x: Array,
    rows: PyReadonlyArray1<usize>,
    out: Array,
    threads: Threads,
) -> PyResult<()> {
    let (x, rows, out) = (x.view(), rows.as_slice()?, out.output()?);
    run(py, threads, CtrlC::Stops, |workers| atlas::norms(workers, &x, rows, &out))
}

/// Immutable, so that a failed update cannot leave a fitter half changed.
#[pyclass(frozen, module = "vortex_rs._native")]
pub struct Histogram(pub atlas::Histogram);

#[pymethods]
impl Histogram {
    #[new]
    #[pyo3(signature = (bins = Vec::new()))]
    fn new(bins: Vec<(u32, u64)>) -> Self {
        Histogram(atlas::Histogram { bins })
    }

    fn __getnewargs__(&self) -> (Vec<(u32, u64)>,) {
        (self.0.bins.clone(),)
    }

    #[staticmethod]
    fn of(norms: PyReadonlyArray1<f64>) -> PyResult<Self> {
        Ok(Histogram(atlas::Histogram::of(norms.as_slice()?)))
    }

    fn merged(&self, other: &Self) -> Self {
        Histogram(self.0.merged(&other.0))
    }

    #[getter]
    fn count(&self) -> u64 {
        self.0.count()
    }

    #[getter]
    fn median(&self) -> f64 {
        self.0.median()
    }

    /// The upper edges of the bins that reach above `limit`, and their counts.
    fn above<'py>(&self, py: Python<'py>, limit: f64) -> (Vector<'py>, Vector<'py>) {
        let bins = || self.0.iter().rev().take_while(|&(edge, _)| edge > limit);
        let edges = PyArray1::from_iter(py, bins().map(|(edge, _)| edge));
        (edges, PyArray1::from_iter(py, bins().map(|(_, count)| count as f64)))
    }
}
