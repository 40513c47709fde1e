//! Advice to the operating system about the pages under a large, newly allocated array. Faulting
//! the pages in one at a time takes as long as the scan that fills them.

use std::marker::PhantomData;
use std::ops::Range;

use super::{Output, View};

/// The size of a huge page.
pub const HUGE_PAGE: usize = 1 << 21;
/// A multiple of every size that a small page has.
pub const SMALL_PAGE: usize = 1 << 16;

/// The addresses of whole small pages within an array.
pub struct Pages<'a>(Range<usize>, PhantomData<Output<'a>>);

impl<'a> Pages<'a> {
    /// `None` if the array is too small to benefit, or has a negative stride.
    pub fn of(array: &Output<'a>) -> Option<Self> {
        let View { data, dtype, shape, strides, .. } = array.0;
        let bytes = shape.iter().product::<usize>() * dtype.size();
        let range = data.addr().next_multiple_of(SMALL_PAGE)
            ..(data.addr() + bytes) / SMALL_PAGE * SMALL_PAGE;
        (bytes >= 2 * HUGE_PAGE && strides.iter().all(|&stride| stride >= 0))
            .then_some(Pages(range, PhantomData))
    }

    /// The system ignores advice that it does not know.
    fn advise(&self, advice: libc::c_int) {
        // SAFETY: the pages lie within a writable array, and no advice here changes contents.
        unsafe { libc::madvise(self.0.start as *mut _, self.0.len(), advice) };
    }

    pub fn prefer_huge(&self) {
        self.advise(libc::MADV_HUGEPAGE);
    }

    /// Faults all the pages in, with one system call.
    pub fn populate(&self) {
        self.advise(libc::MADV_POPULATE_WRITE);
    }

    /// Tests only the last page, since an allocator gives memory back from the end.
    pub fn is_mapped(&self) -> bool {
        let mut flags = 0;
        // SAFETY: this asks about one page, and so writes one byte.
        unsafe { libc::mincore((self.0.end - SMALL_PAGE) as *mut _, 1, &mut flags) };
        flags & 1 != 0
    }

    /// Splits the range at the boundaries of huge pages.
    pub fn pieces(self) -> impl Iterator<Item = Self> {
        let Range { start, end } = self.0;
        let huge = (start / HUGE_PAGE * HUGE_PAGE..end).step_by(HUGE_PAGE);
        huge.map(move |at| Pages(at.max(start)..end.min(at + HUGE_PAGE), PhantomData))
    }
}
