//! Sums of rows by group, such as by token.
//!
//! Adding each row to its group in turn would load and store the group's sums every time, and they
//! are twice the size of a `f32` row and seldom in cache. So the rows are sorted by group, and each
//! sum is written once. That also lets threads share one table, with the same bits for any number.

use std::collections::HashMap;
use std::ops::Range;

use self::store::Store;
use super::aligned::{Aligned, LINE};
use super::design::{Design, Index, sorted_by};
use crate::array::{DType, Rows, View};
use crate::error::Result;
use crate::pool::Workers;
use crate::simd::{Kernel, Simd, Vector};

mod store;

/// Rows read side by side.
const TOGETHER: usize = 8;

/// For each group that has rows: their number, and their sums of `x` and of some design columns.
///
/// Every value is summed as its difference from one row, so that a large offset costs no digits.
pub struct GroupSums {
    dims: usize,
    columns: usize,
    /// Laid out like a row of the store: `x`, then the columns, each padded to whole vectors.
    origin: Vec<f64>,
    slots: HashMap<usize, usize>,
    /// By slot.
    groups: Vec<usize>,
    counts: Vec<u64>,
    count: u64,
    store: Store,
}

/// The sums of one group, or the origin that they are relative to.
#[derive(Clone, Copy)]
pub struct Sums<'a> {
    pub count: u64,
    pub x: &'a [f64],
    pub z: &'a [f64],
}

/// Rows of `x`, with the columns to sum and the group of each.
#[derive(Clone, Copy)]
pub struct Grouping<'a> {
    pub design: &'a Design<'a>,
    /// Rows without an entry are left out.
    pub index: Index<'a>,
    /// The group of entry 0.
    pub first: usize,
}

impl GroupSums {
    pub fn new(dims: usize, columns: usize) -> Self {
        let width = dims.next_multiple_of(LINE) + columns.next_multiple_of(LINE);
        let (origin, store) = (vec![0.0; width], Store::new(width));
        let (slots, groups, counts) = Default::default();
        GroupSums { dims, columns, origin, slots, groups, counts, count: 0, store }
    }

    /// The inverse of [`GroupSums::origin`] and [`GroupSums::get`].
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

    /// Those that have rows, in no fixed order.
    pub fn groups(&self) -> &[usize] {
        &self.groups
    }

    /// The number of rows in all groups.
    pub fn count(&self) -> u64 {
        self.count
    }

    pub fn get(&self, group: usize) -> Option<Sums<'_>> {
        let slot = *self.slots.get(&group)?;
        Some(self.split(self.counts[slot], self.store.row(slot)))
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

    /// Adds to the counts of some groups, which all differ, and gives their slots. It changes
    /// nothing if there is no room.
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

    /// Adds some `rows` of `x`. After an error the sums are of no use.
    pub fn add(&mut self, workers: &Workers, x: &View, by: Grouping, rows: &[usize]) -> Result<()> {
        assert_eq!((self.dims, self.columns), (x.shape()[2], by.design.columns()));
        let entry = |row| by.index.entry(row).map_or(-1, |entry| entry as i64);
        let mut sorted = sorted_by(rows, entry);
        sorted.drain(..sorted.partition_point(|&row| entry(row) < 0));
        let (width, start, known) = (self.origin.len(), self.z_start(), self.groups.len());
        if let (0, Some(&first)) = (known, sorted.first()) {
            let values = x.flat_row(first);
            (0..self.dims).for_each(|p| self.origin[p] = values.get(p, 0));
            by.design.row(first, &mut self.origin[start..][..self.columns]);
        }
        let groups: Vec<&[usize]> = sorted.chunk_by(|&a, &b| entry(a) == entry(b)).collect();
        let counts =
            groups.iter().map(|rows| (by.first + entry(rows[0]) as usize, rows.len() as _));
        let slots = self.count_in(counts)?;

        // A large group is cut up. Its later parts get spare rows, which are added to it in order.
        let size = (sorted.len() / 32).clamp(128, 4096);
        let extra = |rows: &&[usize]| (rows.len() - 1) / size;
        let mut spares = Aligned::zeros(groups.iter().map(extra).sum::<usize>() * width)?;
        let (mut spare_rows, mut targets) =
            (spares.chunks_exact_mut(width), self.store.rows_mut(&slots));
        let (mut tasks, mut load) = (Vec::<Vec<Run>>::new(), size);
        for ((rows, target), &slot) in groups.iter().zip(&mut targets).zip(&slots) {
            let rows_of_sums = [&mut **target].into_iter().chain(&mut spare_rows);
            for (part, (rows, sums)) in rows.chunks(size).zip(rows_of_sums).enumerate() {
                if load >= size {
                    tasks.push(Vec::new());
                    load = 0;
                }
                // Writing the sums costs as much as reading two rows.
                load += rows.len() + 2;
                let is_new = slot >= known || part > 0;
                let last = tasks.len() - 1;
                tasks[last].push(Run { rows, sums, is_new });
            }
        }
        let (origin, work) = (&self.origin[..], (sorted.len() + 2 * groups.len()) * width);
        workers.for_each_mut(tasks, work, |_, runs| {
            workers.isa.run(Task { x, design: by.design, origin, start, runs });
            Ok(())
        })?;
        let mut spare_rows = spares.chunks_exact(width);
        for (rows, target) in groups.iter().zip(targets) {
            for spare in spare_rows.by_ref().take(extra(rows)) {
                target.iter_mut().zip(spare).for_each(|(sum, more)| *sum += more);
            }
        }
        Ok(())
    }

