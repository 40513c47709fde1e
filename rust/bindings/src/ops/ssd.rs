//! Mamba-2's scan. Python allocates the results.

use pyo3::prelude::*;
use vortex_core::ops::common::Checkpoints;
use vortex_core::ops::ssd::{self, Backward, Forward, Ssd};

use super::scan::StepInputs;
use crate::array::{Array, Flags, by_name, output, steps, view};
use crate::runtime::run;
use crate::runtime::threads::Threads;

by_name! {
    /// The float inputs, or their gradients.
    struct Floats {
        x: Array,
        dt: Array,
        A: Array,
        B: Array,
        C: Array,
        D: Option<Array>,
        z: Option<Array>,
        dt_bias: Option<Array>,
        initial_state: Option<Array>,
    }
}

by_name! {
    struct Options {
        reset: Option<Flags>,
        mask: Option<Flags>,
        dt_softplus: bool,
        dt_min: f64,
        dt_max: f64,
    }
}

fn borrow<'a>(floats: &'a Floats, options: &'a Options) -> Ssd<'a> {
    Ssd {
        x: floats.x.view(),
        z: view(&floats.z),
        dt: floats.dt.view(),
        a: floats.A.view(),
        dt_bias: view(&floats.dt_bias),
        b: floats.B.view(),
        c: floats.C.view(),
        d: view(&floats.D),
        initial_state: view(&floats.initial_state),
        dt_softplus: options.dt_softplus,
        dt_min: options.dt_min,
        dt_max: options.dt_max,
        steps: steps(&options.reset, &options.mask),
    }
}

#[pyfunction]
pub fn ssd_forward(
    inputs: &Bound<PyAny>,
    y: Array,
    final_state: Array,
    checkpoints: Option<Array>,
    interval: usize,
    threads: Threads,
) -> PyResult<()> {
    let (floats, options) = (inputs.extract()?, inputs.extract()?);
    let ssd = borrow(&floats, &options);
    let arrays = Forward {
        y: y.output()?,
        final_state: final_state.output()?,
        checkpoints: output(&checkpoints)?.map(|states| Checkpoints { states, interval }),
    };
    run(inputs.py(), threads, true, |workers| ssd::forward(workers, &ssd, &arrays))
}

#[pyfunction]
pub fn ssd_backward(
    inputs: &Bound<PyAny>,
    checkpoints: Array,
    interval: usize,
    grad_y: Array,
    grad_final_state: Option<Array>,
    gradients: Floats,
    threads: Threads,
) -> PyResult<()> {
    let (floats, options) = (inputs.extract()?, inputs.extract()?);
    let ssd = borrow(&floats, &options);
    let arrays = Backward {
        checkpoints: Checkpoints { states: checkpoints.view(), interval },
        grad_y: grad_y.view(),
        grad_final_state: view(&grad_final_state),
        grad_x: gradients.x.output()?,
        grad_dt: gradients.dt.output()?,
        grad_a: gradients.A.output()?,
        grad_b: gradients.B.output()?,
        grad_c: gradients.C.output()?,
        grad_d: output(&gradients.D)?,
        grad_z: output(&gradients.z)?,
        grad_dt_bias: output(&gradients.dt_bias)?,
        grad_initial_state: output(&gradients.initial_state)?,
    };
    run(inputs.py(), threads, true, |workers| ssd::backward(workers, &ssd, &arrays))
}

/// Ctrl-C waits for it, so that no state is left half updated.
#[pyfunction]
pub fn ssd_step(py: Python, inputs: StepInputs, y: Array, threads: Threads) -> PyResult<()> {
    let (step, y) = (inputs.borrow()?, y.output()?);
    run(py, threads, false, |workers| ssd::step(workers, &step, &y))
}
