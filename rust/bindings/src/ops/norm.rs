//! The gated RMS norm.

use pyo3::prelude::*;
use vortex_core::ops::norm::{self, Backward, Gradients, Norm};

use super::arguments::{Lend, by_name};
use crate::array::Array;
use crate::runtime::threads::Threads;
use crate::runtime::{CtrlC, run};

by_name! {
    struct Inputs for Norm {
        x: Array,
        weight: Array,
        z: Option<Array>,
        eps: f64,
        norm_before_gate: bool,
    }
}

by_name! {
    struct GradientArrays for Gradients {
        x: Array,
        weight: Array,
        z: Option<Array>,
    }
}

#[pyfunction]
pub fn norm_forward(
    py: Python,
    inputs: Inputs,
    y: Array,
    scale: Array,
    threads: Threads,
) -> PyResult<()> {
    let (norm, y, scale) = (inputs.lend()?, y.output()?, scale.output()?);
    run(py, threads, CtrlC::Stops, |workers| norm::forward(workers, &norm, y, scale))
}

#[pyfunction]
pub fn norm_backward(
    py: Python,
    inputs: Inputs,
    grad_y: Array,
    grad_scale: Option<Array>,
    gradients: GradientArrays,
    threads: Threads,
) -> PyResult<()> {
    let norm = inputs.lend()?;
    let arrays = Backward {
        grad_y: grad_y.lend()?,
        grad_scale: grad_scale.lend()?,
        grad: gradients.lend()?,
    };
    run(py, threads, CtrlC::Stops, |workers| norm::backward(workers, &norm, &arrays))
}
