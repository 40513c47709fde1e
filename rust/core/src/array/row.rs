//! Reads and writes a few whole rows of a `(sequences, length, dims)` array side by side. Rows are
//! numbered in C order over the first two axes.

use std::marker::PhantomData;

use super::{Output, View};
use crate::simd::{DType, Vector, prefetch};

#[derive(Clone, Copy)]
pub struct Rows<'a, const R: usize> {
    /// The dtype, shape and strides that the rows share, as a matrix of one row. Each row's address
    /// is in `starts`.
    layout: View<'a>,
    starts: [*mut u8; R],
}

pub struct OutputRows<'a, const R: usize>(Rows<'a, R>);

impl<'a> View<'a> {
    /// Row number `row` of a `(sequences, length, dims)` array, as a `(dims, 1)` matrix.
    #[inline(always)]
    pub(crate) fn flat_row(&self, row: usize) -> View<'a> {
        let ([sequences, length, dims, last], [apart, down, across, _]) =
            (self.shape, self.strides);
        assert!(row < sequences * length && last > 0);
        // Division is slow enough to matter, and evenly spaced rows need none.
        let data = match sequences == 1 || apart == down * length as isize {
            true => self.address(0, row),
            false => self.address(row / length, row % length),
        };
        View { data, shape: [dims, 1, 1, 1], strides: [across, 0, 0, 0], ..*self }
    }

    /// The first `R` of `rows`. If there are fewer, row `spare` is repeated to make up the number.
    #[inline(always)]
    pub(crate) fn rows<const R: usize>(&self, rows: &[usize], spare: usize) -> Rows<'a, R> {
        let layout = self.flat_row(spare).transposed();
        let mut starts = [layout.data; R];
        for (start, &row) in starts.iter_mut().zip(rows) {
            *start = self.flat_row(row).data;
        }
        Rows { layout, starts }
    }

    /// How many vectors at the start of each row are whole and adjacent in memory.
    #[inline(always)]
    pub(crate) fn whole_vectors<V: Vector>(&self) -> usize {
        if self.is_dense_along(2) { self.shape[2] / V::LANES } else { 0 }
    }
}

impl<'a, const R: usize> Rows<'a, R> {
    /// The first `count` cache lines' worth of row `r`, which must hold adjacent `f32` values.
    #[inline(always)]
    pub fn lines(&self, r: usize, count: usize) -> Lines<'a> {
        let View { shape, strides, dtype, .. } = self.layout;
        assert!(dtype == DType::F32 && strides[1] == 4 && count <= shape[1] / FLOATS_PER_LINE);
        Lines { start: self.starts[r].cast(), count, array: PhantomData }
    }

    #[inline(always)]
    fn check_whole<V: Vector>(&self, column: usize, dtype: DType) {
        let View { shape, strides, .. } = self.layout;
        assert!((dtype == self.layout.dtype) & (strides[1] == dtype.size() as isize));
        assert!(column + V::LANES <= shape[1]);
    }

    /// Row `r`, and the columns that a vector starting at `column` covers.
    #[inline(always)]
    fn part<V: Vector>(&self, r: usize, column: usize) -> (View<'a>, std::ops::Range<usize>) {
        let row = View { data: self.starts[r], ..self.layout };
        (row, column..row.shape[1].min(column + V::LANES))
    }

    /// From each row, the vector that starts at `column`, with zeros past the row's end.
    ///
    /// For the vectors that [`View::whole_vectors`] counts, pass the dtype as `whole`, if possible
    /// as a constant. With `None`, the read makes a function call, which spills every vector
    /// register in the caller's loop.
    #[inline(always)]
    pub fn read<V: Vector>(&self, column: usize, whole: Option<DType>) -> [V; R] {
        let mut vectors = [V::zero(); R];
        if let Some(dtype) = whole {
            self.check_whole::<V>(column, dtype);
            with_dtype!(dtype, D => for r in 0..R {
                // SAFETY: these values exist and are adjacent.
                vectors[r] = unsafe { V::read(self.starts[r].add(column * D.size()), D) };
            });
        } else {
            let mut lanes = [Default::default(); R];
            for r in 0..R {
                let (row, columns) = self.part::<V>(r, column);
                // SAFETY: the row and these columns exist.
                lanes[r] = unsafe { row.gather(0, &columns) };
            }
            for r in 0..R {
                vectors[r] = V::load(&lanes[r]);
            }
        }
        vectors
    }

    /// Prefetches each row's cache line at `column`, once per line as the column advances.
    #[inline(always)]
    pub fn prefetch(&self, column: usize, dtype: DType) {
        let offset = column * dtype.size();
        if offset.is_multiple_of(64) {
            for start in self.starts {
                prefetch(start.wrapping_add(offset));
            }
        }
    }
}

/// The `f32` values in a cache line.
pub const FLOATS_PER_LINE: usize = 16;

