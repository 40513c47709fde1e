//! Sums of rows by group, such as by token.

use numpy::{
    PyArray1, PyReadonlyArray1, PyReadonlyArray2, PyReadwriteArray2, PyUntypedArrayMethods,
};
use pyo3::prelude::*;
use vortex_core::atlas::{self, Grouping, Sums};

use super::design::Design;
use crate::array::Array;
use crate::runtime::threads::Threads;
use crate::runtime::{CtrlC, python_error, run};

/// Mutable, so the Python layer lets only one thread use an instance at a time.
#[pyclass(module = "vortex_rs._native")]
pub struct GroupSums(pub atlas::GroupSums);

fn split(row: &[f64], dims: usize, count: u64) -> Sums<'_> {
    Sums { count, x: &row[..dims], z: &row[dims..] }
}

#[pymethods]
impl GroupSums {
    #[new]
    fn new(dims: usize, columns: usize) -> Self {
        GroupSums(atlas::GroupSums::new(dims, columns))
    }

    /// Rebuilds the sums from what `groups` and `write` gave.
    #[staticmethod]
    fn from_rows(
        dims: usize,
        groups: Vec<usize>,
        counts: Vec<u64>,
        rows: PyReadonlyArray2<f64>,
    ) -> PyResult<Self> {
        let (width, rows) = (rows.shape()[1], rows.as_slice()?);
        let rows_and_counts = rows[width..].chunks_exact(width).zip(counts);
        let sums: Vec<Sums> = rows_and_counts.map(|(row, n)| split(row, dims, n)).collect();
        let sums = atlas::GroupSums::from_sums(split(&rows[..width], dims, 0), &groups, &sums);
        sums.map(GroupSums).map_err(python_error)
    }

    /// The dims, and the number of columns.
    #[getter]
    fn shape(&self) -> (usize, usize) {
        (self.0.origin().x.len(), self.0.origin().z.len())
    }

    #[getter]
    fn groups<'py>(&self, py: Python<'py>) -> Bound<'py, PyArray1<usize>> {
        PyArray1::from_iter(py, self.0.iter().map(|(group, _)| group))
    }

    /// The number of rows in all groups.
    #[getter]
    fn count(&self) -> u64 {
        self.0.count()
    }

    /// Fills `rows` with the origin and then each group's sums. In a row, `x` comes before the
    /// columns. Returns the groups' counts.
    fn write<'py>(
        &self,
        py: Python<'py>,
        mut rows: PyReadwriteArray2<f64>,
    ) -> PyResult<Bound<'py, PyArray1<u64>>> {
        let sums = self.0.iter().map(|(_, sums)| sums);
        let (width, all) = (rows.shape()[1], [self.0.origin()].into_iter().chain(sums.clone()));
        for (row, sums) in rows.as_slice_mut()?.chunks_exact_mut(width).zip(all) {
            let (x, z) = row.split_at_mut(sums.x.len());
            x.copy_from_slice(sums.x);
            z.copy_from_slice(sums.z);
        }
        Ok(PyArray1::from_iter(py, sums.map(|sums| sums.count)))
    }

    /// Adds all of these rows or, on an error, none.
    fn add(
        &mut self,
        py: Python,
        x: Array,
        design: Design,
        groups: PyReadonlyArray1<i64>,
        rows: PyReadonlyArray1<usize>,
        threads: Threads,
    ) -> PyResult<()> {
        let by = Grouping { design: &design.borrow()?, groups: groups.as_slice()? };
        let (x, rows) = (x.view(), rows.as_slice()?);
        run(py, threads, CtrlC::Waits, |workers| self.0.add(workers, &x, by, rows))
    }

    /// Adds all of `other` or, on an error, nothing.
    fn merge(&mut self, py: Python, other: &Self, threads: Threads) -> PyResult<()> {
        run(py, threads, CtrlC::Waits, |workers| self.0.merge(workers, &other.0))
    }
}
