//! Products of small matrices that are already in cache.
//!
//! A BLAS-style library would pack both operands at every call. Nor could it skip the empty half of
//! a triangular operand, and multiplying by those zeros would carry a NaN from a later step to an
//! earlier one.

use std::ops::{Index, IndexMut, Range};

use super::Prefetcher;
use crate::simd::{MAX_LANES, Vector, outlined};

/// The terms that one iteration of the inner loop adds.
const UNROLLED: usize = 4;

/// A row-major matrix whose rows are made of vectors. Both sizes are padded, so that transposes and
/// microkernels need no special case at the edges.
#[derive(Clone)]
pub struct Matrix<V> {
    vectors: Vec<V>,
    width: usize,
    /// The vectors from one row to the next. The stride is odd, so that a column is spread over all
    /// the sets of the cache.
    stride: usize,
}

/// The left operand of a product. Products read it one value at a time, so transposing it costs
/// nothing. One of the two strides is 1.
#[derive(Clone, Copy)]
pub struct LeftOperand<'a, T> {
    values: &'a [T],
    down: usize,
    across: usize,
}

/// The sizes of a product: `(rows, depth) × (depth, columns)`.
#[derive(Clone, Copy)]
pub struct ProductShape {
    pub rows: usize,
    pub depth: usize,
    pub columns: usize,
}

/// Which entries of the left operand a product reads. A triangle includes the diagonal.
#[derive(Clone, Copy, PartialEq)]
pub enum Structure {
    Full,
    Lower,
    Upper,
}

/// How a product is combined with the values that the destination already holds.
#[derive(Clone, Copy)]
pub enum Accumulate<'a, V: Vector> {
    Overwrite,
    Add,
    /// The old values are first multiplied by `high + low`, where `low` is the rounding error of
    /// `high`. The pair keeps a decay near 1 more precisely than one float could.
    ScaleAndAdd(V, V),
    /// The same, with a `high` and a `low` for each row. Both slices are padded as the rows are.
    ScaleRowsAndAdd(&'a [V::Scalar], &'a [V::Scalar]),
}

impl<V: Vector> Matrix<V> {
    #[inline(always)]
    pub fn zeros(rows: usize, columns: usize) -> Self {
        let stride = columns.next_multiple_of(4).div_ceil(V::LANES) | 1;
        let vectors = vec![V::zero(); rows.next_multiple_of(MAX_LANES) * stride];
        Matrix { vectors, width: columns.div_ceil(V::LANES), stride }
    }

    /// Every vector, padding included.
    #[inline(always)]
    pub fn all(&mut self) -> &mut [V] {
        &mut self.vectors
    }

