//! Loads and stores tiles. A tile is some rows of a matrix by one vector of its columns.
//!
//! Dtypes and strides are handled here, so that kernels see only vectors. A column-major matrix,
//! such as a time-contiguous input, is transposed in registers, `LANES` by `LANES` values at a
//! time.

use std::ops::Range;

use super::{Output, View, pieces};
use crate::simd::{Bytes, DType, MAX_LANES, Real, Vector, outlined};

/// The rows in a full tile.
pub const TILE_ROWS: usize = 64;
/// The rows of a tile that `load_all` and `store_all` have a fast path for.
const PACKED: usize = 4;
/// Fewer values than this are moved one at a time, which is quicker than transposing a square.
const WORTH_A_SQUARE: usize = 32;

/// Transposes `PACKED` vectors by perfect shuffles. Each round interleaves the two halves of all
/// the values, which rotates the bits of every value's index by one place.
#[inline(always)]
fn interleave<V: Vector>(mut vectors: [V; PACKED], rounds: u32) -> [V; PACKED] {
    for _ in 0..rounds {
        let ((a, b), (c, d)) = (vectors[0].zip(vectors[2]), vectors[1].zip(vectors[3]));
        vectors = [a, b, c, d];
    }
    vectors
}

/// [`Vector::read`] of the first `count` lanes, with zeros in the rest.
#[inline(always)]
unsafe fn read_some<V: Vector>(from: *const u8, dtype: DType, count: usize) -> V {
    // SAFETY: the caller's promise that `count` values are readable.
    unsafe { V::read(V::read_bytes(from, count * dtype.size()).0.as_ptr(), dtype) }
}

/// [`Vector::write`] of the first `count` lanes.
#[inline(always)]
unsafe fn write_some<V: Vector>(vector: V, to: *mut u8, dtype: DType, count: usize) {
    let mut bytes = Bytes::ZEROS;
    // SAFETY: the caller's promise that `count` values are writable.
    unsafe {
        vector.write(bytes.0.as_mut_ptr(), dtype);
        V::write_bytes(&bytes, to, count * dtype.size());
    }
}

