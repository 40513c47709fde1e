//! The gated delta rule.

use pyo3::prelude::*;
use vortex_core::ops::common::Checkpoints;
use vortex_core::ops::delta::{self, Backward, DeltaRule, Forward, Gradients, Step};

use super::arguments::{Lend, Masks, by_name};
use crate::array::Array;
use crate::runtime::threads::Threads;
use crate::runtime::{CtrlC, run};

by_name! {
    struct Inputs for DeltaRule {
        q: Array,
        k: Array,
        v: Array,
        g: Option<Array>,
        beta: Option<Array>,
        initial_state: Option<Array>,
        scale: f64,
        normalize_qk: bool,
        ..masks: Masks,
    }
}

by_name! {
    struct GradientArrays for Gradients {
        q: Array,
        k: Array,
        v: Array,
        g: Option<Array>,
        beta: Option<Array>,
        initial_state: Option<Array>,
    }
}

by_name! {
    struct StepInputs for Step {
        q: Array,
        k: Array,
        v: Array,
        state: Array,
        g: Option<Array>,
        beta: Option<Array>,
        scale: f64,
        normalize_qk: bool,
    }
}

#[pyfunction]
pub fn delta_forward(
    py: Python,
    inputs: Inputs,
    y: Array,
    final_state: Array,
    checkpoints: Option<Array>,
    interval: usize,
    threads: Threads,
) -> PyResult<()> {
    let rule = inputs.lend()?;
    let arrays = Forward {
        y: y.lend()?,
        final_state: final_state.lend()?,
        checkpoints: checkpoints.lend()?.map(|states| Checkpoints { states, interval }),
    };
    run(py, threads, CtrlC::Stops, |workers| delta::forward(workers, &rule, &arrays))
}

#[pyfunction]
#[expect(clippy::too_many_arguments, reason = "`py` is not one of the caller's")]
pub fn delta_backward(
    py: Python,
    inputs: Inputs,
    checkpoints: Array,
    interval: usize,
    grad_y: Array,
    grad_final_state: Option<Array>,
    gradients: GradientArrays,
    threads: Threads,
) -> PyResult<()> {
    let rule = inputs.lend()?;
    let arrays = Backward {
        checkpoints: Checkpoints { states: checkpoints.lend()?, interval },
        grad_y: grad_y.lend()?,
        grad_final_state: grad_final_state.lend()?,
        grad: gradients.lend()?,
    };
    run(py, threads, CtrlC::Stops, |workers| delta::backward(workers, &rule, &arrays))
}

#[pyfunction]
pub fn delta_step(py: Python, inputs: StepInputs, y: Array, threads: Threads) -> PyResult<()> {
    let (step, y) = (inputs.lend()?, y.output()?);
    run(py, threads, CtrlC::Waits, |workers| delta::step(workers, &step, &y))
}
