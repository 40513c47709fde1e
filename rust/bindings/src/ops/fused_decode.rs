//! Decodes one token through a whole layer.
//!
//! Each function returns false, having changed nothing, if any array is unsuitable. The caller then
//! takes its general path, which computes the step or reports what is wrong.

use pyo3::exceptions::PyException;
use pyo3::prelude::*;
use vortex_core::ops::fused_decode::{DeltaNet, Mamba, Mamba2, Mixer, State, Token};
use vortex_core::ops::linear::Linear;

use super::arguments::{Lend, by_name};
use crate::array::Array;
use crate::runtime::threads::Threads;
use crate::runtime::{CtrlC, run};

/// A weight, and perhaps a bias.
type Weights = (Array, Option<Array>);

impl<'a> Lend<'a, Linear<'a>> for Weights {
    fn lend(&'a self) -> PyResult<Linear<'a>> {
        Ok(Linear { weight: self.0.view(), bias: self.1.lend()? })
    }
}

by_name! {
    struct TokenArrays {
        x: Array,
        y: Array,
        history: Array,
        state: Array,
        new_history: Option<Array>,
        new_state: Option<Array>,
        conv1d: Weights,
        silu: bool,
        out_proj: Weights,
    }
}

by_name! {
    struct MambaArrays for Mamba {
        in_proj: Weights,
        x_proj: Weights,
        dt_proj: Weights,
        a as "A": Array,
        d as "D": Array,
        a_is_log as "A_is_log": bool,
        scale_input: bool,
    }
}

by_name! {
    struct Mamba2Arrays for Mamba2 {
        in_proj: Weights,
        a_log as "A_log": Array,
        dt_bias: Array,
        d as "D": Array,
        dt_limit: (f64, f64),
        groups: usize,
        norm_weight: Array,
        norm_size: usize,
        eps: f64,
        norm_before_gate: bool,
    }
}

by_name! {
    struct DeltaNetArrays {
        in_projs: Vec<Weights>,
        a_log as "A_log": Array,
        dt_bias: Array,
        key_heads: usize,
        max_beta: f64,
        norm_weight: Array,
        eps: f64,
    }
}

#[pyfunction]
pub fn mamba_token(token: &Bound<PyAny>, layer: &Bound<PyAny>, threads: Threads) -> PyResult<bool> {
    let Some(given) = if_suitable::<MambaArrays>(layer)? else { return Ok(false) };
    step(token, &given.lend()?, threads)
}

#[pyfunction]
pub fn mamba2_token(
    token: &Bound<PyAny>,
    layer: &Bound<PyAny>,
    threads: Threads,
) -> PyResult<bool> {
    let Some(given) = if_suitable::<Mamba2Arrays>(layer)? else { return Ok(false) };
    step(token, &given.lend()?, threads)
}

#[pyfunction]
pub fn delta_token(token: &Bound<PyAny>, layer: &Bound<PyAny>, threads: Threads) -> PyResult<bool> {
    let Some(given) = if_suitable::<DeltaNetArrays>(layer)? else { return Ok(false) };
    let in_projs: Vec<Linear> = given.in_projs.iter().map(Lend::lend).collect::<PyResult<_>>()?;
    let mixer = DeltaNet {
        in_projs: &in_projs,
        a_log: given.a_log.view(),
        dt_bias: given.dt_bias.view(),
        key_heads: given.key_heads,
        max_beta: given.max_beta,
        norm_weight: given.norm_weight.view(),
        eps: given.eps,
    };
    step(token, &mixer, threads)
}

fn if_suitable<'py, T>(object: &Bound<'py, PyAny>) -> PyResult<Option<T>>
where
    T: for<'a> FromPyObject<'a, 'py, Error = PyErr>,
{
    match object.extract::<T>() {
        Err(error) if error.is_instance_of::<PyException>(object.py()) => Ok(None),
        found => found.map(Some),
    }
}

fn state<'a>(before: &'a Array, after: &'a Option<Array>) -> PyResult<State<'a>> {
    Ok(State { before: before.view(), after: after.as_ref().unwrap_or(before).output()? })
}

fn step(token: &Bound<PyAny>, mixer: &(impl Mixer + Sync), threads: Threads) -> PyResult<bool> {
    let (py, Some(given)) = (token.py(), if_suitable::<TokenArrays>(token)?) else {
        return Ok(false);
    };
    let (x, y) = (given.x.view(), given.y.output()?);
    // x and y may be (batch, 1, d_model).
    let has_length = x.shape()[1] == 1 && y.view().shape()[1] == 1;
    let token = Token {
        x: if has_length { x.at(1, 0) } else { x },
        y: if has_length { y.at(1, 0) } else { y },
        conv_state: state(&given.history, &given.new_history)?,
        state: state(&given.state, &given.new_state)?,
        conv_weight: given.conv1d.0.view(),
        conv_bias: given.conv1d.1.lend()?,
        silu: given.silu,
        out_proj: given.out_proj.lend()?,
    };
    if !mixer.suits(&token) {
        return Ok(false);
    }
    run(py, threads, CtrlC::Waits, |workers| mixer.step(workers, &token)).map(|()| true)
}
