//! The selective scan. Python allocates the results.

use numpy::PyReadonlyArray2;
use pyo3::prelude::*;
use vortex_core::scan::{self, Forward, Scan, Steps};

use crate::array::{Array, output, view};
use crate::runtime::run;

/// A contiguous `(batch, length)` array of booleans, seen as bytes.
pub type Flags<'py> = Option<PyReadonlyArray2<'py, u8>>;

pub fn steps<'a>(reset: &'a Flags, mask: &'a Flags) -> PyResult<Steps<'a>> {
    Ok(Steps {
        reset: reset.as_ref().map(|flags| flags.as_slice()).transpose()?,
        mask: mask.as_ref().map(|flags| flags.as_slice()).transpose()?,
    })
}

/// u, delta, A, B, C, D, z, delta_bias, reset, mask, delta_softplus and scale_input.
#[derive(FromPyObject)]
pub struct Inputs<'py>(
    Array,
    Array,
    Array,
    Array,
    Array,
    Option<Array>,
    Option<Array>,
    Option<Array>,
    Flags<'py>,
    Flags<'py>,
    bool,
    bool,
);

impl Inputs<'_> {
    fn scan(&self) -> PyResult<Scan<'_>> {
        let Inputs(u, delta, a, b, c, d, z, delta_bias, reset, mask, softplus, scale_input) = self;
        Ok(Scan {
            u: u.view(),
            delta: delta.view(),
            z: view(z),
            a: a.view(),
            b: b.view(),
            c: c.view(),
            d: view(d),
            delta_bias: view(delta_bias),
            delta_softplus: *softplus,
            scale_input: *scale_input,
            steps: steps(reset, mask)?,
        })
    }
}

#[pyfunction]
pub fn scan_forward(
    py: Python,
    inputs: Inputs,
    initial_state: Option<Array>,
    y: Array,
    final_state: Array,
    checkpoints: Option<Array>,
    threads: usize,
) -> PyResult<()> {
    let scan = inputs.scan()?;
    let arrays = Forward {
        initial_state: view(&initial_state),
        final_state: final_state.output()?,
        y: y.output()?,
        checkpoints: output(&checkpoints)?,
    };
    run(py, threads, true, |workers| scan::forward(workers, &scan, &arrays))
}
