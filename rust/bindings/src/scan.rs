//! The selective scan. Python allocates the results.

use numpy::PyReadonlyArray2;
use pyo3::prelude::*;
use vortex_core::Steps;
use vortex_core::scan::{self, Backward, Forward, Scan};

use crate::array::{Array, output, view};
use crate::runtime::run;
use crate::threads::Threads;

/// A contiguous `(batch, length)` array of booleans, seen as bytes.
pub type Flags<'py> = Option<PyReadonlyArray2<'py, u8>>;

pub fn steps<'a>(reset: &'a Flags, mask: &'a Flags) -> PyResult<Steps<'a>> {
    Ok(Steps {
        reset: reset.as_ref().map(|flags| flags.as_slice()).transpose()?,
        mask: mask.as_ref().map(|flags| flags.as_slice()).transpose()?,
    })
}

/// u, delta, A, B, C, D, z, delta_bias and initial_state, or their gradients.
#[derive(FromPyObject)]
pub struct Floats(
    Array,
    Array,
    Array,
    Array,
    Array,
    Option<Array>,
    Option<Array>,
    Option<Array>,
    Option<Array>,
);

/// The float arrays, then reset, mask, delta_softplus and scale_input.
#[derive(FromPyObject)]
pub struct Inputs<'py>(Floats, Flags<'py>, Flags<'py>, bool, bool);

impl Inputs<'_> {
    fn scan(&self) -> PyResult<Scan<'_>> {
        let Inputs(Floats(u, delta, a, b, c, d, z, bias, _), reset, mask, softplus, scale) = self;
        Ok(Scan {
            u: u.view(),
            delta: delta.view(),
            z: view(z),
            a: a.view(),
            b: b.view(),
            c: c.view(),
            d: view(d),
            delta_bias: view(bias),
            delta_softplus: *softplus,
            scale_input: *scale,
            steps: steps(reset, mask)?,
        })
    }
}

#[pyfunction]
pub fn scan_forward(
    py: Python,
    inputs: Inputs,
    y: Array,
    final_state: Array,
    checkpoints: Option<Array>,
    threads: Threads,
) -> PyResult<()> {
    let scan = inputs.scan()?;
    let arrays = Forward {
        initial_state: view(&inputs.0.8),
        final_state: final_state.output()?,
        y: y.output()?,
        checkpoints: output(&checkpoints)?,
    };
    run(py, threads, true, |workers| scan::forward(workers, &scan, &arrays))
}

#[pyfunction]
pub fn scan_backward(
    py: Python,
    inputs: Inputs,
    checkpoints: Array,
    grad_y: Array,
    grad_final_state: Option<Array>,
    gradients: Floats,
    threads: Threads,
) -> PyResult<()> {
    let (scan, Floats(u, delta, a, b, c, d, z, bias, initial_state)) = (inputs.scan()?, &gradients);
    let grads = Backward {
        checkpoints: checkpoints.view(),
        grad_y: grad_y.view(),
        grad_final_state: view(&grad_final_state),
        grad_u: u.output()?,
        grad_delta: delta.output()?,
        grad_a: a.output()?,
        grad_b: b.output()?,
        grad_c: c.output()?,
        grad_d: output(d)?,
        grad_z: output(z)?,
        grad_delta_bias: output(bias)?,
        grad_initial_state: output(initial_state)?,
    };
    run(py, threads, true, |workers| scan::backward(workers, &scan, &grads))
}
