//! Strips: some rows of a matrix by one vector of its columns, moved to and from vectors.
//!
//! This is where dtypes and strides end. A matrix whose rows are adjacent in memory, such as a
//! time-contiguous input, is transposed square by square in registers.

use std::ops::Range;

use super::{DType, Output, View};
use crate::simd::{MAX_LANES, Real, Vector, prefetch};

/// The rows in a full strip.
pub const STRIP: usize = 64;
const PACKED: usize = 4;

/// Each round interleaves the two halves, which rotates the bits of every value's index by one.
#[inline(always)]
fn riffle<V: Vector>(mut vectors: [V; PACKED], rounds: u32) -> [V; PACKED] {
    for _ in 0..rounds {
        let ((a, b), (c, d)) = (vectors[0].zip(vectors[2]), vectors[1].zip(vectors[3]));
        vectors = [a, b, c, d];
    }
    vectors
}

impl View<'_> {
    /// Fills `strip[i]` with `columns` of row `first + i`, and zeros in the spare lanes.
    #[inline(always)]
    pub(crate) fn load<V: Vector>(&self, first: usize, columns: &Range<usize>, strip: &mut [V]) {
        assert!(columns.len() <= V::LANES);
        self.check(first + strip.len(), columns.end);
        // SAFETY: checked above.
        with_dtype!(self.dtype, D => unsafe { self.load_as(D, first, columns, strip) })
    }

    /// [`View::load`] of one row.
    #[inline(always)]
    pub(crate) fn vector<V: Vector>(&self, row: usize, columns: &Range<usize>) -> V {
        let mut found = [V::zero()];
        self.load(row, columns, &mut found);
        found[0]
    }

    /// [`View::load`] of every row, which is quick for a convolution's usual four taps.
    #[inline(always)]
    pub(crate) fn load_all<V: Vector>(&self, columns: &Range<usize>, strip: &mut [V]) {
        if !self.is_packed::<V>(strip.len(), columns) {
            return self.load(0, columns, strip);
        }
        let (mut vectors, from) = ([V::zero(); PACKED], self.address(0, columns.start));
        with_dtype!(self.dtype, D => for i in 0..PACKED {
            // SAFETY: these are the values of the columns, which exist and are adjacent.
            vectors[i] = unsafe { V::read(from.add(i * V::LANES * D.size()), D) };
        });
        strip.copy_from_slice(&riffle(vectors, V::LANES.ilog2()));
    }

    /// Whether `rows` is `PACKED`, and a whole vector of such columns lies end to end.
    #[inline(always)]
    fn is_packed<V: Vector>(&self, rows: usize, columns: &Range<usize>) -> bool {
        self.check(rows, columns.end);
        let is_adjacent =
            self.is_dense_along(0) && self.strides[1] == (PACKED * self.dtype.size()) as isize;
        rows == PACKED && columns.len() == V::LANES && is_adjacent
    }

    #[inline(always)]
    unsafe fn load_as<V: Vector>(
        &self,
        dtype: DType,
        first: usize,
        columns: &Range<usize>,
        strip: &mut [V],
    ) {
        let mut done = 0;
        if columns.len() == V::LANES && self.is_dense_along(1) {
            for i in 0..strip.len() {
                // SAFETY: these `LANES` columns exist and are adjacent.
                strip[i] = unsafe { V::read(self.address(first + i, columns.start), dtype) };
            }
            return;
        }
        if columns.len() == V::LANES && self.is_dense_along(0) {
            while done + V::LANES <= strip.len() {
                let mut square = [V::zero(); MAX_LANES];
                for j in 0..V::LANES {
                    let from = self.address(first + done, columns.start + j);
                    // SAFETY: these `LANES` rows exist and are adjacent.
                    square[j] = unsafe { V::read(from, dtype) };
                }
                V::transpose(&mut square);
                strip[done..][..V::LANES].copy_from_slice(&square[..V::LANES]);
                done += V::LANES;
            }
        }
        // The gradient of a sum arrives as one value, expanded.
        if columns.len() == V::LANES && self.strides[1] == 0 {
            for i in 0..strip.len() {
                // SAFETY: the row and the column exist.
                strip[i] = V::constant(unsafe { dtype.read(self.address(first + i, 0)) });
            }
            return;
        }
        for i in done..strip.len() {
            // SAFETY: the row and the columns exist.
            strip[i] = V::load(&unsafe { self.gather(first + i, columns) });
        }
    }

    #[inline(never)]
    pub(super) unsafe fn gather<T: Real>(
        &self,
        row: usize,
        columns: &Range<usize>,
    ) -> [T; MAX_LANES] {
        let mut lanes = [T::default(); MAX_LANES];
        with_dtype!(self.dtype, D => for (lane, j) in lanes.iter_mut().zip(columns.clone()) {
            // SAFETY: the caller's promise that the row and the columns exist.
            *lane = T::from_f64(unsafe { D.read(self.address(row, j)) });
        });
        lanes
    }
}

