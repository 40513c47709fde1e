//! Subtracts a prediction, or adds it.

use numpy::{PyReadonlyArray1, PyReadonlyArray2};
use pyo3::prelude::*;
use vortex_core::atlas::{self, Prediction};

use super::design::Design;
use crate::array::Array;
use crate::runtime::run;

#[pyclass(frozen, module = "vortex_rs._native")]
pub struct Predictor(atlas::Predictor);

#[pymethods]
impl Predictor {
    #[new]
    fn new(
        py: Python,
        design: Design,
        constant: PyReadonlyArray1<f64>,
        slopes: PyReadonlyArray2<f64>,
        threads: usize,
    ) -> PyResult<Self> {
        let (waves, constant, slopes) =
            (design.borrow()?.waves, constant.as_slice()?, slopes.as_slice()?);
        run(py, threads, true, |workers| atlas::Predictor::new(workers, &waves, constant, slopes))
            .map(Predictor)
    }

    /// With a `dry_run`, nothing is written unless everything will be.
    #[allow(clippy::too_many_arguments)]
    fn apply(
        &self,
        py: Python,
        x: Array,
        design: Design,
        rows: PyReadonlyArray1<usize>,
        sign: f64,
        out: Array,
        dry_run: bool,
        threads: usize,
    ) -> PyResult<()> {
        let (lookups, design) = (design.lookups()?, design.borrow()?);
        let prediction = Prediction { predictor: &self.0, design, lookups, sign };
        let (x, rows, out) = (x.view(), rows.as_slice()?, out.output()?);
        let pass = |interruptible, check_only| {
            run(py, threads, interruptible, |workers| {
                atlas::apply(workers, &x, &prediction, rows, &out, check_only)
            })
        };
        if dry_run {
            pass(true, true)?;
        }
        pass(!dry_run, false)
    }
}
