//! Sums of rows by group, such as by token.

use std::collections::HashMap;

use self::store::Store;
use super::aligned::LINE;
use crate::runtime::error::Result;
use crate::runtime::pool::Workers;
use crate::simd::{Kernel, Simd, Vector};

mod add;
mod hot;
mod sorted;
mod store;

pub(super) use hot::{Hot, HotSums};
pub use sorted::Grouping;
pub(super) use sorted::Sorted;

/// For each group that has rows: the number of rows, and their sums of `x` and of some design
/// columns.
///
/// Every value is summed as its difference from one row, the origin, so that a large offset costs
/// no digits.
pub struct GroupSums {
    dims: usize,
    columns: usize,
    /// Laid out like a row of the store: `x`, then the columns, each padded to whole vectors.
    origin: Vec<f64>,
    slots: HashMap<usize, usize>,
    /// The group in each slot. `counts` and the rows of `store` are indexed by slot too.
    groups: Vec<usize>,
    counts: Vec<u64>,
    count: u64,
    store: Store,
}

/// The sums of one group, or else the origin that all the sums are relative to.
#[derive(Clone, Copy)]
pub struct Sums<'a> {
    pub count: u64,
    pub x: &'a [f64],
    pub z: &'a [f64],
}

impl GroupSums {
    pub fn new(dims: usize, columns: usize) -> Self {
        let width = dims.next_multiple_of(LINE) + columns.next_multiple_of(LINE);
        let (origin, store) = (vec![0.0; width], Store::new(width));
        let (slots, groups, counts) = Default::default();
        GroupSums { dims, columns, origin, slots, groups, counts, count: 0, store }
    }

    /// The inverse of [`GroupSums::origin`] and [`GroupSums::iter`].
    pub fn from_sums(origin: Sums, groups: &[usize], sums: &[Sums]) -> Result<Self> {
        let mut table = Self::new(origin.x.len(), origin.z.len());
        let start = table.z_start();
        let copy = |row: &mut [f64], sums: &Sums| {
            row[..sums.x.len()].copy_from_slice(sums.x);
            row[start..][..sums.z.len()].copy_from_slice(sums.z);
        };
        copy(&mut table.origin, &origin);
        let slots = table.count_in(groups.iter().zip(sums).map(|(&group, s)| (group, s.count)))?;
        table.store.rows_mut(&slots).into_iter().zip(sums).for_each(|(row, sums)| copy(row, sums));
        Ok(table)
    }

    /// The groups that have rows, in no fixed order.
    pub fn iter(&self) -> impl Iterator<Item = (usize, Sums<'_>)> + Clone {
        let sums = move |slot: usize| self.split(self.counts[slot], self.store.row(slot));
        self.groups.iter().enumerate().map(move |(slot, &group)| (group, sums(slot)))
    }

    /// The number of rows in all groups.
    pub fn count(&self) -> u64 {
        self.count
    }

    pub fn origin(&self) -> Sums<'_> {
        self.split(0, &self.origin)
    }

    fn z_start(&self) -> usize {
        self.dims.next_multiple_of(LINE)
    }

    fn split<'a>(&self, count: u64, row: &'a [f64]) -> Sums<'a> {
        Sums { count, x: &row[..self.dims], z: &row[self.z_start()..][..self.columns] }
    }

    /// Adds to the row counts of some distinct groups, and returns the groups' slots. Nothing
    /// changes if the allocation fails.
    fn count_in(&mut self, more: impl Iterator<Item = (usize, u64)> + Clone) -> Result<Vec<usize>> {
        let (mut slots, mut len) = (Vec::new(), self.groups.len());
        for (group, _) in more.clone() {
            slots.push(self.slots.get(&group).copied().unwrap_or(len));
            len += usize::from(slots[slots.len() - 1] == len);
        }
        self.store.reserve(len)?;
        self.slots.reserve(len - self.groups.len());
        self.counts.resize(len, 0);
        for (&slot, (group, count)) in slots.iter().zip(more) {
            if slot == self.groups.len() {
                self.slots.insert(group, slot);
                self.groups.push(group);
            }
            self.counts[slot] += count;
            self.count += count;
        }
        Ok(slots)
    }

    /// Adds the sums of `other`, at a cost in proportion to its number of groups. Unless the
    /// workers are interrupted, an error changes nothing.
    pub fn merge(&mut self, workers: &Workers, other: &GroupSums) -> Result<()> {
        assert_eq!((self.dims, self.columns), (other.dims, other.columns));
        let known = self.groups.len();
        let slots =
            self.count_in(other.groups.iter().copied().zip(other.counts.iter().copied()))?;
        if known == 0 {
            self.origin.clone_from(&other.origin);
        }
        let gap: Vec<f64> = other.origin.iter().zip(&self.origin).map(|(a, b)| a - b).collect();
        let (mut rows, size) = (self.store.rows_mut(&slots), (slots.len() / 32).max(32));
        workers.for_each_mut(rows.chunks_mut(size), 3 * slots.len() * gap.len(), |task, rows| {
            for (i, sums) in (task * size..).zip(rows.iter_mut()) {
                let (more, count) = (other.store.row(i), other.counts[i] as f64);
                workers.isa.run(Merge { sums, is_new: slots[i] >= known, more, count, gap: &gap });
            }
            Ok(())
        })
    }
}

struct Merge<'a> {
    sums: &'a mut [f64],
    is_new: bool,
    more: &'a [f64],
    count: f64,
    gap: &'a [f64],
}

impl Kernel for Merge<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self) {
        let lanes = S::F64::LANES;
        let parts = self.more.chunks_exact(lanes).zip(self.gap.chunks_exact(lanes));
        for (sum, (more, gap)) in self.sums.chunks_exact_mut(lanes).zip(parts) {
            let more = S::F64::splat(self.count).mul_add(S::F64::load(gap), S::F64::load(more));
            if self.is_new { more } else { more + S::F64::load(sum) }.store(sum);
        }
    }
}
