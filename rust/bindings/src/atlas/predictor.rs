//! Subtracts a prediction, or adds it.

use numpy::{PyReadonlyArray1, PyReadonlyArray2};
use pyo3::prelude::*;
use vortex_core::atlas::{self, Mode, Prediction};

use super::design::Design;
use crate::array::Array;
use crate::runtime::threads::Threads;
use crate::runtime::{CtrlC, run};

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
        threads: Threads,
    ) -> PyResult<Self> {
        let (waves, constant, slopes) =
            (design.borrow()?.waves, constant.as_slice()?, slopes.as_slice()?);
        run(py, threads, CtrlC::Stops, |workers| {
            atlas::Predictor::new(workers, &waves, constant, slopes)
        })
        .map(Predictor)
    }

    fn apply(
        &self,
        py: Python,
        x: Array,
        design: Design,
        rows: PyReadonlyArray1<usize>,
        sign: f64,
        target: Target,
    ) -> PyResult<()> {
        let (lookups, design) = (design.lookups()?, design.borrow()?);
        let prediction = Prediction { predictor: &self.0, design, lookups, sign };
        let (x, rows, out) = (x.view(), rows.as_slice()?, target.out.output()?);
        let pass = |ctrl_c, mode| {
            run(py, target.threads, ctrl_c, |workers| {
                atlas::apply(workers, &x, &prediction, rows, &out, mode)
            })
        };
        if target.dry_run {
            pass(CtrlC::Stops, Mode::Check)?;
        }
        let ctrl_c = if target.dry_run { CtrlC::Waits } else { CtrlC::Stops };
        pass(ctrl_c, target.first_row.map_or(Mode::Whole, Mode::From))
    }
}

/// The attributes of the Python class `Target`.
#[derive(FromPyObject)]
struct Target {
    out: Array,
    threads: Threads,
    dry_run: bool,
    first_row: Option<usize>,
}
