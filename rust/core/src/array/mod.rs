//! The boundary with foreign memory: strided arrays of any float dtype, read and written in place.
//!
//! Every access is checked against the shape. Nothing needs to be aligned, and no reference into
//! the memory is ever made, so an [`Output`] may be the same array as a [`View`].

use std::marker::PhantomData;
use std::ops::Range;

use crate::simd::{DType, Real};

/// Evaluates `$body` with the dtype as the constant `$constant`, so that a loop in the body is
/// compiled separately for each dtype.
macro_rules! with_dtype {
    ($dtype:expr, $constant:ident => $body:expr) => {
        match $dtype {
            DType::F16 => {
                const $constant: DType = DType::F16;
                $body
            }
            DType::BF16 => {
                const $constant: DType = DType::BF16;
                $body
            }
            DType::F32 => {
                const $constant: DType = DType::F32;
                $body
            }
            DType::F64 => {
                const $constant: DType = DType::F64;
                $body
            }
        }
    };
}

mod extent;
mod in_place;
mod matmul;
mod matrix;
#[cfg(target_os = "linux")]
pub(crate) mod pages;
mod panels;
mod pieces;
mod prefetch;
mod row;
#[cfg(test)]
mod tests;
mod tile;

pub use extent::extent;
pub(crate) use in_place::{InPlace, InPlaceOutput};
pub(crate) use matmul::{Accumulate, Matrix, ProductShape, Structure};
pub(crate) use panels::{DEPTH, Panels};
pub(crate) use pieces::pieces;
pub(crate) use prefetch::{Prefetcher, Schedule, Share, TileStream};
pub(crate) use row::{FLOATS_PER_LINE, OutputRows, Rows, SequentialPrefetch};
pub(crate) use tile::TILE_ROWS;

pub const MAX_AXES: usize = 4;

/// A readable strided array. It always has [`MAX_AXES`] axes: an array with fewer is padded at the
/// end with axes of size 1.
#[derive(Debug, Clone, Copy)]
pub struct View<'a> {
    data: *mut u8,
    dtype: DType,
    shape: [usize; MAX_AXES],
    /// In bytes.
    strides: [isize; MAX_AXES],
    borrow: PhantomData<&'a [u8]>,
}

// SAFETY: a view only reads, and the tasks that share an `Output` write disjoint parts of it.
unsafe impl Send for View<'_> {}
// SAFETY: as above.
unsafe impl Sync for View<'_> {}

impl<'a> View<'a> {
    /// # Safety
    /// Every element that `shape` and `strides` (in bytes) reach must be readable for `'a`.
    pub unsafe fn from_raw(
        data: *mut u8,
        dtype: DType,
        shape: &[usize],
        strides: &[isize],
    ) -> Self {
        let mut view =
            View { data, dtype, shape: [1; MAX_AXES], strides: [0; MAX_AXES], borrow: PhantomData };
        view.shape[..shape.len()].copy_from_slice(shape);
        view.strides[..shape.len()].copy_from_slice(strides);
        view
    }

    /// Views a slice as an array of this shape, in C order.
    pub fn new<T: Real>(values: &'a [T], shape: &[usize]) -> Self {
        // SAFETY: the slice is borrowed for `'a`, and is never written through a view.
        unsafe { Self::contiguous(values.as_ptr().cast_mut(), values.len(), shape) }
    }

    /// # Safety
    /// `len` values must be readable for `'a`.
    unsafe fn contiguous<T: Real>(data: *mut T, len: usize, shape: &[usize]) -> Self {
        assert_eq!(len, shape.iter().product::<usize>());
        let stride = |axis| shape[axis + 1..].iter().product::<usize>() * size_of::<T>();
        let strides: Vec<isize> = (0..shape.len()).map(|axis| stride(axis) as isize).collect();
        // SAFETY: C order reaches exactly `len` values.
        unsafe { Self::from_raw(data.cast(), T::DTYPE, shape, &strides) }
    }

    pub fn dtype(&self) -> DType {
        self.dtype
    }

    pub fn shape(&self) -> [usize; MAX_AXES] {
        self.shape
    }

    /// Selects `index` along `axis`, and removes that axis, like `torch.select`.
    #[inline]
    pub fn at(mut self, axis: usize, index: usize) -> Self {
        assert!(index < self.shape[axis]);
        self.data = self.data.wrapping_offset(index as isize * self.strides[axis]);
        for later in axis..MAX_AXES - 1 {
            self.shape[later] = self.shape[later + 1];
            self.strides[later] = self.strides[later + 1];
        }
        (self.shape[MAX_AXES - 1], self.strides[MAX_AXES - 1]) = (1, 0);
        self
    }

    /// Keeps only `range` of one axis.
    #[inline]
    pub fn part(mut self, axis: usize, range: Range<usize>) -> Self {
        assert!(range.start <= range.end && range.end <= self.shape[axis]);
        self.data = self.data.wrapping_offset(range.start as isize * self.strides[axis]);
        self.shape[axis] = range.len();
        self
    }

