//! Sums by group, and the joint fit on them.

use numpy::{
    IntoPyArray, PyArray1, PyReadonlyArray1, PyReadonlyArray2, PyReadwriteArray2,
    PyUntypedArrayMethods,
};
use pyo3::prelude::*;
use vortex_core::atlas::{self, Effects, Grouping, Model, Sums};

use super::design::Design;
use super::moments::Moments;
use super::to_numpy;
use crate::array::Array;
use crate::runtime::threads::Threads;
use crate::runtime::{python_error, run};

/// It changes in place, so the Python layer lets one thread use it at a time.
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

    /// The inverse of `groups` and `write`.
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

    /// Fills `rows` with the origin and then each group's sums, `x` first. Gives the counts.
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

    /// Adds all of these rows, or none. It cannot be interrupted.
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
        run(py, threads, false, |workers| self.0.add(workers, &x, by, rows))
    }

    /// Adds all of `other`, or nothing.
    fn merge(&mut self, py: Python, other: &Self, threads: Threads) -> PyResult<()> {
        run(py, threads, false, |workers| self.0.merge(workers, &other.0))
    }
}

/// The attributes of `vortex_rs.atlas._blocks.tokens.Problem`.
#[derive(FromPyObject)]
pub struct Problem<'py> {
    moments: Bound<'py, Moments>,
    sums: PyRef<'py, GroupSums>,
    layers: Vec<usize>,
    constants: Vec<Option<PyReadonlyArray1<'py, f64>>>,
    fourier: usize,
    ridge: f64,
    shrinkage: f64,
}

/// The attributes of `vortex_rs.atlas._groups.Groups`.
#[derive(FromPyObject)]
pub struct Groups<'py> {
    pub sums: PyRefMut<'py, GroupSums>,
    pub design: Design<'py>,
    pub groups: PyReadonlyArray1<'py, i64>,
}

#[pyclass(frozen, get_all, module = "vortex_rs._native")]
pub struct JointFit {
    intercept: Py<PyArray1<f64>>,
    slopes: Py<numpy::PyArray2<f64>>,
    rank: usize,
    factorization: &'static str,
    left: Py<PyArray1<f64>>,
    left_by_effects: Py<PyArray1<f64>>,
    noise_left: f64,
}

/// Writes the effects to `table`.
#[pyfunction]
pub fn regress_jointly(
    py: Python,
    problem: Problem,
    mut table: PyReadwriteArray2<f64>,
    threads: Threads,
) -> PyResult<JointFit> {
    let Problem { moments, sums, layers, constants, fourier, ridge, shrinkage } = problem;
    let (moments, count, table) = (&moments.get().0, table.shape()[0], table.as_slice_mut()?);
    let columns: Vec<usize> = (0..moments.columns()).collect();
    let model = Model { columns: &columns, fourier, intercept: 1.0, ridge };
    let slices = constants.iter().map(|values| values.as_ref().map(|v| v.as_slice()).transpose());
    let constants = slices.collect::<Result<_, _>>()?;
    let effects = Effects { sums: &sums.0, count, layers: &layers, constants, shrinkage };
    let fit = run(py, threads, true, |workers| {
        atlas::regress_jointly(workers, moments, &model, &effects, table)
    })?;
    let vector = |values: Vec<f64>| values.into_pyarray(py).unbind();
    Ok(JointFit {
        slopes: to_numpy(py, &fit.regression.slopes).unbind(),
        intercept: vector(fit.regression.intercept),
        rank: fit.regression.rank,
        factorization: fit.regression.factorization.name(),
        left: vector(fit.left),
        left_by_effects: vector(fit.left_by_effects),
        noise_left: fit.noise_left,
    })
}
