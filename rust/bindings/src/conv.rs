//! The causal convolution. Python allocates the results.

use pyo3::prelude::*;
use vortex_core::conv::{self, Backward, Conv};

use crate::array::{Array, output, view};
use crate::runtime::run;
use crate::scan::{Flags, steps};
use crate::threads::Threads;

/// x, weight, bias, initial_state, reset, mask and silu.
#[derive(FromPyObject)]
pub struct Inputs<'py>(Array, Array, Option<Array>, Option<Array>, Flags<'py>, Flags<'py>, bool);

impl Inputs<'_> {
    fn conv(&self) -> PyResult<Conv<'_>> {
        let Inputs(x, weight, bias, initial_state, reset, mask, silu) = self;
        Ok(Conv {
            x: x.view(),
            weight: weight.view(),
            bias: view(bias),
            initial_state: view(initial_state),
            silu: *silu,
            steps: steps(reset, mask)?,
        })
    }
}

#[pyfunction]
pub fn conv_forward(
    py: Python,
    inputs: Inputs,
    y: Array,
    final_state: Array,
    threads: Threads,
) -> PyResult<()> {
    let (conv, y, final_state) = (inputs.conv()?, y.output()?, final_state.output()?);
    run(py, threads, true, |workers| conv::forward(workers, &conv, &y, &final_state))
}

/// `gradients` are those of x, weight, bias and initial_state.
#[pyfunction]
pub fn conv_backward(
    py: Python,
    inputs: Inputs,
    grad_y: Array,
    grad_final_state: Option<Array>,
    gradients: (Array, Array, Option<Array>, Option<Array>),
    threads: Threads,
) -> PyResult<()> {
    let (conv, (x, weight, bias, initial_state)) = (inputs.conv()?, &gradients);
    let grads = Backward {
        grad_y: grad_y.view(),
        grad_final_state: view(&grad_final_state),
        grad_x: x.output()?,
        grad_weight: weight.output()?,
        grad_bias: output(bias)?,
        grad_initial_state: output(initial_state)?,
    };
    run(py, threads, true, |workers| conv::backward(workers, &conv, &grads))
}
