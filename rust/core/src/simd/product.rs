//! Products of small matrices that are already in cache.
//!
//! A library's product would pack both operands at every call, and could not leave out half of a
//! triangle: multiplying by its zeros instead would carry a NaN backwards in time.

use std::ops::{Index, IndexMut};

use super::{MAX_LANES, Vector};
use crate::array::Upcoming;

/// Rows of vectors. Both sizes are padded to whole squares, and start as zeros.
#[derive(Clone)]
pub struct Matrix<V> {
    vectors: Vec<V>,
    width: usize,
    /// Odd, so that a column is spread over the whole cache.
    stride: usize,
}

/// The left operand, which is read a value at a time, and so either way round.
#[derive(Clone, Copy)]
pub struct Left<'a, T> {
    values: &'a [T],
    down: usize,
    across: usize,
}

/// Of a product: `(rows, depth) × (depth, columns)`.
#[derive(Clone, Copy)]
pub struct Size {
    pub rows: usize,
    pub depth: usize,
    pub columns: usize,
}

/// The part of the left operand that counts. A triangle includes the diagonal.
#[derive(Clone, Copy, PartialEq)]
pub enum Part {
    Whole,
    Lower,
    Upper,
}

/// What becomes of the values that a product lands on.
#[derive(Clone, Copy)]
pub enum Old<V> {
    Dropped,
    Kept,
    /// Multiplied by the sum of these two, of which the second is the rounding error of the first.
    Scaled(V, V),
}

impl<V: Vector> Matrix<V> {
    #[inline(always)]
    pub fn zeros(rows: usize, columns: usize) -> Self {
        let width = columns.div_ceil(V::LANES);
        let vectors = vec![V::zero(); rows.next_multiple_of(MAX_LANES) * (width | 1)];
        Matrix { vectors, width, stride: width | 1 }
    }

    /// Every vector, padding included.
    #[inline(always)]
    pub fn all(&mut self) -> &mut [V] {
        &mut self.vectors
    }

    #[inline(always)]
    pub fn left(&self) -> Left<'_, V::Scalar> {
        let (data, len) = (self.vectors.as_ptr().cast(), self.vectors.len() * V::LANES);
        // SAFETY: a vector is laid out like its lanes.
        let values = unsafe { std::slice::from_raw_parts(data, len) };
        Left { values, down: self.stride * V::LANES, across: 1 }
    }

    /// Becomes the transpose of the first `rows` by `columns` of `other`, in whole squares.
    #[inline(always)]
    pub fn transpose_from(&mut self, other: &Self, rows: usize, columns: usize) {
        outlined!(V, {
            for i in 0..rows.div_ceil(V::LANES) {
                for j in 0..columns.div_ceil(V::LANES) {
                    let mut square = [V::zero(); MAX_LANES];
                    for k in 0..V::LANES {
                        square[k] = other.vectors[(i * V::LANES + k) * other.stride + j];
                    }
                    V::transpose(&mut square);
                    for k in 0..V::LANES {
                        self.vectors[(j * V::LANES + k) * self.stride + i] = square[k];
                    }
                }
            }
        })
    }

    /// Takes `left × right`. Rows past `size.rows` may change too.
    #[inline(always)]
    pub fn multiply(
        &mut self,
        old: Old<V>,
        (left, part): (Left<V::Scalar>, Part),
        right: &Self,
        size: Size,
        ahead: &mut Upcoming,
    ) {
        outlined!(V, {
            let (rows, width) =
                (size.rows.next_multiple_of(2).max(4), size.columns.div_ceil(V::LANES));
            if size.rows == 0 || width == 0 {
                return;
            }
            let last = size.depth.saturating_sub(1);
            assert!((rows - 1) * left.down + last * left.across < left.values.len());
            assert!(width <= right.width && size.depth * right.stride <= right.vectors.len());
            assert!(width <= self.width && rows * self.stride <= self.vectors.len());
            let mut column = 0;
            while column < width {
                let count = 1 << (width - column).min(V::TILE).ilog2();
                let tile = Tile { left, part, right, row: 0, column, depth: size.depth };
                // SAFETY: the assertions above cover every tile.
                unsafe {
                    match count {
                        4 if V::TILE == 4 => tile.run_down::<4>(rows, self, old, ahead),
                        2 => tile.run_down::<2>(rows, self, old, ahead),
                        _ => tile.run_down::<1>(rows, self, old, ahead),
                    }
                }
                column += count;
            }
        })
    }
}