/// The start of an `f32` row, in units of a cache line. The layout is checked once, so that the
/// compiler can remove every check from a loop up to `count`.
#[derive(Clone, Copy)]
pub struct Lines<'a> {
    start: *mut [f32; FLOATS_PER_LINE],
    count: usize,
    array: PhantomData<View<'a>>,
}

#[derive(Clone, Copy)]
pub struct OutputLines<'a>(Lines<'a>);

impl Lines<'_> {
    #[inline(always)]
    fn address<V: Vector>(&self, line: usize, column: usize) -> *mut u8 {
        assert!(line < self.count && column <= FLOATS_PER_LINE - V::LANES);
        self.start.wrapping_add(line).cast::<f32>().wrapping_add(column).cast()
    }

    #[inline(always)]
    pub fn read<V: Vector>(&self, line: usize, column: usize) -> V {
        // SAFETY: a vector at this address lies within the row.
        unsafe { V::read(self.address::<V>(line, column), DType::F32) }
    }

    #[inline(always)]
    pub fn prefetch(&self, line: usize) {
        prefetch(self.start.wrapping_add(line).cast());
    }
}

impl OutputLines<'_> {
    #[inline(always)]
    pub fn write<V: Vector>(&self, line: usize, column: usize, vector: V) {
        // SAFETY: a vector at this address lies within the row, which came from an `Output`.
        unsafe { vector.write(self.0.address::<V>(line, column), DType::F32) }
    }
}

/// Prefetches the next rows in address order while the current rows are read side by side. Memory
/// delivers adjacent lines more quickly than one line of each row. Unlike a `Prefetcher`, this
/// allocates nothing and stays in registers, so a kernel can make one for every few rows.
pub struct SequentialPrefetch<const R: usize> {
    starts: [*mut u8; R],
    bytes: usize,
    row: usize,
    offset: usize,
}

impl<const R: usize> SequentialPrefetch<R> {
    #[inline(always)]
    pub fn new(rows: &Rows<R>) -> Self {
        let bytes = rows.layout.shape[1] * rows.layout.dtype.size();
        SequentialPrefetch { starts: rows.starts, bytes, row: 0, offset: 0 }
    }

    /// Asks for as many bytes as the caller reads in one iteration: one vector of each of `R` rows.
    #[inline(always)]
    pub fn fetch<V: Vector>(&mut self, dtype: DType) {
        let bytes = R * V::LANES * dtype.size();
        for line in 0..bytes.div_ceil(64) {
            prefetch(self.starts[self.row % R].wrapping_add(self.offset + 64 * line));
        }
        self.offset += bytes;
        if self.offset >= self.bytes {
            // A row that does not start on a line boundary reaches into one more line.
            prefetch(self.starts[self.row % R].wrapping_add(self.bytes - 1));
            (self.row, self.offset) = (self.row + 1, 0);
        }
    }
}

impl<'a, const R: usize> OutputRows<'a, R> {
    #[inline(always)]
    pub fn lines(&self, r: usize, count: usize) -> OutputLines<'a> {
        OutputLines(self.0.lines(r, count))
    }

    /// The inverse of [`Rows::read`], rounding each value once.
    #[inline(always)]
    pub fn write<V: Vector>(&self, column: usize, whole: Option<DType>, vectors: [V; R]) {
        let rows = &self.0;
        if let Some(dtype) = whole {
            rows.check_whole::<V>(column, dtype);
            with_dtype!(dtype, D => for r in 0..R {
                // SAFETY: these values exist and are adjacent.
                unsafe { vectors[r].write(rows.starts[r].add(column * D.size()), D) };
            });
        } else {
            let mut lanes = [Default::default(); R];
            for r in 0..R {
                lanes[r] = vectors[r].lanes();
            }
            for r in 0..R {
                let (row, columns) = rows.part::<V>(r, column);
                // SAFETY: the row and these columns exist, and came from an `Output`.
                unsafe { Output(row).scatter(0, &columns, &lanes[r]) };
            }
        }
    }
}

impl<'a> Output<'a> {
    #[inline(always)]
    pub(crate) fn rows<const R: usize>(&self, rows: &[usize], spare: usize) -> OutputRows<'a, R> {
        OutputRows(self.0.rows(rows, spare))
    }

    /// Copies a row of `from` to the same row of `self`, bit for bit if the dtypes match.
    pub(crate) fn copy_row(&self, row: usize, from: &View) {
        let (to, from) = (self.0.flat_row(row), from.flat_row(row));
        let len = from.shape[0];
        to.check(len, 1);
        from.check(len, 1);
        // SAFETY: both have `len` values, as checked above. `copy_from` allows overlap.
        with_dtype!(from.dtype, D => unsafe {
            if to.dtype != D {
                (0..len).for_each(|i| to.dtype.write(to.address(i, 0), D.read(from.address(i, 0))));
            } else if to.is_dense_along(0) && from.is_dense_along(0) {
                to.data.copy_from(from.data, len * D.size());
            } else {
                (0..len).for_each(|i| to.address(i, 0).copy_from(from.address(i, 0), D.size()));
            }
        })
    }
}
