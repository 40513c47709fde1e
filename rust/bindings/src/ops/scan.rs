//! The selective scan.

use pyo3::prelude::*;
use vortex_core::ops::common::Checkpoints;
use vortex_core::ops::scan::{self, Backward, Forward, Gradients, Scan, Step};

use super::arguments::{Lend, Masks, by_name};
use crate::array::{Array, Integers};
use crate::runtime::threads::Threads;
use crate::runtime::{CtrlC, run};

by_name! {
    struct Inputs for Scan {
        u: Array,
        delta: Array,
        a as "A": Array,
        b as "B": Array,
        c as "C": Array,
        d as "D": Option<Array>,
        z: Option<Array>,
        delta_bias: Option<Array>,
        initial_state: Option<Array>,
        delta_softplus: bool,
        scale_input: bool,
        ..masks: Masks,
    }
}

by_name! {
    struct GradientArrays for Gradients {
        u: Array,
        delta: Array,
        a as "A": Array,
        b as "B": Array,
        c as "C": Array,
        d as "D": Option<Array>,
        z: Option<Array>,
        delta_bias: Option<Array>,
        initial_state: Option<Array>,
    }
}

by_name! {
    struct StepInputs for Step {
        x: Array,
        state: Array,
        dt: Array,
        a as "A": Array,
        b as "B": Array,
        c as "C": Array,
        d as "D": Option<Array>,
        z: Option<Array>,
        dt_bias: Option<Array>,
        state_batch_indices: Option<Integers>,
        dt_softplus: bool,
    } with { before: None, a_is_log: false, scale_input: true }
}

by_name! {
    struct Saved {
        states: Array,
        interval: usize,
    }
}

impl<'a, T> Lend<'a, Checkpoints<T>> for Saved
where
    Array: Lend<'a, T>,
{
    fn lend(&'a self) -> PyResult<Checkpoints<T>> {
        Ok(Checkpoints { states: self.states.lend()?, interval: self.interval })
    }
}

#[pyfunction]
pub fn scan_forward(
    py: Python,
    inputs: Inputs,
    y: Array,
    final_state: Array,
    checkpoints: Option<Saved>,
    threads: Threads,
) -> PyResult<()> {
    let scan = inputs.lend()?;
    let arrays = Forward {
        final_state: final_state.lend()?,
        y: y.lend()?,
        checkpoints: checkpoints.lend()?,
    };
    run(py, threads, CtrlC::Stops, |workers| scan::forward(workers, &scan, &arrays))
}

#[pyfunction]
pub fn scan_backward(
    py: Python,
    inputs: Inputs,
    checkpoints: Saved,
    grad_y: Array,
    grad_final_state: Option<Array>,
    gradients: GradientArrays,
    threads: Threads,
) -> PyResult<()> {
    let scan = inputs.lend()?;
    let arrays = Backward {
        checkpoints: checkpoints.lend()?,
        grad_y: grad_y.lend()?,
        grad_final_state: grad_final_state.lend()?,
        grad: gradients.lend()?,
    };
    run(py, threads, CtrlC::Stops, |workers| scan::backward(workers, &scan, &arrays))
}

#[pyfunction]
pub fn scan_step(py: Python, inputs: StepInputs, y: Array, threads: Threads) -> PyResult<()> {
    let (step, y) = (inputs.lend()?, y.output()?);
    run(py, threads, CtrlC::Waits, |workers| scan::step(workers, &step, &y))
}
