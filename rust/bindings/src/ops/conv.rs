//! The causal convolution. Python allocates the results.

use pyo3::prelude::*;
use vortex_core::ops::conv::{self, Backward, Conv, Step};

use crate::array::{Array, Flags, Integers, by_name, integers, output, steps, view};
use crate::runtime::run;
use crate::runtime::threads::Threads;

by_name! {
    /// The float inputs, or their gradients.
    struct Floats {
        x: Array,
        weight: Array,
        bias: Option<Array>,
        initial_state: Option<Array>,
    }
}

by_name! {
    struct Options {
        reset: Option<Flags>,
        mask: Option<Flags>,
        silu: bool,
    }
}

fn borrow<'a>(floats: &'a Floats, options: &'a Options) -> Conv<'a> {
    Conv {
        x: floats.x.view(),
        weight: floats.weight.view(),
        bias: view(&floats.bias),
        initial_state: view(&floats.initial_state),
        silu: options.silu,
        steps: steps(&options.reset, &options.mask),
    }
}

#[pyfunction]
pub fn conv_forward(
    inputs: &Bound<PyAny>,
    y: Array,
    final_state: Array,
    threads: Threads,
) -> PyResult<()> {
    let (floats, options) = (inputs.extract()?, inputs.extract()?);
    let (conv, y, final_state) = (borrow(&floats, &options), y.output()?, final_state.output()?);
    run(inputs.py(), threads, true, |workers| conv::forward(workers, &conv, &y, &final_state))
}

#[pyfunction]
pub fn conv_backward(
    inputs: &Bound<PyAny>,
    grad_y: Array,
    grad_final_state: Option<Array>,
    gradients: Floats,
    threads: Threads,
) -> PyResult<()> {
    let (floats, options) = (inputs.extract()?, inputs.extract()?);
    let conv = borrow(&floats, &options);
    let arrays = Backward {
        grad_y: grad_y.view(),
        grad_final_state: view(&grad_final_state),
        grad_x: gradients.x.output()?,
        grad_weight: gradients.weight.output()?,
        grad_bias: output(&gradients.bias)?,
        grad_initial_state: output(&gradients.initial_state)?,
    };
    run(inputs.py(), threads, true, |workers| conv::backward(workers, &conv, &arrays))
}

by_name! {
    struct StepInputs {
        x: Array,
        conv_state: Array,
        weight: Array,
        bias: Option<Array>,
        cache_seqlens: Option<Integers>,
        conv_state_indices: Option<Integers>,
        silu: bool,
    }
}

/// Ctrl-C waits for it, so that no state is left half updated.
#[pyfunction]
pub fn conv_step(py: Python, inputs: StepInputs, y: Array, threads: Threads) -> PyResult<()> {
    let step = Step {
        before: None,
        x: inputs.x.view(),
        state: inputs.conv_state.output()?,
        weight: inputs.weight.view(),
        bias: view(&inputs.bias),
        silu: inputs.silu,
        cache_seqlens: integers(&inputs.cache_seqlens),
        conv_state_indices: integers(&inputs.conv_state_indices),
    };
    let y = y.output()?;
    run(py, threads, false, |workers| conv::step(workers, &step, &y))
}
