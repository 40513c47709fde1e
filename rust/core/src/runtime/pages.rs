//! Faults in the pages of a kernel's large results in parallel, before the kernel starts.

use super::error::Result;
use super::pool::Workers;
use crate::array::Output;
#[cfg(target_os = "linux")]
use crate::array::pages::{HUGE_PAGE, Pages, SMALL_PAGE};

/// Gives each unmapped huge page of the arrays to one thread to map. If the pages were left to
/// fault during the computation, several threads would fault on the same huge page together, and
/// the system would clear a page for each thread.
#[cfg(target_os = "linux")]
pub fn map_pages<'a>(
    workers: &Workers,
    arrays: impl IntoIterator<Item = Output<'a>>,
) -> Result<()> {
    keep_freed_memory();
    let all = arrays.into_iter().filter_map(|array| Pages::of(&array));
    let fresh = all.inspect(Pages::prefer_huge).filter(|pages| !pages.is_mapped());
    let pieces: Vec<_> = fresh.flat_map(Pages::pieces).collect();
    workers.for_each(pieces.len(), usize::MAX, |index, _| {
        pieces[index].populate();
        Ok(())
    })
}

#[cfg(not(target_os = "linux"))]
pub fn map_pages<'a>(_: &Workers, _: impl IntoIterator<Item = Output<'a>>) -> Result<()> {
    Ok(())
}

/// Raises glibc's trim threshold, above which it returns freed memory to the system. The threshold
/// is twice the largest block, up to 32 MB, that glibc has unmapped. A layer's temporaries often
/// come to more, and are then faulted in again on every call. Freeing one untouched block of the
/// largest size raises the threshold to 64 MB, as it would in any program. Unlike `mallopt`, this
/// overrides no setting of the user's.
#[cfg(target_os = "linux")]
fn keep_freed_memory() {
    use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

    static IS_DONE: AtomicBool = AtomicBool::new(false);
    if !IS_DONE.swap(true, Relaxed) {
        let mut block = Vec::<u8>::new();
        let _ = block.try_reserve_exact(16 * HUGE_PAGE - 2 * SMALL_PAGE);
        std::hint::black_box(block);
    }
}