impl<V> Index<usize> for Matrix<V> {
    type Output = [V];
    #[inline(always)]
    fn index(&self, row: usize) -> &[V] {
        &self.vectors[row * self.stride..][..self.width]
    }
}

impl<V> IndexMut<usize> for Matrix<V> {
    #[inline(always)]
    fn index_mut(&mut self, row: usize) -> &mut [V] {
        &mut self.vectors[row * self.stride..][..self.width]
    }
}

impl<T> Left<'_, T> {
    #[inline(always)]
    pub fn transposed(self) -> Self {
        Left { down: self.across, across: self.down, ..self }
    }
}

/// A few rows and vectors of a product, whose sums stay in registers.
struct Tile<'a, V: Vector> {
    left: Left<'a, V::Scalar>,
    part: Part,
    right: &'a Matrix<V>,
    row: usize,
    column: usize,
    depth: usize,
}

impl<V: Vector> Tile<'_, V> {
    /// Covers an even number of rows, at least 4, with tiles of 6 and of 4. Six rows of sums are
    /// enough to hide the latency of a multiply-add, and leave registers for the operands.
    ///
    /// # Safety
    /// As for [`Tile::run`], for all the rows.
    #[inline(always)]
    unsafe fn run_down<const W: usize>(
        mut self,
        rows: usize,
        out: &mut Matrix<V>,
        old: Old<V>,
        ahead: &mut Upcoming,
    ) {
        while self.row < rows {
            // SAFETY: the caller's promise. Rows are left in numbers that are even, and never 2.
            self.row += unsafe {
                match rows - self.row {
                    4 | 8 => self.run::<4, W>(out, old),
                    _ => self.run::<6, W>(out, old),
                }
            };
            ahead.fetch();
        }
    }

    /// Gives `ROWS`.
    ///
    /// # Safety
    /// `ROWS` rows and `W` vectors from the tile's corner must exist in all three operands.
    #[inline(always)]
    unsafe fn run<const ROWS: usize, const W: usize>(
        &self,
        out: &mut Matrix<V>,
        old: Old<V>,
    ) -> usize {
        let Tile { part, row, column, depth, .. } = *self;
        let mut sums = [[V::zero(); W]; ROWS];
        let whole = match part {
            Part::Whole => 0..depth,
            Part::Lower => 0..row.min(depth),
            Part::Upper => row + ROWS..depth,
        };
        for k in whole {
            // SAFETY: the caller's promise, with `k` below the depth.
            unsafe { self.add(k, 0..ROWS, &mut sums) };
        }
        for i in 0..ROWS {
            if part != Part::Whole && row + i < depth {
                let rows = if part == Part::Lower { i..ROWS } else { 0..i + 1 };
                // SAFETY: as above.
                unsafe { self.add(row + i, rows, &mut sums) };
            }
        }
        for i in 0..ROWS {
            for j in 0..W {
                // SAFETY: the caller's promise.
                let to =
                    unsafe { out.vectors.get_unchecked_mut((row + i) * out.stride + column + j) };
                *to = match old {
                    Old::Dropped => sums[i][j],
                    Old::Kept => *to + sums[i][j],
                    Old::Scaled(high, low) => to.mul_add(high, to.mul_add(low, sums[i][j])),
                };
            }
        }
        ROWS
    }

    /// Adds term `k` to some rows.
    ///
    /// # Safety
    /// As for [`Tile::run`], and `k` must be below the depth.
    #[inline(always)]
    unsafe fn add<const ROWS: usize, const W: usize>(
        &self,
        k: usize,
        rows: std::ops::Range<usize>,
        sums: &mut [[V; W]; ROWS],
    ) {
        let Tile { left, right, row, column, .. } = *self;
        // SAFETY: the caller's promise.
        unsafe {
            let vectors =
                right.vectors.as_ptr().add(k * right.stride + column).cast::<[V; W]>().read();
            let values = left.values.as_ptr().add(row * left.down + k * left.across);
            for i in 0..ROWS {
                if rows.contains(&i) {
                    let factor = V::splat(values.add(i * left.down).read());
                    for j in 0..W {
                        sums[i][j] = factor.mul_add(vectors[j], sums[i][j]);
                    }
                }
            }
        }
    }
}
