//! Whole rows of an array, moved to and from vectors or a [`Matrix`].

use std::ops::Range;

use super::{Matrix, Output, View, pieces};
use crate::simd::{DType, MAX_LANES, Vector, outlined};

impl View<'_> {
    /// Copies this array's rows, from row `first` on, to `rows` of `matrix`. Spare lanes get zeros.
    #[inline(always)]
    pub(crate) fn load_rows<V: Vector>(
        &self,
        first: usize,
        matrix: &mut Matrix<V>,
        rows: Range<usize>,
    ) {
        outlined!(V, {
            let (columns, whole) = (self.shape[1], self.adjacent_vectors::<V>(first + rows.len()));
            with_dtype!(self.dtype, D => for (i, row) in rows.clone().enumerate() {
                let from = self.address(first + i, 0);
                for (j, vector) in matrix[row][..whole].iter_mut().enumerate() {
                    // SAFETY: the row exists, and these columns are adjacent.
                    *vector = unsafe { V::read(from.add(j * V::LANES * D.size()), D) };
                }
            });
            for some in pieces(whole * V::LANES..columns, V::LANES) {
                for part in pieces(rows.clone(), MAX_LANES) {
                    let mut tile = [V::zero(); MAX_LANES];
                    self.load(first + part.start - rows.start, &some, &mut tile[..part.len()]);
                    for (i, row) in part.enumerate() {
                        matrix[row][some.start / V::LANES] = tile[i];
                    }
                }
            }
        })
    }

    /// Fills the vectors with one row, and zeros in the spare lanes.
    #[inline(always)]
    pub(crate) fn load_row<V: Vector>(&self, row: usize, vectors: &mut [V]) {
        let (whole, from) = (self.adjacent_vectors::<V>(row + 1), self.address(row, 0));
        with_dtype!(self.dtype, D => for (j, vector) in vectors[..whole].iter_mut().enumerate() {
            // SAFETY: the row exists, and these columns are adjacent.
            *vector = unsafe { V::read(from.add(j * V::LANES * D.size()), D) };
        });
        for some in pieces(whole * V::LANES..self.shape[1], V::LANES) {
            vectors[some.start / V::LANES] = self.vector(row, &some);
        }
    }

    /// How many whole vectors of a row can be read directly: none unless the columns are adjacent
    /// in memory. Asserts that the first `rows` rows exist.
    #[inline(always)]
    fn adjacent_vectors<V: Vector>(&self, rows: usize) -> usize {
        self.check(rows, 0);
        if self.is_dense_along(1) { self.shape[1] / V::LANES } else { 0 }
    }
}

impl Output<'_> {
    /// The inverse of [`View::load_row`].
    #[inline(always)]
    pub(crate) fn store_row<V: Vector>(&self, row: usize, vectors: &[V]) {
        let (whole, to) = (self.0.adjacent_vectors::<V>(row + 1), self.0.address(row, 0));
        with_dtype!(self.0.dtype, D => for (j, vector) in vectors[..whole].iter().enumerate() {
            // SAFETY: the row exists, and these columns are adjacent.
            unsafe { vector.write(to.add(j * V::LANES * D.size()), D) };
        });
        for some in pieces(whole * V::LANES..self.0.shape[1], V::LANES) {
            self.store(row, &some, &[vectors[some.start / V::LANES]]);
        }
    }

    /// Calls `change` with the index and the value of each vector of a row, and stores the results
    /// if `writes` is true. `change` must be an `#[inline(always)]` closure.
    #[inline(always)]
    pub(crate) fn change_row<V: Vector>(
        &self,
        row: usize,
        writes: bool,
        mut change: impl FnMut(usize, V) -> V,
    ) {
        let (whole, start) = (self.0.adjacent_vectors::<V>(row + 1), self.0.address(row, 0));
        with_dtype!(self.0.dtype, D => for j in 0..whole {
            // SAFETY: the row exists, and these columns are adjacent.
            unsafe {
                let place = start.add(j * V::LANES * D.size());
                let changed = change(j, V::read(place, D));
                if writes {
                    changed.write(place, D);
                }
            }
        });
        for some in pieces(whole * V::LANES..self.0.shape[1], V::LANES) {
            let changed = change(some.start / V::LANES, self.0.vector(row, &some));
            if writes {
                self.store(row, &some, &[changed]);
            }
        }
    }

    /// The inverse of [`View::load_rows`].
    #[inline(always)]
    pub(crate) fn store_rows<V: Vector>(
        &self,
        first: usize,
        matrix: &Matrix<V>,
        rows: Range<usize>,
    ) {
        outlined!(V, {
            let (columns, whole) =
                (self.0.shape[1], self.0.adjacent_vectors::<V>(first + rows.len()));
            with_dtype!(self.0.dtype, D => for (i, row) in rows.clone().enumerate() {
                let to = self.0.address(first + i, 0);
                for (j, vector) in matrix[row][..whole].iter().enumerate() {
                    // SAFETY: the row exists, and these columns are adjacent.
                    unsafe { vector.write(to.add(j * V::LANES * D.size()), D) };
                }
            });
            for some in pieces(whole * V::LANES..columns, V::LANES) {
                for part in pieces(rows.clone(), MAX_LANES) {
                    let mut tile = [V::zero(); MAX_LANES];
                    for (i, row) in part.clone().enumerate() {
                        tile[i] = matrix[row][some.start / V::LANES];
                    }
                    self.store(first + part.start - rows.start, &some, &tile[..part.len()]);
                }
            }
        })
    }
}