impl Output<'_> {
    /// Writes the start of one row, a value at a time.
    pub(crate) fn set_row<T: Real>(&self, row: usize, values: &[T]) {
        self.0.check(row + 1, values.len());
        // SAFETY: checked above.
        unsafe { self.scatter(row, &(0..values.len()), values) }
    }

    /// The inverse of [`View::load`]. Spare lanes are dropped.
    #[inline(always)]
    pub(crate) fn store<V: Vector>(&self, first: usize, columns: &Range<usize>, strip: &[V]) {
        assert!(columns.len() <= V::LANES);
        self.0.check(first + strip.len(), columns.end);
        // SAFETY: checked above.
        with_dtype!(self.0.dtype, D => unsafe { self.store_as(D, first, columns, strip) })
    }

    /// The inverse of [`View::load_all`].
    #[inline(always)]
    pub(crate) fn store_all<V: Vector>(&self, columns: &Range<usize>, strip: &[V]) {
        if !self.0.is_packed::<V>(strip.len(), columns) {
            return self.store(0, columns, strip);
        }
        let rounds = if V::LANES > 1 { PACKED.ilog2() } else { 0 };
        let vectors = riffle([strip[0], strip[1], strip[2], strip[3]], rounds);
        let to = self.0.address(0, columns.start);
        with_dtype!(self.0.dtype, D => for i in 0..PACKED {
            // SAFETY: these are the values of the columns, which exist and are adjacent.
            unsafe { vectors[i].write(to.add(i * V::LANES * D.size()), D) };
        });
    }

    #[inline(always)]
    unsafe fn store_as<V: Vector>(
        &self,
        dtype: DType,
        first: usize,
        columns: &Range<usize>,
        strip: &[V],
    ) {
        let (view, mut done) = (&self.0, 0);
        if columns.len() == V::LANES && view.is_dense_along(1) {
            for i in 0..strip.len() {
                // SAFETY: these `LANES` columns exist and are adjacent.
                unsafe { strip[i].write(view.address(first + i, columns.start), dtype) };
            }
            return;
        }
        if columns.len() == V::LANES && view.is_dense_along(0) {
            while done + V::LANES <= strip.len() {
                let mut square = [V::zero(); MAX_LANES];
                square[..V::LANES].copy_from_slice(&strip[done..][..V::LANES]);
                V::transpose(&mut square);
                for j in 0..V::LANES {
                    // SAFETY: these `LANES` rows exist and are adjacent.
                    unsafe {
                        square[j].write(view.address(first + done, columns.start + j), dtype)
                    };
                }
                done += V::LANES;
            }
        }
        for i in done..strip.len() {
            // SAFETY: the row and the columns exist.
            unsafe { self.scatter(first + i, columns, &strip[i].lanes()) };
        }
    }

    #[inline(never)]
    pub(super) unsafe fn scatter<T: Real>(&self, row: usize, columns: &Range<usize>, lanes: &[T]) {
        with_dtype!(self.0.dtype, D => for (lane, j) in lanes.iter().zip(columns.clone()) {
            // SAFETY: the caller's promise that the row and the columns exist.
            unsafe { D.write(self.0.address(row, j), lane.to_f64()) };
        });
    }
}

/// The cache lines of a strip that will be needed soon.
///
/// A strip's rows are a page or more apart, which defeats the hardware prefetcher. The recurrence
/// therefore asks for one line per step, and memory works while it computes.
pub struct Lookahead<'a> {
    view: View<'a>,
    origin: *const u8,
    offsets: [isize; STRIP],
}

impl<'a> Lookahead<'a> {
    pub fn new(view: View<'a>, lanes: usize) -> Self {
        let [down, across, ..] = view.strides;
        let offsets = std::array::from_fn(|i| match view.is_dense_along(0) {
            true => (i % lanes) as isize * across + (i - i % lanes) as isize * down,
            false => i as isize * down,
        });
        Lookahead { view, origin: view.data, offsets }
    }

    /// Aims at the strip that starts at this row and column, which need not exist.
    #[inline(always)]
    pub fn aim(&mut self, row: usize, column: usize) {
        self.origin = self.view.address(row, column);
    }

    #[inline(always)]
    pub fn fetch(&self, i: usize) {
        prefetch(self.origin.wrapping_offset(self.offsets[i]));
    }
}