impl View<'_> {
    /// Fills `tile[i]` with `columns` of row `first + i`, and zeros in the spare lanes.
    #[inline(always)]
    pub(crate) fn load<V: Vector>(&self, first: usize, columns: &Range<usize>, tile: &mut [V]) {
        assert!(columns.len() <= V::LANES);
        self.check(first + tile.len(), columns.end);
        if columns.len() < V::LANES || !self.is_dense_along(1) {
            // SAFETY: checked above.
            return outlined!(V, { unsafe { self.load_any(first, columns, tile) } });
        }
        with_dtype!(self.dtype, D => for i in 0..tile.len() {
            // SAFETY: these `LANES` columns exist and are adjacent.
            tile[i] = unsafe { V::read(self.address(first + i, columns.start), D) };
        })
    }

    /// [`View::load`] of one row.
    #[inline(always)]
    pub(crate) fn vector<V: Vector>(&self, row: usize, columns: &Range<usize>) -> V {
        let mut found = [V::zero()];
        self.load(row, columns, &mut found);
        found[0]
    }

    /// [`View::load`] of every row, with a fast path for a convolution's usual four taps.
    #[inline(always)]
    pub(crate) fn load_all<V: Vector>(&self, columns: &Range<usize>, tile: &mut [V]) {
        if !self.is_packed::<V>(tile.len(), columns) {
            return self.load(0, columns, tile);
        }
        let (mut vectors, from) = ([V::zero(); PACKED], self.address(0, columns.start));
        with_dtype!(self.dtype, D => for i in 0..PACKED {
            // SAFETY: these are the values of the columns, which exist and are adjacent.
            vectors[i] = unsafe { V::read(from.add(i * V::LANES * D.size()), D) };
        });
        tile.copy_from_slice(&interleave(vectors, V::LANES.ilog2()));
    }

    /// Whether the tile has `PACKED` rows and `LANES` columns, and is contiguous in column-major
    /// order.
    #[inline(always)]
    fn is_packed<V: Vector>(&self, rows: usize, columns: &Range<usize>) -> bool {
        self.check(rows, columns.end);
        let is_adjacent =
            self.is_dense_along(0) && self.strides[1] == (PACKED * self.dtype.size()) as isize;
        rows == PACKED && columns.len() == V::LANES && is_adjacent
    }

    /// # Safety
    /// The rows and the columns must exist.
    #[inline(always)]
    unsafe fn load_any<V: Vector>(&self, first: usize, columns: &Range<usize>, tile: &mut [V]) {
        let is_transposed = self.is_worth_transposing(tile.len(), columns);
        // SAFETY: the caller's promise. Each read is of values that are adjacent, as checked.
        unsafe {
            if is_transposed {
                for some in pieces(0..tile.len(), V::LANES) {
                    let (mut square, row) = ([V::zero(); MAX_LANES], first + some.start);
                    let (from, across) = (self.address(row, columns.start), self.strides[1]);
                    if some.len() == V::LANES && columns.len() == V::LANES {
                        with_dtype!(self.dtype, D => for j in 0..V::LANES {
                            square[j] = V::read(from.offset(j as isize * across), D);
                        });
                        V::transpose(&mut square);
                        tile[some.start..][..V::LANES].copy_from_slice(&square[..V::LANES]);
                        continue;
                    }
                    let mut part = [V::zero(); MAX_LANES];
                    with_dtype!(self.dtype, D => for j in 0..columns.len() {
                        part[j] = read_some(from.offset(j as isize * across), D, some.len());
                    });
                    V::transpose(&mut part);
                    tile[some.clone()].copy_from_slice(&part[..some.len()]);
                }
            } else if self.is_dense_along(1) {
                with_dtype!(self.dtype, D => for i in 0..tile.len() {
                    tile[i] = read_some(self.address(first + i, columns.start), D, columns.len());
                })
            } else if columns.len() == V::LANES && self.strides[1] == 0 {
                // The gradient of `y.sum()` arrives as one broadcast value.
                for i in 0..tile.len() {
                    tile[i] = V::constant(self.dtype.read(self.address(first + i, 0)));
                }
            } else {
                for i in 0..tile.len() {
                    tile[i] = V::load(&self.gather(first + i, columns));
                }
            }
        }
    }

    #[inline(always)]
    fn is_worth_transposing(&self, rows: usize, columns: &Range<usize>) -> bool {
        self.is_dense_along(0) && !self.is_dense_along(1) && rows * columns.len() >= WORTH_A_SQUARE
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
    pub(crate) fn store<V: Vector>(&self, first: usize, columns: &Range<usize>, tile: &[V]) {
        assert!(columns.len() <= V::LANES);
        self.0.check(first + tile.len(), columns.end);
        if columns.len() < V::LANES || !self.0.is_dense_along(1) {
            // SAFETY: checked above.
            return outlined!(V, { unsafe { self.store_any(first, columns, tile) } });
        }
        with_dtype!(self.0.dtype, D => for i in 0..tile.len() {
            // SAFETY: these `LANES` columns exist and are adjacent.
            unsafe { tile[i].write(self.0.address(first + i, columns.start), D) };
        })
    }

    /// The inverse of [`View::load_all`].
    #[inline(always)]
    pub(crate) fn store_all<V: Vector>(&self, columns: &Range<usize>, tile: &[V]) {
        if !self.0.is_packed::<V>(tile.len(), columns) {
            return self.store(0, columns, tile);
        }
        let rounds = if V::LANES > 1 { PACKED.ilog2() } else { 0 };
        let vectors = interleave([tile[0], tile[1], tile[2], tile[3]], rounds);
        let to = self.0.address(0, columns.start);
        with_dtype!(self.0.dtype, D => for i in 0..PACKED {
            // SAFETY: these are the values of the columns, which exist and are adjacent.
            unsafe { vectors[i].write(to.add(i * V::LANES * D.size()), D) };
        });
    }

    /// # Safety
    /// The rows and the columns must exist.
    #[inline(always)]
    unsafe fn store_any<V: Vector>(&self, first: usize, columns: &Range<usize>, tile: &[V]) {
        let view = &self.0;
        // SAFETY: the caller's promise. Each write is of values that are adjacent, as checked.
        unsafe {
            if view.is_worth_transposing(tile.len(), columns) {
                for some in pieces(0..tile.len(), V::LANES) {
                    let to = view.address(first + some.start, columns.start);
                    let (mut square, across) = ([V::zero(); MAX_LANES], view.strides[1]);
                    if some.len() == V::LANES && columns.len() == V::LANES {
                        square[..V::LANES].copy_from_slice(&tile[some.start..][..V::LANES]);
                        V::transpose(&mut square);
                        with_dtype!(view.dtype, D => for j in 0..V::LANES {
                            square[j].write(to.offset(j as isize * across), D);
                        });
                        continue;
                    }
                    let mut part = [V::zero(); MAX_LANES];
                    part[..some.len()].copy_from_slice(&tile[some.clone()]);
                    V::transpose(&mut part);
                    with_dtype!(view.dtype, D => for j in 0..columns.len() {
                        write_some(part[j], to.offset(j as isize * across), D, some.len());
                    });
                }
            } else if view.is_dense_along(1) {
                with_dtype!(view.dtype, D => for i in 0..tile.len() {
                    write_some(tile[i], view.address(first + i, columns.start), D, columns.len());
                })
            } else {
                for i in 0..tile.len() {
                    self.scatter(first + i, columns, &tile[i].lanes());
                }
            }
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
