//! The pages under a large, fresh array. Faulting them in one at a time takes as long as the scan
//! that fills them.

use super::Output;
use crate::runtime::error::Result;
use crate::runtime::pool::Workers;

impl Output<'_> {
    /// Asks for huge pages, as NumPy does and torch does not.
    pub(crate) fn prefer_huge_pages(&self) {
        #[cfg(target_os = "linux")]
        linux::Pages::of(self).inspect(linux::Pages::prefer_huge);
    }
}

/// Has the threads map the arrays' pages before a kernel writes to them. Left to the kernel,
/// threads would fault on the same huge page together, and each clear one for it.
pub fn map_pages<'a>(
    workers: &Workers,
    arrays: impl IntoIterator<Item = Output<'a>>,
) -> Result<()> {
    #[cfg(target_os = "linux")]
    {
        linux::keep_freed_memory();
        let all = arrays.into_iter().filter_map(|array| linux::Pages::of(&array));
        let fresh = all.inspect(linux::Pages::prefer_huge).filter(|pages| !pages.is_mapped());
        let pieces: Vec<_> = fresh.flat_map(linux::Pages::pieces).collect();
        workers.for_each(pieces.len(), usize::MAX, |index, _| {
            pieces[index].advise(libc::MADV_POPULATE_WRITE);
            Ok(())
        })
    }
    #[cfg(not(target_os = "linux"))]
    {
        let _ = (workers, arrays);
        Ok(())
    }
}

#[cfg(target_os = "linux")]
mod linux {
    use std::ops::Range;
    use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

    use super::Output;
    use crate::array::View;

    const HUGE: usize = 1 << 21;
    /// A multiple of every size that a small page has.
    const SMALL: usize = 1 << 16;

    /// glibc gives freed memory back once that is twice the largest block, up to 32 MB, that it has
    /// unmapped. A layer's temporaries often come to more, and are then faulted in again on every
    /// call. Freeing one untouched block of the largest size raises that mark to 64 MB, as it would
    /// in any program. It overrides no setting of the user's.
    pub fn keep_freed_memory() {
        static IS_DONE: AtomicBool = AtomicBool::new(false);
        if !IS_DONE.swap(true, Relaxed) {
            let mut block = Vec::<u8>::new();
            let _ = block.try_reserve_exact(16 * HUGE - 2 * SMALL);
            std::hint::black_box(block);
        }
    }

    /// The addresses of whole small pages within an array.
    pub struct Pages(Range<usize>);

    impl Pages {
        pub fn of(array: &Output) -> Option<Self> {
            let View { data, dtype, shape, strides, .. } = array.0;
            let bytes = shape.iter().product::<usize>() * dtype.size();
            let range = data.addr().next_multiple_of(SMALL)..(data.addr() + bytes) / SMALL * SMALL;
            (bytes >= 2 * HUGE && strides.iter().all(|&stride| stride >= 0)).then_some(Pages(range))
        }

        /// Advice that the system does not know is ignored.
        pub fn advise(&self, advice: libc::c_int) {
            // SAFETY: the pages lie within a writable array, and no advice here changes contents.
            unsafe { libc::madvise(self.0.start as *mut _, self.0.len(), advice) };
        }

        pub fn prefer_huge(&self) {
            self.advise(libc::MADV_HUGEPAGE);
        }

        /// Judged by the last page, since an allocator gives memory back from the end.
        pub fn is_mapped(&self) -> bool {
            let mut flags = 0;
            // SAFETY: this asks about one page, and so writes one byte.
            unsafe { libc::mincore((self.0.end - SMALL) as *mut _, 1, &mut flags) };
            flags & 1 != 0
        }

        /// One for each huge page.
        pub fn pieces(self) -> impl Iterator<Item = Self> {
            let Range { start, end } = self.0;
            let huge = (start / HUGE * HUGE..end).step_by(HUGE);
            huge.map(move |at| Pages(at.max(start)..end.min(at + HUGE)))
        }
    }
}