    /// Inserts an axis of size 1, like `torch.unsqueeze`. The last axis must have size 1.
    #[inline]
    pub fn with_axis(mut self, axis: usize) -> Self {
        assert_eq!(self.shape[MAX_AXES - 1], 1);
        self.shape[axis..].rotate_right(1);
        self.strides[axis..].rotate_right(1);
        self
    }

    /// Splits `axis` into `count` equal parts and their size, like `torch.unflatten`. The last axis
    /// must have size 1.
    #[inline]
    pub fn split(self, axis: usize, count: usize) -> Self {
        assert!(self.shape[axis].is_multiple_of(count));
        let (mut view, size) = (self.with_axis(axis), self.shape[axis] / count);
        (view.shape[axis], view.shape[axis + 1]) = (count, size);
        view.strides[axis] = self.strides[axis] * size as isize;
        view
    }

    /// Broadcasts `axis`, which must have size 1, to `size`.
    #[inline]
    pub fn repeated(mut self, axis: usize, size: usize) -> Self {
        assert_eq!(self.shape[axis], 1);
        (self.shape[axis], self.strides[axis]) = (size, 0);
        self
    }

    /// Swaps the first two axes.
    #[inline]
    pub fn transposed(mut self) -> Self {
        self.shape.swap(0, 1);
        self.strides.swap(0, 1);
        self
    }

    /// The element at these indices of the first two axes.
    #[inline]
    pub fn get(&self, i: usize, j: usize) -> f64 {
        self.check(i + 1, j + 1);
        // SAFETY: checked above.
        unsafe { self.dtype.read(self.address(i, j)) }
    }

    /// Asserts that the first `rows` by `columns` elements exist.
    #[inline(always)]
    fn check(&self, rows: usize, columns: usize) {
        let [a, b, c, d] = self.shape;
        assert!(rows <= a && columns <= b && c > 0 && d > 0);
    }

    #[inline(always)]
    fn address(&self, i: usize, j: usize) -> *mut u8 {
        let offset = i as isize * self.strides[0] + j as isize * self.strides[1];
        self.data.wrapping_offset(offset)
    }

    /// Whether this axis is broadcast, with a stride of 0.
    pub(crate) fn repeats_along(&self, axis: usize) -> bool {
        self.strides[axis] == 0
    }

    #[inline(always)]
    pub(crate) fn is_dense_along(&self, axis: usize) -> bool {
        self.strides[axis] == self.dtype.size() as isize
    }
}

/// A writable strided array. It is `Copy` so that tasks can share it, and each task writes a
/// disjoint part.
#[derive(Debug, Clone, Copy)]
pub struct Output<'a>(View<'a>);

impl<'a> Output<'a> {
    /// # Safety
    /// Every element of `view` must be writable for `'a`, and no two may overlap.
    pub unsafe fn from_view(view: View<'a>) -> Self {
        Output(view)
    }

    /// Views a slice as an array of this shape, in C order.
    pub fn new<T: Real>(values: &'a mut [T], shape: &[usize]) -> Self {
        // SAFETY: the slice is borrowed exclusively for `'a`.
        Output(unsafe { View::contiguous(values.as_mut_ptr(), values.len(), shape) })
    }

    /// A matrix of zeros of any dtype, which is allocated in `storage`.
    pub fn zeros(storage: &'a mut Vec<u8>, dtype: DType, rows: usize, columns: usize) -> Self {
        let down = columns.checked_mul(dtype.size()).expect("a row is too long");
        *storage = vec![0; rows.checked_mul(down).expect("a matrix is too large")];
        let strides = [down, dtype.size()].map(|stride| stride as isize);
        // SAFETY: C order reaches exactly these bytes, which are borrowed exclusively for `'a`.
        Output(unsafe { View::from_raw(storage.as_mut_ptr(), dtype, &[rows, columns], &strides) })
    }

    pub fn view(&self) -> View<'a> {
        self.0
    }

    /// Asks Linux for huge pages under a large array, as NumPy does and torch does not.
    pub(crate) fn prefer_huge_pages(&self) {
        #[cfg(target_os = "linux")]
        pages::Pages::of(self).inspect(pages::Pages::prefer_huge);
    }

    #[inline]
    pub fn at(self, axis: usize, index: usize) -> Self {
        Output(self.0.at(axis, index))
    }

    #[inline]
    pub fn part(self, axis: usize, range: Range<usize>) -> Self {
        Output(self.0.part(axis, range))
    }

    #[inline]
    pub fn with_axis(self, axis: usize) -> Self {
        Output(self.0.with_axis(axis))
    }

    #[inline]
    pub fn split(self, axis: usize, count: usize) -> Self {
        Output(self.0.split(axis, count))
    }

    #[inline]
    pub fn transposed(self) -> Self {
        Output(self.0.transposed())
    }
}
