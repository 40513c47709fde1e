//! The matrix products of a linear layer.

use pyo3::prelude::*;
use vortex_core::ops::linear::{self, Product};

use super::arguments::Lend;
use crate::array::Array;
use crate::runtime::threads::Threads;
use crate::runtime::{CtrlC, run};

#[pyfunction]
pub fn multiply(
    py: Python,
    left: Array,
    right: Array,
    bias: Option<Array>,
    out: Array,
    threads: Threads,
) -> PyResult<()> {
    let product =
        Product { left: left.view(), right: right.view(), bias: bias.lend()?, out: out.output()? };
    run(py, threads, CtrlC::Stops, |workers| linear::multiply(workers, &product))
}
