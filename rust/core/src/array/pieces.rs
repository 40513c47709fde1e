//! Splitting a range of indices into pieces.

use std::ops::Range;

/// Cuts `range` into pieces of at most `size`.
#[inline(always)]
pub fn pieces(
    range: Range<usize>,
    size: usize,
) -> impl DoubleEndedIterator<Item = Range<usize>> + ExactSizeIterator {
    let end = range.end;
    range.step_by(size).map(move |start| start..end.min(start + size))
}
