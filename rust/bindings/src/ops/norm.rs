//! The gated RMS norm. Python allocates the results.

use pyo3::prelude::*;
use vortex_core::ops::norm::{self, Backward, Norm};

use crate::array::{Array, by_name, output, view};
use crate::runtime::run;
use crate::runtime::threads::Threads;

by_name! {
    struct Inputs {
        x: Array,
        weight: Array,
        z: Option<Array>,
        eps: f64,
        norm_before_gate: bool,
    }
}

by_name! {
    struct Gradients {
        x: Array,
        weight: Array,
        z: Option<Array>,
    }
}

fn borrow(inputs: &Inputs) -> Norm<'_> {
    Norm {
        x: inputs.x.view(),
        z: view(&inputs.z),
        weight: inputs.weight.view(),
        eps: inputs.eps,
        norm_before_gate: inputs.norm_before_gate,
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
    let (norm, y, scale) = (borrow(&inputs), y.output()?, scale.output()?);
    run(py, threads, true, |workers| norm::forward(workers, &norm, y, scale))
}

#[pyfunction]
pub fn norm_backward(
    py: Python,
    inputs: Inputs,
    grad_y: Array,
    grad_scale: Option<Array>,
    gradients: Gradients,
    threads: Threads,
) -> PyResult<()> {
    let arrays = Backward {
        grad_y: grad_y.view(),
        grad_scale: view(&grad_scale),
        grad_x: gradients.x.output()?,
        grad_z: output(&gradients.z)?,
        grad_weight: gradients.weight.output()?,
    };
    let norm = borrow(&inputs);
    run(py, threads, true, |workers| norm::backward(workers, &norm, &arrays))
}