    /// Adds the rows behind `other`, at a cost in proportion to its groups. Unless the workers are
    /// interrupted, an error changes nothing.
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

/// Rows of one group, and where their sums go.
struct Run<'a> {
    rows: &'a [usize],
    sums: &'a mut [f64],
    /// New sums are written without being read, because reading an untouched page is one more fault.
    is_new: bool,
}

struct Task<'a, 'b> {
    x: &'a View<'a>,
    design: &'a Design<'a>,
    origin: &'a [f64],
    /// Where the columns start, in the origin and the sums.
    start: usize,
    runs: &'a mut [Run<'b>],
}

impl Kernel for Task<'_, '_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self) {
        let Task { x, design, origin, start, runs } = self;
        let all: Vec<usize> = runs.iter().flat_map(|run| run.rows).copied().collect();
        let (mut columns, mut done) = (vec![0.0; design.columns()], 0);
        for Run { rows, sums, is_new } in runs {
            let (sums, z_sums) = sums.split_at_mut(start);
            for (turn, some) in rows.chunks(TOGETHER).enumerate() {
                let ahead = &all[(done + TOGETHER).min(all.len())..];
                let mut step = Step { x, origin, sums, is_new: *is_new && turn == 0 };
                match some.len() {
                    1 => step.add::<S::F64, 1>(some, ahead),
                    2 => step.add::<S::F64, 2>(some, ahead),
                    3..=4 => step.add::<S::F64, 4>(some, ahead),
                    _ => step.add::<S::F64, TOGETHER>(some, ahead),
                }
                done += some.len();
            }
            for &row in *rows {
                design.row(row, &mut columns);
                for ((sum, value), origin) in z_sums.iter_mut().zip(&columns).zip(&origin[start..])
                {
                    *sum += value - origin;
                }
            }
        }
    }
}

struct Step<'a> {
    x: &'a View<'a>,
    origin: &'a [f64],
    sums: &'a mut [f64],
    is_new: bool,
}

impl Step<'_> {
    /// Adds up to `R` rows.
    #[inline(always)]
    fn add<V: Vector<Scalar = f64>, const R: usize>(&mut self, some: &[usize], ahead: &[usize]) {
        let x = self.x;
        let rows = [x.rows::<R>(some, some[0]), x.rows::<R>(ahead, some[0])];
        // A spare place repeats the first row, and counts for nothing.
        let mut weights = [V::zero(); R];
        weights[..some.len()].fill(V::splat(1.0));
        let whole = x.whole_vectors::<V>();
        match x.dtype() {
            DType::F32 => self.sweep(&rows, weights, 0..whole, Some(DType::F32)),
            DType::BF16 => self.sweep(&rows, weights, 0..whole, Some(DType::BF16)),
            other => self.sweep(&rows, weights, 0..whole, Some(other)),
        }
        self.sweep(&rows, weights, whole..x.shape()[2].div_ceil(V::LANES), None);
    }

    #[inline(always)]
    fn sweep<V: Vector<Scalar = f64>, const R: usize>(
        &mut self,
        [rows, ahead]: &[Rows<R>; 2],
        weights: [V; R],
        vectors: Range<usize>,
        whole: Option<DType>,
    ) {
        for v in vectors {
            let column = v * V::LANES;
            if let Some(dtype) = whole {
                ahead.prefetch(column, dtype);
            }
            let (values, origin) = (rows.read::<V>(column, whole), V::load(&self.origin[column..]));
            let mut sum = if self.is_new { V::zero() } else { V::load(&self.sums[column..]) };
            for r in 0..R {
                sum = (values[r] - origin).mul_add(weights[r], sum);
            }
            sum.store(&mut self.sums[column..]);
        }
    }
}