    #[inline(always)]
    pub fn left(&self) -> LeftOperand<'_, V::Scalar> {
        let (data, len) = (self.vectors.as_ptr().cast(), self.vectors.len() * V::LANES);
        // SAFETY: a vector is laid out like its lanes.
        let values = unsafe { std::slice::from_raw_parts(data, len) };
        LeftOperand { values, down: self.stride * V::LANES, across: 1 }
    }

    /// Sets `self` to the transpose of the first `rows` by `columns` of `other`. Both sizes are
    /// rounded up to a multiple of `LANES`.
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

    /// Computes `left × right` into `self`. Rows past `size.rows` may change too. The prefetcher is
    /// asked for one row after each microkernel.
    #[inline(always)]
    pub fn multiply(
        &mut self,
        accumulate: Accumulate<V>,
        (left, structure): (LeftOperand<V::Scalar>, Structure),
        right: &Self,
        size: ProductShape,
        prefetcher: &mut Prefetcher,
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
                let count = 1 << (width - column).min(V::REGISTER_BLOCK).ilog2();
                let microkernel =
                    Microkernel { left, structure, right, row: 0, column, depth: size.depth };
                // SAFETY: the assertions above cover every position of the microkernel.
                unsafe {
                    match count {
                        4 if V::REGISTER_BLOCK == 4 => {
                            microkernel.run_down::<4>(rows, self, accumulate, prefetcher)
                        }
                        2 => microkernel.run_down::<2>(rows, self, accumulate, prefetcher),
                        _ => microkernel.run_down::<1>(rows, self, accumulate, prefetcher),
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

impl<T> LeftOperand<'_, T> {
    #[inline(always)]
    pub fn transposed(self) -> Self {
        LeftOperand { down: self.across, across: self.down, ..self }
    }
}

/// Computes one register block of a product: a few rows by a few vectors, from `row` and `column`
/// on, whose sums stay in registers.
struct Microkernel<'a, V: Vector> {
    left: LeftOperand<'a, V::Scalar>,
    structure: Structure,
    right: &'a Matrix<V>,
    row: usize,
    column: usize,
    depth: usize,
}

impl<V: Vector> Microkernel<'_, V> {
    /// Covers an even number of rows, at least 4, with blocks of 6 rows and of 4. Six rows of sums
    /// are enough to hide the latency of a multiply-add, and leave registers for the operands.
    ///
    /// # Safety
    /// As for [`Microkernel::run`], for all the rows.
    #[inline(always)]
    unsafe fn run_down<const W: usize>(
        mut self,
        rows: usize,
        out: &mut Matrix<V>,
        accumulate: Accumulate<V>,
        prefetcher: &mut Prefetcher,
    ) {
        while self.row < rows {
            // SAFETY: the caller's promise. The number of rows left is always even, and never 2.
            self.row += unsafe {
                match rows - self.row {
                    4 | 8 => self.run::<4, W>(out, accumulate),
                    _ => self.run::<6, W>(out, accumulate),
                }
            };
            prefetcher.fetch();
        }
    }

    /// Computes the block, and returns `ROWS`.
    ///
    /// # Safety
    /// `ROWS` rows and `W` vectors from the block's corner must exist in all three operands.
    #[inline(always)]
    unsafe fn run<const ROWS: usize, const W: usize>(
        &self,
        out: &mut Matrix<V>,
        accumulate: Accumulate<V>,
    ) -> usize {
        let Microkernel { structure, row, column, depth, .. } = *self;
        let mut sums = [[V::zero(); W]; ROWS];
        let whole = match structure {
            Structure::Full => 0..depth,
            Structure::Lower => 0..row.min(depth),
            Structure::Upper => row + ROWS..depth,
        };
        // With one stride fixed at 1, the loop needs hardly any address arithmetic.
        let left = self.left;
        // SAFETY: the caller's promise, with terms below the depth.
        unsafe {
            match left.across {
                1 => self.add_all(LeftOperand { across: 1, ..left }, whole, &mut sums),
                _ => self.add_all(LeftOperand { down: 1, ..left }, whole, &mut sums),
            }
        }
        for i in 0..ROWS {
            if structure != Structure::Full && row + i < depth {
                let rows = if structure == Structure::Lower { i..ROWS } else { 0..i + 1 };
                // SAFETY: as above.
                unsafe { self.add(left, row + i, rows, &mut sums) };
            }
        }
        for i in 0..ROWS {
            let (high, low) = match accumulate {
                Accumulate::ScaleAndAdd(high, low) => (high, low),
                Accumulate::ScaleRowsAndAdd(high, low) => {
                    (V::splat(high[row + i]), V::splat(low[row + i]))
                }
                _ => (V::zero(), V::zero()),
            };
            for j in 0..W {
                // SAFETY: the caller's promise.
                let to =
                    unsafe { out.vectors.get_unchecked_mut((row + i) * out.stride + column + j) };
                *to = match accumulate {
                    Accumulate::Overwrite => sums[i][j],
                    Accumulate::Add => *to + sums[i][j],
                    _ => to.mul_add(high, to.mul_add(low, sums[i][j])),
                };
            }
        }
        ROWS
    }

    /// # Safety
    /// As for [`Microkernel::add`], for each term.
    #[inline(always)]
    unsafe fn add_all<const ROWS: usize, const W: usize>(
        &self,
        left: LeftOperand<V::Scalar>,
        terms: Range<usize>,
        sums: &mut [[V; W]; ROWS],
    ) {
        let mut k = terms.start;
        // SAFETY: the caller's promise.
        unsafe {
            while k + UNROLLED <= terms.end {
                for i in 0..UNROLLED {
                    self.add(left, k + i, 0..ROWS, sums);
                }
                k += UNROLLED;
            }
            for k in k..terms.end {
                self.add(left, k, 0..ROWS, sums);
            }
        }
    }

    /// Adds term `k` to some rows.
    ///
    /// # Safety
    /// As for [`Microkernel::run`], and `k` must be below the depth.
    #[inline(always)]
    unsafe fn add<const ROWS: usize, const W: usize>(
        &self,
        left: LeftOperand<V::Scalar>,
        k: usize,
        rows: Range<usize>,
        sums: &mut [[V; W]; ROWS],
    ) {
        let Microkernel { right, row, column, .. } = *self;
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::array::{Output, View};
    use crate::simd::{Isa, Kernel, Real, Simd};

    struct Products;

    impl Kernel for Products {
        type Output = ();

        #[inline(always)]
        fn run<S: Simd>(self) {
            for rows in [1, 2, 5, 7, 14, 32] {
                for (depth, columns) in [(rows, 3), (rows, 113), (9, 40), (32, 8)] {
                    for structure in [Structure::Full, Structure::Lower, Structure::Upper] {
                        check::<S::F32>(
                            ProductShape { rows, depth, columns },
                            structure,
                            rows % 2 == 0,
                        );
                        check::<S::F64>(
                            ProductShape { rows, depth, columns },
                            structure,
                            rows % 2 == 1,
                        );
                    }
                }
            }
        }
    }

    #[inline(always)]
    fn matrix<V: Vector>(
        rows: usize,
        columns: usize,
        value: impl Fn(usize, usize) -> f64,
    ) -> Matrix<V> {
        let values: Vec<f64> =
            (0..rows * columns).map(|i| value(i / columns, i % columns)).collect();
        let mut matrix = Matrix::zeros(rows, columns);
        View::new(&values, &[rows, columns]).load_rows(0, &mut matrix, 0..rows);
        matrix
    }

    /// Small integers make every sum exact. The left operand is NaN outside its triangle, so that
    /// reading there fails the test.
    #[inline(always)]
    fn check<V: Vector>(size: ProductShape, structure: Structure, is_transposed: bool) {
        let ProductShape { rows, depth, columns } = size;
        let counts = |i, k| {
            structure == Structure::Full || i == k || (k < i) == (structure == Structure::Lower)
        };
        let value = |i: usize, j: usize| ((7 * i + 3 * j) % 11) as f64 - 5.0;
        let stored =
            matrix::<V>(rows, depth, |i, k| if counts(i, k) { value(k, i) } else { f64::NAN });
        let mut flipped = Matrix::zeros(depth, rows);
        flipped.transpose_from(&stored, rows, depth);
        let left = if is_transposed { flipped.left().transposed() } else { stored.left() };
        let (right, mut out) = (matrix::<V>(depth, columns, value), matrix(rows, columns, value));
        let accumulate = Accumulate::ScaleAndAdd(V::constant(2.0), V::constant(0.5));
        out.multiply(accumulate, (left, structure), &right, size, &mut Prefetcher::default());

        let mut got = vec![V::Scalar::default(); rows * columns];
        Output::new(&mut got, &[rows, columns]).store_rows(0, &out, 0..rows);
        for (index, got) in got.iter().enumerate() {
            let (i, j) = (index / columns, index % columns);
            let terms = (0..depth).filter(|&k| counts(i, k)).map(|k| value(k, i) * value(k, j));
            assert_eq!(got.to_f64(), 2.5 * value(i, j) + terms.sum::<f64>());
        }
    }

    #[test]
    fn every_size_and_part_is_the_plain_product() {
        Isa::available().for_each(|isa| isa.run(Products));
    }
}
