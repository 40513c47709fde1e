//! The largest ("hot") groups, which a fit sums while it has their rows in registers.
//!
//! The fit reads rows in order of position, and [`add`](super::add) reads them in order of group,
//! so doing both would fetch `x` from memory twice. But a hundred tokens make up most of any text.
//! Each task of the fit keeps those tokens' sums in cache, and only the other tokens' rows are
//! fetched again.

use std::cmp::Reverse;

use super::sorted::Sorted;
use crate::atlas::aligned::{Aligned, LINE};
use crate::runtime::error::Result;

/// The most values in a task's hot sums. With more, the rows of `x` would push the sums out of
/// cache.
const VALUES: usize = 3 << 14;
/// The fewest rows per task that make a group worth a slot.
const ROWS: usize = 4;
/// Slots are looked up in a dense table, so groups from this index on are never hot.
const GROUPS: usize = 1 << 24;

/// Gives each hot group a slot, from 1 on. All other groups have slot 0, which is not summed.
pub struct Hot<'a> {
    groups: &'a [i64],
    slots: Vec<u32>,
    count: usize,
}

impl<'a> Hot<'a> {
    /// `None` if no group is large enough.
    pub fn new(sorted: &Sorted<'a>, tasks: usize, dims: usize) -> Option<Self> {
        let spans = sorted.spans.iter();
        let mut large: Vec<_> =
            spans.filter(|s| s.1.len() >= ROWS * tasks && s.0 < GROUPS).collect();
        large.sort_by_key(|(_, span)| Reverse(span.len()));
        large.truncate(VALUES / dims);
        let mut slots = vec![0; large.iter().map(|(group, _)| group).max()? + 1];
        (1..).zip(&large).for_each(|(slot, (group, _))| slots[*group] = slot);
        Some(Hot { groups: sorted.by.groups, slots, count: 1 + large.len() })
    }

    pub(super) fn slot(&self, group: usize) -> Option<usize> {
        self.slots.get(group).filter(|&&slot| slot > 0).map(|&slot| slot as usize)
    }

    #[inline(always)]
    pub fn slot_of_row(&self, row: usize) -> usize {
        self.slots.get(self.groups[row] as usize).map_or(0, |&slot| slot as usize)
    }
}

/// For each slot: its number of rows, and the sum of their differences from `origin`.
pub struct HotSums {
    pub origin: Vec<f64>,
    pub counts: Vec<f64>,
    pub stride: usize,
    pub sums: Aligned,
}

impl HotSums {
    pub fn new(hot: &Hot, origin: Vec<f64>) -> Result<Self> {
        // An odd number of cache lines, so that rows do not compete for the same sets.
        let stride = (origin.len().div_ceil(LINE) | 1) * LINE;
        let sums = Aligned::zeros(hot.count * stride)?;
        Ok(HotSums { origin, counts: vec![0.0; hot.count], stride, sums })
    }

    pub fn merge(&mut self, other: &HotSums) {
        for (slot, sums) in self.sums.chunks_exact_mut(self.stride).enumerate().skip(1) {
            other.add_to(slot, &self.origin, sums);
            self.counts[slot] += other.counts[slot];
        }
    }

    /// Adds one slot's sums to `sums`, converting them to be relative to `origin`.
    pub(super) fn add_to(&self, slot: usize, origin: &[f64], sums: &mut [f64]) {
        let (count, own) = (self.counts[slot], &self.sums[slot * self.stride..]);
        for ((sum, own), (from, to)) in sums.iter_mut().zip(own).zip(self.origin.iter().zip(origin))
        {
            *sum += own + count * (from - to);
        }
    }
}
