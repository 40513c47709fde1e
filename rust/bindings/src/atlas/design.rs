//! The terms of a design, read by attribute from the Python classes of the same names.

use numpy::ndarray::Array2;
use numpy::{IntoPyArray, PyReadonlyArray1};
use pyo3::prelude::*;
use vortex_core::atlas;

use super::convert::Matrix;
use crate::array::Array;

#[derive(FromPyObject)]
pub struct Waves<'py> {
    angles: Vec<f64>,
    known: PyReadonlyArray1<'py, f64>,
    positions: PyReadonlyArray1<'py, i64>,
    bounds: (i64, i64),
}

#[derive(FromPyObject)]
struct Powers<'py> {
    degree: usize,
    values: PyReadonlyArray1<'py, f64>,
    keys: Option<PyReadonlyArray1<'py, i64>>,
    bounds: (f64, f64),
    mean: f64,
    sd: f64,
}

#[derive(FromPyObject)]
enum Dense<'py> {
    Powers(Powers<'py>),
    Given { name: String, columns: Array },
}

#[derive(FromPyObject)]
struct Index<'py> {
    keys: PyReadonlyArray1<'py, i64>,
    entries: PyReadonlyArray1<'py, i64>,
}

#[derive(FromPyObject)]
struct Lookup<'py> {
    index: Index<'py>,
    table: Array,
    replaces: bool,
}

#[derive(FromPyObject)]
pub struct Design<'py> {
    waves: Option<Waves<'py>>,
    dense: Vec<Dense<'py>>,
    lookups: Vec<Lookup<'py>>,
}

impl Waves<'_> {
    fn borrow(&self) -> PyResult<atlas::Waves<'_>> {
        Ok(atlas::Waves {
            angles: &self.angles,
            known: self.known.as_slice()?,
            positions: self.positions.as_slice()?,
            bounds: self.bounds,
        })
    }
}

impl Dense<'_> {
    fn borrow(&self) -> PyResult<atlas::Dense<'_>> {
        Ok(match self {
            Dense::Powers(powers) => atlas::Dense::Powers(atlas::Powers {
                degree: powers.degree,
                values: powers.values.as_slice()?,
                keys: powers.keys.as_ref().map(|keys| keys.as_slice()).transpose()?,
                bounds: powers.bounds,
                mean: powers.mean,
                sd: powers.sd,
            }),
            Dense::Given { name, columns } => atlas::Dense::Given(columns.view(), name),
        })
    }
}

impl Index<'_> {
    fn borrow(&self) -> PyResult<atlas::Index<'_>> {
        Ok(atlas::Index { keys: self.keys.as_slice()?, entries: self.entries.as_slice()? })
    }
}

impl Design<'_> {
    /// Borrows the design's columns. The lookups are borrowed by [`Design::lookups`].
    pub fn borrow(&self) -> PyResult<atlas::Design<'_>> {
        Ok(atlas::Design {
            waves: self.waves.as_ref().map(Waves::borrow).transpose()?.unwrap_or_default(),
            dense: self.dense.iter().map(Dense::borrow).collect::<PyResult<_>>()?,
        })
    }

    pub fn lookups(&self) -> PyResult<Vec<atlas::Lookup<'_>>> {
        let borrowed = self.lookups.iter().map(|Lookup { index, table, replaces }| {
            Ok(atlas::Lookup { index: index.borrow()?, table: table.view(), replaces: *replaces })
        });
        borrowed.collect()
    }
}

#[pyfunction]
pub fn design_matrix<'py>(py: Python<'py>, design: Design, rows: usize) -> PyResult<Matrix<'py>> {
    let design = design.borrow()?;
    let matrix = py.detach(|| {
        let mut matrix = Array2::ones((rows, 1 + design.columns()));
        for (row, columns) in matrix.rows_mut().into_iter().enumerate() {
            design.row(row, &mut columns.into_slice().unwrap_or_default()[1..]);
        }
        matrix
    });
    Ok(matrix.into_pyarray(py))
}
