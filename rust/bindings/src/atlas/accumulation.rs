//! The pass over the activations, which produces their moments.

use numpy::PyReadonlyArray1;
use pyo3::prelude::*;
use vortex_core::atlas::{self, Grouping};

use super::design::Design;
use super::groups::GroupSums;
use super::moments::Moments;
use super::outliers::Histogram;
use crate::array::Array;
use crate::runtime::threads::Threads;
use crate::runtime::{CtrlC, run};

/// The attributes of the Python class `Groups`: the sums to add to, and each row's group.
#[derive(FromPyObject)]
pub struct Groups<'py> {
    sums: PyRefMut<'py, GroupSums>,
    design: Design<'py>,
    groups: PyReadonlyArray1<'py, i64>,
}

#[pyfunction]
pub fn accumulate(
    py: Python,
    x: Array,
    design: Design,
    rows: PyReadonlyArray1<usize>,
    threads: Threads,
) -> PyResult<Moments> {
    let (x, design, rows) = (x.view(), design.borrow()?, rows.as_slice()?);
    run(py, threads, CtrlC::Stops, |workers| {
        atlas::accumulate(workers, &x, &design, rows, None, None)
    })
    .map(Moments)
}

/// [`accumulate`] for an atlas's fit, which can also add to `groups` and count the rows' norms.
#[pyfunction]
pub fn accumulate_for_fit(
    py: Python,
    x: Array,
    design: Design,
    rows: PyReadonlyArray1<usize>,
    threads: Threads,
    mut groups: Option<Groups>,
    counts_norms: bool,
) -> PyResult<(Moments, Histogram)> {
    let (x, design, rows) = (x.view(), design.borrow()?, rows.as_slice()?);
    let summed;
    let groups = match &mut groups {
        Some(Groups { sums, design, groups }) => {
            summed = design.borrow()?;
            Some((&mut sums.0, Grouping { design: &summed, groups: groups.as_slice()? }))
        }
        None => None,
    };
    let mut norms = atlas::Histogram::default();
    let moments = run(py, threads, CtrlC::Stops, |workers| {
        atlas::accumulate(workers, &x, &design, rows, groups, counts_norms.then_some(&mut norms))
    })?;
    Ok((Moments(moments), Histogram(norms)))
}
