//! The selective scan. Python allocates the results.

use pyo3::prelude::*;
use vortex_core::ops::common::Checkpoints;
use vortex_core::ops::scan::{self, Backward, Forward, Scan, Step};

use crate::array::{Array, Flags, Integers, by_name, integers, output, steps, view};
use crate::runtime::run;
use crate::runtime::threads::Threads;

by_name! {
    /// The float inputs, or their gradients.
    struct Floats {
        u: Array,
        delta: Array,
        A: Array,
        B: Array,
        C: Array,
        D: Option<Array>,
        z: Option<Array>,
        delta_bias: Option<Array>,
        initial_state: Option<Array>,
    }
}

by_name! {
    struct Options {
        reset: Option<Flags>,
        mask: Option<Flags>,
        delta_softplus: bool,
        scale_input: bool,
    }
}

fn borrow<'a>(floats: &'a Floats, options: &'a Options) -> Scan<'a> {
    Scan {
        u: floats.u.view(),
        delta: floats.delta.view(),
        z: view(&floats.z),
        a: floats.A.view(),
        b: floats.B.view(),
        c: floats.C.view(),
        d: view(&floats.D),
        delta_bias: view(&floats.delta_bias),
        initial_state: view(&floats.initial_state),
        delta_softplus: options.delta_softplus,
        scale_input: options.scale_input,
        steps: steps(&options.reset, &options.mask),
    }
}

by_name! {
    struct Saved {
        states: Array,
        interval: usize,
    }
}

#[pyfunction]
pub fn scan_forward(
    inputs: &Bound<PyAny>,
    y: Array,
    final_state: Array,
    checkpoints: Option<Saved>,
    threads: Threads,
) -> PyResult<()> {
    let (floats, options) = (inputs.extract()?, inputs.extract()?);
    let scan = borrow(&floats, &options);
    let arrays = Forward {
        final_state: final_state.output()?,
        y: y.output()?,
        checkpoints: match &checkpoints {
            Some(saved) => {
                Some(Checkpoints { states: saved.states.output()?, interval: saved.interval })
            }
            None => None,
        },
    };
    run(inputs.py(), threads, true, |workers| scan::forward(workers, &scan, &arrays))
}

#[pyfunction]
pub fn scan_backward(
    inputs: &Bound<PyAny>,
    checkpoints: Saved,
    grad_y: Array,
    grad_final_state: Option<Array>,
    gradients: Floats,
    threads: Threads,
) -> PyResult<()> {
    let (floats, options) = (inputs.extract()?, inputs.extract()?);
    let scan = borrow(&floats, &options);
    let arrays = Backward {
        checkpoints: Checkpoints {
            states: checkpoints.states.view(),
            interval: checkpoints.interval,
        },
        grad_y: grad_y.view(),
        grad_final_state: view(&grad_final_state),
        grad_u: gradients.u.output()?,
        grad_delta: gradients.delta.output()?,
        grad_a: gradients.A.output()?,
        grad_b: gradients.B.output()?,
        grad_c: gradients.C.output()?,
        grad_d: output(&gradients.D)?,
        grad_z: output(&gradients.z)?,
        grad_delta_bias: output(&gradients.delta_bias)?,
        grad_initial_state: output(&gradients.initial_state)?,
    };
    run(inputs.py(), threads, true, |workers| scan::backward(workers, &scan, &arrays))
}

by_name! {
    struct StepInputs {
        x: Array,
        state: Array,
        dt: Array,
        A: Array,
        B: Array,
        C: Array,
        D: Option<Array>,
        z: Option<Array>,
        dt_bias: Option<Array>,
        state_batch_indices: Option<Integers>,
        dt_softplus: bool,
    }
}

impl StepInputs {
    pub fn borrow(&self) -> PyResult<Step<'_>> {
        Ok(Step {
            before: None,
            a_is_log: false,
            scale_input: true,
            state: self.state.output()?,
            x: self.x.view(),
            dt: self.dt.view(),
            z: view(&self.z),
            a: self.A.view(),
            b: self.B.view(),
            c: self.C.view(),
            d: view(&self.D),
            dt_bias: view(&self.dt_bias),
            dt_softplus: self.dt_softplus,
            state_batch_indices: integers(&self.state_batch_indices),
        })
    }
}

/// Ctrl-C waits for it, so that no state is left half updated.
#[pyfunction]
pub fn scan_step(py: Python, inputs: StepInputs, y: Array, threads: Threads) -> PyResult<()> {
    let (step, y) = (inputs.borrow()?, y.output()?);
    run(py, threads, false, |workers| scan::step(workers, &step, &y))
}
