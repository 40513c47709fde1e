//! Mamba-2's scan.

use pyo3::prelude::*;
use vortex_core::ops::common::Checkpoints;
use vortex_core::ops::ssd::{self, Backward, Forward, Gradients, Ssd};

use super::arguments::{Lend, Masks, by_name};
use super::scan::StepInputs;
use crate::array::Array;
use crate::runtime::threads::Threads;
use crate::runtime::{CtrlC, run};

by_name! {
    struct Inputs for Ssd {
        x: Array,
        dt: Array,
        a as "A": Array,
        b as "B": Array,
        c as "C": Array,
        d as "D": Option<Array>,
        z: Option<Array>,
        dt_bias: Option<Array>,
        initial_state: Option<Array>,
        dt_softplus: bool,
        dt_min: f64,
        dt_max: f64,
        ..masks: Masks,
    }
}

by_name! {
    struct GradientArrays for Gradients {
        x: Array,
        dt: Array,
        a as "A": Array,
        b as "B": Array,
        c as "C": Array,
        d as "D": Option<Array>,
        z: Option<Array>,
        dt_bias: Option<Array>,
        initial_state: Option<Array>,
    }
}

#[pyfunction]
pub fn ssd_forward(
    py: Python,
    inputs: Inputs,
    y: Array,
    final_state: Array,
    checkpoints: Option<Array>,
    interval: usize,
    threads: Threads,
) -> PyResult<()> {
    let ssd = inputs.lend()?;
    let arrays = Forward {
        y: y.lend()?,
        final_state: final_state.lend()?,
        checkpoints: checkpoints.lend()?.map(|states| Checkpoints { states, interval }),
    };
    run(py, threads, CtrlC::Stops, |workers| ssd::forward(workers, &ssd, &arrays))
}

#[pyfunction]
#[expect(clippy::too_many_arguments, reason = "`py` is not one of the caller's")]
pub fn ssd_backward(
    py: Python,
    inputs: Inputs,
    checkpoints: Array,
    interval: usize,
    grad_y: Array,
    grad_final_state: Option<Array>,
    gradients: GradientArrays,
    threads: Threads,
) -> PyResult<()> {
    let ssd = inputs.lend()?;
    let arrays = Backward {
        checkpoints: Checkpoints { states: checkpoints.lend()?, interval },
        grad_y: grad_y.lend()?,
        grad_final_state: grad_final_state.lend()?,
        grad: gradients.lend()?,
    };
    run(py, threads, CtrlC::Stops, |workers| ssd::backward(workers, &ssd, &arrays))
}

#[pyfunction]
pub fn ssd_step(py: Python, inputs: StepInputs, y: Array, threads: Threads) -> PyResult<()> {
    let (step, y) = (inputs.lend()?, y.output()?);
    run(py, threads, CtrlC::Waits, |workers| ssd::step(workers, &step, &y))
}
