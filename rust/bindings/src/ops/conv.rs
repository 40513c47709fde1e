//! The causal convolution.

use pyo3::prelude::*;
use vortex_core::ops::conv::{self, Backward, Conv, Gradients, Step};

use super::arguments::{Lend, Masks, by_name};
use crate::array::{Array, Integers};
use crate::runtime::threads::Threads;
use crate::runtime::{CtrlC, run};

by_name! {
    struct Inputs for Conv {
        x: Array,
        weight: Array,
        bias: Option<Array>,
        initial_state: Option<Array>,
        silu: bool,
        ..masks: Masks,
    }
}

by_name! {
    struct GradientArrays for Gradients {
        x: Array,
        weight: Array,
        bias: Option<Array>,
        initial_state: Option<Array>,
    }
}

by_name! {
    struct StepInputs for Step {
        x: Array,
        state as "conv_state": Array,
        weight: Array,
        bias: Option<Array>,
        cache_seqlens: Option<Integers>,
        conv_state_indices: Option<Integers>,
        silu: bool,
    } with { before: None }
}

#[pyfunction]
pub fn conv_forward(
    py: Python,
    inputs: Inputs,
    y: Array,
    final_state: Array,
    threads: Threads,
) -> PyResult<()> {
    let (conv, y, final_state) = (inputs.lend()?, y.output()?, final_state.output()?);
    run(py, threads, CtrlC::Stops, |workers| conv::forward(workers, &conv, &y, &final_state))
}

#[pyfunction]
pub fn conv_backward(
    py: Python,
    inputs: Inputs,
    grad_y: Array,
    grad_final_state: Option<Array>,
    gradients: GradientArrays,
    threads: Threads,
) -> PyResult<()> {
    let conv = inputs.lend()?;
    let arrays = Backward {
        grad_y: grad_y.lend()?,
        grad_final_state: grad_final_state.lend()?,
        grad: gradients.lend()?,
    };
    run(py, threads, CtrlC::Stops, |workers| conv::backward(workers, &conv, &arrays))
}

#[pyfunction]
pub fn conv_step(py: Python, inputs: StepInputs, y: Array, threads: Threads) -> PyResult<()> {
    let (step, y) = (inputs.lend()?, y.output()?);
    run(py, threads, CtrlC::Waits, |workers| conv::step(workers, &step, &y))
}
