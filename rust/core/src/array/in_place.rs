//! Panels that a kernel reads or writes directly in the caller's memory, a few rows at a time.
//!
//! The alternative is to copy each panel to a buffer first. But a loop that only copies stalls on
//! every cache miss, whereas a loop that also computes hides the wait.

use std::marker::PhantomData;
use std::ops::Range;

use super::{Output, View};
use crate::simd::{DType, Vector};

/// A checked region of a matrix: some rows by a few whole vectors of adjacent columns.
#[derive(Clone, Copy)]
pub struct InPlace<'a, V> {
    data: *mut u8,
    down: isize,
    rows: usize,
    vectors: usize,
    dtype: DType,
    borrow: PhantomData<&'a V>,
}

#[derive(Clone, Copy)]
pub struct InPlaceOutput<'a, V>(InPlace<'a, V>);

impl<'a> View<'a> {
    /// Direct access to these rows and columns. Returns `None` unless the columns are adjacent in
    /// memory and fill whole vectors, and the number of rows is a multiple of `group`.
    #[inline(always)]
    pub(crate) fn in_place<V: Vector>(
        &self,
        rows: &Range<usize>,
        columns: &Range<usize>,
        group: usize,
    ) -> Option<InPlace<'a, V>> {
        self.check(rows.end, columns.end);
        let is_whole = columns.len().is_multiple_of(V::LANES) && rows.len().is_multiple_of(group);
        (is_whole && self.is_dense_along(1)).then_some(InPlace {
            data: self.address(rows.start, columns.start),
            down: self.strides[0],
            rows: rows.len(),
            vectors: columns.len() / V::LANES,
            dtype: self.dtype,
            borrow: PhantomData,
        })
    }
}

impl<'a> Output<'a> {
    /// As [`View::in_place`].
    #[inline(always)]
    pub(crate) fn in_place<V: Vector>(
        &self,
        rows: &Range<usize>,
        columns: &Range<usize>,
        group: usize,
    ) -> Option<InPlaceOutput<'a, V>> {
        self.0.in_place(rows, columns, group).map(InPlaceOutput)
    }
}

impl<V: Vector> InPlace<'_, V> {
    /// The address of the `vector`-th vector of row `first`. Asserts that the vector exists in
    /// `rows` rows from there on.
    #[inline(always)]
    fn start(&self, first: usize, rows: usize, vector: usize, dtype: DType) -> *mut u8 {
        assert!(first + rows <= self.rows && vector < self.vectors);
        let row = self.data.wrapping_offset(first as isize * self.down);
        row.wrapping_add(vector * V::LANES * dtype.size())
    }

    #[inline(always)]
    pub fn read<const R: usize>(&self, first: usize, vector: usize) -> [V; R] {
        let mut values = [V::zero(); R];
        with_dtype!(self.dtype, D => for i in 0..R {
            let from = self.start(first, R, vector, D);
            // SAFETY: the row exists, and these `LANES` columns of the row are adjacent.
            values[i] = unsafe { V::read(from.offset(i as isize * self.down), D) };
        });
        values
    }
}

impl<V: Vector> InPlaceOutput<'_, V> {
    #[inline(always)]
    pub fn write<const R: usize>(&self, first: usize, vector: usize, values: [V; R]) {
        with_dtype!(self.0.dtype, D => for i in 0..R {
            let to = self.0.start(first, R, vector, D);
            // SAFETY: as in `read`, and the panel came from an `Output`, so it is writable.
            unsafe { values[i].write(to.offset(i as isize * self.0.down), D) };
        });
    }
}
