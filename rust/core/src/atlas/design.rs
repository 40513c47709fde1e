//! The terms of a model, computed on demand for each row. A fit never builds the design matrix.
//!
//! The kernels know three kinds of term: Fourier columns of the position ("waves"), dense columns,
//! and lookups in a table. What a term means is the Python layer's concern. Slices that have a
//! value for each row are in C order.

use crate::array::View;
use crate::runtime::error::Error;
use crate::simd::prefetch;

/// The number of dense columns in the default atlas. The passes have specialised loops for it.
pub(super) const DEFAULT_COLUMNS: usize = 2;

/// Every column but the intercept: the Fourier columns, then the dense ones.
#[derive(Clone, Default)]
pub struct Design<'a> {
    pub waves: Waves<'a>,
    pub dense: Vec<Dense<'a>>,
}

/// A cosine and a sine of the position for each angle.
#[derive(Clone, Copy, Default)]
pub struct Waves<'a> {
    /// The angle per position of each harmonic.
    pub angles: &'a [f64],
    /// Precomputed columns of the first few positions, since a sine costs as much as reading 100
    /// values.
    pub known: &'a [f64],
    pub positions: &'a [i64],
    /// Positions outside these bounds take the columns of the nearest bound.
    pub bounds: (i64, i64),
}

/// Columns that differ from row to row.
#[derive(Clone, Copy)]
pub enum Dense<'a> {
    Waves(Waves<'a>),
    Powers(Powers<'a>),
    /// The user's own `(sequences, length, columns)` array, and its name for error messages.
    Given(View<'a>, &'a str),
}

/// `s, s², …`, where `s` is a value that has been clamped and standardised.
#[derive(Clone, Copy)]
pub struct Powers<'a> {
    pub degree: usize,
    /// A value for each row or, with `keys`, for each key. A key past the end gets the lower bound.
    pub values: &'a [f64],
    pub keys: Option<&'a [i64]>,
    pub bounds: (f64, f64),
    pub mean: f64,
    pub sd: f64,
}

/// Maps a row to its key, and a key to an entry of a table. Some rows have no entry.
#[derive(Clone, Copy)]
pub struct Index<'a> {
    /// Each row's key.
    pub keys: &'a [i64],
    /// Each key's entry. A key has no entry if its value here is negative or missing.
    pub entries: &'a [i64],
}

impl Index<'_> {
    #[inline(always)]
    pub(super) fn entry(&self, row: usize) -> Option<usize> {
        usize::try_from(*self.entries.get(self.keys[row] as usize)?).ok()
    }
}

impl Waves<'_> {
    pub fn columns(&self) -> usize {
        2 * self.angles.len()
    }

    /// The row's position, clamped to the bounds. Rows with the same key have the same columns.
    #[inline(always)]
    pub(super) fn key(&self, row: usize) -> i64 {
        match self.angles {
            [] => self.bounds.0,
            _ => self.positions[row].max(self.bounds.0).min(self.bounds.1),
        }
    }

    #[inline(always)]
    pub(super) fn fill(&self, key: i64, columns: &mut [f64]) {
        let start = (key as usize).saturating_mul(columns.len());
        match self.known.get(start..start.saturating_add(columns.len())) {
            Some(known) => columns.copy_from_slice(known),
            None => self.compute(key, columns),
        }
    }

    fn compute(&self, key: i64, columns: &mut [f64]) {
        for (pair, angle) in columns.chunks_exact_mut(2).zip(self.angles) {
            (pair[1], pair[0]) = (angle * key as f64).sin_cos();
        }
    }
}

impl Powers<'_> {
    #[inline(always)]
    fn fill(&self, row: usize, columns: &mut [f64]) {
        let (low, high) = self.bounds;
        let value = match self.keys {
            Some(keys) => self.values.get(keys[row] as usize).copied().unwrap_or(low),
            None => self.values[row],
        };
        let score =
            if self.sd == 0.0 { 0.0 } else { (value.max(low).min(high) - self.mean) / self.sd };
        let mut power = 1.0;
        for column in columns {
            power *= score;
            *column = power;
        }
    }
}

impl Dense<'_> {
    #[inline(always)]
    fn columns(&self) -> usize {
        match self {
            Dense::Waves(waves) => waves.columns(),
            Dense::Powers(powers) => powers.degree,
            Dense::Given(view, _) => view.shape()[2],
        }
    }
}

impl Design<'_> {
    /// The same design with its Fourier columns treated as dense, for rows that seldom share a
    /// position.
    pub(super) fn all_dense(&self) -> Self {
        let dense = [Dense::Waves(self.waves)].into_iter().chain(self.dense.clone()).collect();
        Design { waves: Waves::default(), dense }
    }

    pub fn dense_columns(&self) -> usize {
        self.dense.iter().map(Dense::columns).sum()
    }

    pub fn columns(&self) -> usize {
        self.waves.columns() + self.dense_columns()
    }

    #[inline(always)]
    pub(super) fn fill_dense(&self, row: usize, mut columns: &mut [f64]) {
        for term in &self.dense {
            let own;
            (own, columns) = columns.split_at_mut(term.columns());
            match term {
                Dense::Waves(waves) => waves.fill(waves.key(row), own),
                Dense::Powers(powers) => powers.fill(row, own),
                Dense::Given(view, _) => {
                    let values = view.flat_row(row);
                    own.iter_mut().enumerate().for_each(|(j, column)| *column = values.get(j, 0));
                }
            }
        }
    }

    /// Prefetches the values that [`Design::fill_dense`] will look up for this row.
    #[inline(always)]
    pub(super) fn prefetch(&self, row: usize) {
        for term in &self.dense {
            if let Dense::Powers(Powers { values, keys, .. }) = term {
                let index = keys.map_or(row, |keys| keys[row] as usize);
                prefetch(values.as_ptr().wrapping_add(index).cast());
            }
        }
    }

    /// Writes all the columns of one row.
    #[inline(always)]
    pub fn row(&self, row: usize, columns: &mut [f64]) {
        let (fourier, dense) = columns.split_at_mut(self.waves.columns());
        self.waves.fill(self.waves.key(row), fourier);
        self.fill_dense(row, dense);
    }

    /// The user's arrays among the columns, with their names.
    pub(super) fn given(&self) -> impl Iterator<Item = (&View<'_>, &str)> {
        self.dense.iter().filter_map(|term| match term {
            Dense::Given(view, name) => Some((view, *name)),
            _ => None,
        })
    }

    /// The error for a row that has NaN or infinity in `x` or in the given columns.
    pub(super) fn find_non_finite(&self, x: &View, row: usize) -> Option<Error> {
        [(x, "x")].into_iter().chain(self.given()).find_map(|(array, name)| {
            let values = array.flat_row(row);
            let finite = (0..values.shape()[0]).all(|j| values.get(j, 0).is_finite());
            (!finite).then(|| Error::not_finite(name, row))
        })
    }
}
