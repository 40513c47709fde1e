//! Adds rows to their groups' sums.
//!
//! Adding each row in turn would load and store its group's sums every time, and those sums are
//! twice the size of an `f32` row and seldom in cache. So the rows are sorted by group, and each
//! sum is written once. Sorting also lets threads share one table, with the same bits for any
//! number of threads.

use std::ops::Range;

use super::GroupSums;
use super::hot::{Hot, HotSums};
use super::sorted::{Grouping, Sorted};
use crate::array::{Rows, View};
use crate::atlas::aligned::Aligned;
use crate::atlas::design::Design;
use crate::runtime::error::Result;
use crate::runtime::pool::Workers;
use crate::simd::{DType, Kernel, Simd, Vector, prefetch};

/// Rows read side by side.
const UNROLL: usize = 8;

impl GroupSums {
    /// Adds some `rows` of `x`. Unless the workers are interrupted, an error changes nothing.
    pub fn add(&mut self, workers: &Workers, x: &View, by: Grouping, rows: &[usize]) -> Result<()> {
        self.add_sorted(workers, x, &Sorted::new(by, rows), None)
    }

    /// `hot` has the sums of `x` for some of the groups, whose rows are then not read.
    pub(in crate::atlas) fn add_sorted(
        &mut self,
        workers: &Workers,
        x: &View,
        Sorted { by, rows, spans }: &Sorted,
        hot: Option<(&Hot, &HotSums)>,
    ) -> Result<()> {
        assert_eq!((self.dims, self.columns), (x.shape()[2], by.design.columns()));
        let (width, start, known) = (self.origin.len(), self.z_start(), self.groups.len());
        // A large group is split among tasks. Each part after the first is summed into a spare row,
        // and the spare rows are added to the group's sums in order.
        let size = (rows.len() / 32).clamp(256, 4096);
        let extra = |span: &Range<usize>| (span.len() - 1) / size;
        let mut spares = Aligned::zeros(spans.iter().map(|s| extra(&s.1)).sum::<usize>() * width)?;
        let slots = self.count_in(spans.iter().map(|(group, span)| (*group, span.len() as u64)))?;
        if let (0, Some((_, span))) = (known, spans.first()) {
            let values = x.flat_row(rows[span.start]);
            (0..self.dims).for_each(|p| self.origin[p] = values.get(p, 0));
            by.design.row(rows[span.start], &mut self.origin[start..][..self.columns]);
        }

        let hot_slot = |group: usize| hot.and_then(|(hot, _)| hot.slot(group));
        let mut spare_rows = spares.chunks_exact_mut(width);
        let mut targets = self.store.rows_mut(&slots);
        let (mut tasks, mut load) = (Vec::<Vec<Run>>::new(), size);
        for (((group, span), target), &slot) in spans.iter().zip(&mut targets).zip(&slots) {
            let places = [&mut **target].into_iter().chain(&mut spare_rows);
            for (part, (rows, sums)) in rows[span.clone()].chunks(size).zip(places).enumerate() {
                if load >= size {
                    tasks.push(Vec::new());
                    load = 0;
                }
                // Writing the sums costs as much as reading two rows.
                load += rows.len() + 2;
                let (is_new, is_hot) = (slot >= known || part > 0, hot_slot(*group).is_some());
                let last = tasks.len() - 1;
                tasks[last].push(Run { rows, sums, is_new, is_hot });
            }
        }
        let (origin, work) = (&self.origin[..], (rows.len() + 2 * spans.len()) * width);
        workers.for_each_mut(tasks, work, |_, runs| {
            workers.isa.run(Task { x, design: by.design, origin, start, runs });
            Ok(())
        })?;

        let mut spare_rows = spares.chunks_exact(width);
        for ((group, span), target) in spans.iter().zip(targets) {
            for spare in spare_rows.by_ref().take(extra(span)) {
                target.iter_mut().zip(spare).for_each(|(sum, more)| *sum += more);
            }
            if let Some((slot, (_, sums))) = hot_slot(*group).zip(hot) {
                sums.add_to(slot, &origin[..self.dims], target);
            }
        }
        Ok(())
    }
}

/// Rows of one group, and where their sums go.
struct Run<'a> {
    rows: &'a [usize],
    sums: &'a mut [f64],
    /// Whether the sums are still zero. New sums are written without being read, because reading an
    /// untouched page first would cost an extra page fault.
    is_new: bool,
    /// Whether the fit's pass has already summed `x` for this group, which leaves only the design's
    /// columns.
    is_hot: bool,
}

struct Task<'a, 'b> {
    x: &'a View<'a>,
    design: &'a Design<'a>,
    origin: &'a [f64],
    /// The index of the first design column, in `origin` and in each group's sums.
    start: usize,
    runs: &'a mut [Run<'b>],
}

impl Kernel for Task<'_, '_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self) {
        let Task { x, design, origin, start, runs } = self;
        let all: Vec<usize> =
            runs.iter().filter(|run| !run.is_hot).flat_map(|run| run.rows).copied().collect();
        let (mut columns, mut done) = (vec![0.0; design.columns()], 0);
        let places: Vec<*const f64> = runs.iter().map(|run| run.sums.as_ptr()).collect();
        for (index, Run { rows, sums, is_new, is_hot }) in runs.iter_mut().enumerate() {
            let next_sums = places[(index + 1).min(places.len() - 1)];
            let (sums, z_sums) = sums.split_at_mut(start);
            for (turn, some) in rows.chunks(UNROLL).enumerate().take_while(|_| !*is_hot) {
                let ahead = &all[(done + UNROLL).min(all.len())..];
                let mut step = Step { x, origin, sums, next_sums, is_new: *is_new && turn == 0 };
                match some.len() {
                    1 => step.add::<S::F64, 1>(some, ahead),
                    2 => step.add::<S::F64, 2>(some, ahead),
                    3..=4 => step.add::<S::F64, 4>(some, ahead),
                    _ => step.add::<S::F64, UNROLL>(some, ahead),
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
    next_sums: *const f64,
    is_new: bool,
}

impl Step<'_> {
    /// Adds up to `R` rows.
    #[inline(always)]
    fn add<V: Vector<Scalar = f64>, const R: usize>(&mut self, some: &[usize], ahead: &[usize]) {
        let x = self.x;
        let rows = [x.rows::<R>(some, some[0]), x.rows::<R>(ahead, some[0])];
        // If there are fewer than `R` rows, the first is repeated with a weight of 0.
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
                prefetch(self.next_sums.wrapping_add(column).cast());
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
