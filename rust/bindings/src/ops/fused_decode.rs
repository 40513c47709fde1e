//! Decodes one token through a whole Mamba-1 layer.

use pyo3::prelude::*;
use vortex_core::ops::fused_decode::{self, Layer, State};
use vortex_core::ops::linear::Linear;

use super::arguments::{Lend, by_name};
use crate::array::Array;
use crate::runtime::threads::Threads;
use crate::runtime::{CtrlC, run};

by_name! {
    struct Inputs {
        x: Array,
        y: Array,
        history: Array,
        state: Array,
        new_history: Option<Array>,
        new_state: Option<Array>,
        in_weight: Array,
        in_bias: Option<Array>,
        x_weight: Array,
        x_bias: Option<Array>,
        dt_weight: Array,
        dt_bias: Option<Array>,
        out_weight: Array,
        out_bias: Option<Array>,
        conv_weight as "taps": Array,
        conv_bias: Option<Array>,
        a as "A": Array,
        d as "D": Array,
        a_is_log as "A_is_log": bool,
        scale_input: bool,
        silu: bool,
    }
}

fn linear<'a>(weight: &'a Array, bias: &'a Option<Array>) -> Linear<'a> {
    Linear { weight: weight.view(), bias: bias.as_ref().map(Array::view) }
}

fn state<'a>(before: &'a Array, after: &'a Option<Array>) -> PyResult<State<'a>> {
    Ok(State { before: before.view(), after: after.as_ref().unwrap_or(before).output()? })
}

/// Returns false, having changed nothing, if any array is unsuitable. The caller then takes its
/// general path, which computes the step or reports what is wrong.
#[pyfunction]
pub fn token_step(inputs: &Bound<PyAny>, threads: Threads) -> PyResult<bool> {
    let py = inputs.py();
    let given: Inputs = match inputs.extract() {
        Ok(given) => given,
        Err(error) if error.is_instance_of::<pyo3::exceptions::PyException>(py) => {
            return Ok(false);
        }
        Err(error) => return Err(error),
    };
    let (x, y) = (given.x.view(), given.y.output()?);
    // x and y may be (batch, 1, d_model).
    let has_length = x.shape()[1] == 1 && y.view().shape()[1] == 1;
    let layer = Layer {
        x: if has_length { x.at(1, 0) } else { x },
        y: if has_length { y.at(1, 0) } else { y },
        conv_state: state(&given.history, &given.new_history)?,
        ssm_state: state(&given.state, &given.new_state)?,
        in_proj: linear(&given.in_weight, &given.in_bias),
        x_proj: linear(&given.x_weight, &given.x_bias),
        dt_proj: linear(&given.dt_weight, &given.dt_bias),
        out_proj: linear(&given.out_weight, &given.out_bias),
        conv_weight: given.conv_weight.view(),
        conv_bias: given.conv_bias.lend()?,
        a: given.a.view(),
        d: given.d.view(),
        a_is_log: given.a_is_log,
        scale_input: given.scale_input,
        silu: given.silu,
    };
    if !layer.is_consistent() {
        return Ok(false);
    }
    run(py, threads, CtrlC::Waits, |workers| fused_decode::step(workers, &layer)).map(|()| true)
}
