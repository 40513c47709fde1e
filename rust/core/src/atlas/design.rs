//! The columns of the design, made on demand. The matrix itself is never built for a fit.

use crate::array::View;
use crate::error::Error;

/// Every column but the intercept: Fourier columns of the position, powers of the standardised
/// log frequency, then covariates. The last two kinds differ from row to row and are called dense.
///
/// Slices are indexed by row, in C order, and may be empty if their block is off.
#[derive(Clone, Copy)]
pub struct Design<'a> {
    /// The angle per position of each harmonic.
    pub angles: &'a [f64],
    pub positions: &'a [i64],
    /// Positions outside these bounds take the Fourier columns of the nearest bound.
    pub bounds: (i64, i64),
    pub degree: usize,
    pub frequency: &'a [f64],
    /// `(sequences, length, columns)`.
    pub covariates: Option<View<'a>>,
    /// What the user calls the covariates.
    pub covariates_name: &'static str,
}

impl Design<'_> {
    pub fn fourier_columns(&self) -> usize {
        2 * self.angles.len()
    }

    pub fn dense_columns(&self) -> usize {
        self.degree + self.covariates.map_or(0, |view| view.shape()[2])
    }

    pub fn columns(&self) -> usize {
        self.fourier_columns() + self.dense_columns()
    }

    /// Rows with the same key have the same Fourier columns.
    pub(super) fn key(&self, row: usize) -> i64 {
        match self.angles {
            [] => i64::MAX,
            _ => self.positions[row].max(self.bounds.0).min(self.bounds.1),
        }
    }

    pub(super) fn fourier(&self, key: i64, columns: &mut [f64]) {
        for (pair, angle) in columns.chunks_exact_mut(2).zip(self.angles) {
            (pair[1], pair[0]) = (angle * key as f64).sin_cos();
        }
    }

    #[inline]
    pub(super) fn dense(&self, row: usize, columns: &mut [f64]) {
        let (powers, rest) = columns.split_at_mut(self.degree);
        let mut power = 1.0;
        for column in powers {
            power *= self.frequency[row];
            *column = power;
        }
        if let Some(covariates) = self.covariates {
            let covariates = covariates.flat_row(row);
            rest.iter_mut().enumerate().for_each(|(j, column)| *column = covariates.get(j, 0));
        }
    }

    /// Writes all the columns of one row.
    pub fn row(&self, row: usize, columns: &mut [f64]) {
        let (fourier, dense) = columns.split_at_mut(self.fourier_columns());
        self.fourier(self.key(row), fourier);
        self.dense(row, dense);
    }

    /// The error for a row that has NaN or infinity in `x` or its covariates.
    pub(super) fn find_fault(&self, x: &View, row: usize) -> Option<Error> {
        let arrays = [("x", Some(*x)), (self.covariates_name, self.covariates)];
        arrays.into_iter().find_map(|(name, array)| {
            let values = array?.flat_row(row);
            let finite = (0..values.shape()[0]).all(|j| values.get(j, 0).is_finite());
            (!finite).then_some(Error::NotFinite { name, row })
        })
    }
}

/// A stable sort of `rows`, in linear time for the usual narrow range of keys.
pub(super) fn sorted_by(rows: &[usize], key: impl Fn(usize) -> i64) -> Vec<usize> {
    let bounds = |(low, high): (i64, i64), &row| (low.min(key(row)), high.max(key(row)));
    let (low, high) = rows.iter().fold((i64::MAX, i64::MIN), bounds);
    let mut sorted = rows.to_vec();
    if low >= high {
        return sorted;
    }
    if high.abs_diff(low) > 4 * rows.len() as u64 {
        sorted.sort_by_key(|&row| key(row));
        return sorted;
    }
    let mut starts = vec![0; (high - low) as usize + 2];
    rows.iter().for_each(|&row| starts[(key(row) - low) as usize + 1] += 1);
    (1..starts.len()).for_each(|i| starts[i] += starts[i - 1]);
    for &row in rows {
        let place = &mut starts[(key(row) - low) as usize];
        sorted[*place] = row;
        *place += 1;
    }
    sorted
}
