//! Prefetching for strips.

use super::{STRIP, View};
use crate::simd::prefetch;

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
