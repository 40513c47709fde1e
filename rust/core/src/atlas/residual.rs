//! Subtracts a fit's prediction from activations, or adds it back.
//!
//! Every sum runs in a fixed order, so a row's result does not depend on what else is in its batch.

use std::ops::Range;

use super::aligned::{Aligned, LINE};
use super::design::{DEFAULT_COLUMNS, Design, Index};
use super::order::{distinct, sorted_by};
use super::predictor::Predictor;
use crate::array::{FLOATS_PER_LINE, Output, OutputRows, Rows, View};
use crate::runtime::error::{Error, Result};
use crate::runtime::pool::{Cancellation, Workers};
use crate::simd::{DType, Kernel, Simd, Vector, prefetch};

/// The most values in a table of positions that is made for one call. If the rows have more
/// positions than fit, they are handled a table at a time.
const TABLE_VALUES: usize = 1 << 21;
/// The most values in a table of positions that stays in the last-level cache. With such a table,
/// rows are visited in memory order and not by position. A table row must then be read for every
/// row, but each fresh page of the output is written just after the system has cleared it.
const CACHED: usize = 1 << 20;
/// Rows computed side by side.
const UNROLL: usize = 4;
/// Rows whose dense columns are computed together, so that their cache misses overlap.
const GATHERED: usize = 16 * UNROLL;
/// Elements in a task: several sequences, and enough that two threads seldom fault on the same huge
/// page.
const TASK: usize = 1 << 22;

/// A `(1, entries, dims)` table. A row that has an entry gets that entry added to its prediction.
pub struct Lookup<'a> {
    pub index: Index<'a>,
    pub table: View<'a>,
    /// Whether an entry replaces the rest of the prediction, instead of adding to it.
    pub replaces: bool,
}

pub struct Prediction<'a> {
    pub predictor: &'a Predictor,
    /// The design's waves must have the angles and bounds that `predictor` was made with.
    pub design: Design<'a>,
    pub lookups: Vec<Lookup<'a>>,
    /// -1 subtracts the prediction and 1 adds it.
    pub sign: f64,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Mode {
    /// `out` has the shape of `x`, and may be `x`. Rows that are not listed are copied unchanged.
    Whole,
    /// Nothing is written, but a value that is not finite or would overflow is still an error.
    Check,
    /// `out` holds only a range of rows, which starts at this row. Rows that are not listed are not
    /// written.
    From(usize),
}

/// Writes `x + sign * prediction` to `rows` of `out`. `rows` must be ascending.
pub fn apply(
    workers: &Workers,
    x: &View,
    prediction: &Prediction,
    rows: &[usize],
    out: &Output,
    mode: Mode,
) -> Result<()> {
    let [sequences, length, dims, _] = x.shape();
    let (predictor, waves) = (prediction.predictor, &prediction.design.waves);
    let dense = prediction.design.dense_columns();
    let most_rows = TASK / dims / (1 + dense / 8);
    let task_rows = most_rows.min(rows.len() / 16).max(32);
    let is_default = dense == DEFAULT_COLUMNS && [x.dtype(), out.view().dtype()] == [DType::F32; 2];
    let is_default = is_default && prediction.lookups.iter().all(|lookup| lookup.replaces);
    let zeros = Aligned::zeros(predictor.stride)?;

    let run = |table: &[f64], keys: Option<&[i64]>, rows: &[usize]| {
        // Rows of one position share their table row while it is in cache. In a large batch each
        // task sorts its own rows. A small batch's tasks have too few rows for that, so the whole
        // batch is sorted first.
        let sorted = (rows.len() <= most_rows).then(|| sorted_by(rows, |row| waves.key(row)));
        let tasks: Vec<&[usize]> = sorted.as_deref().unwrap_or(rows).chunks(task_rows).collect();
        let streams = is_default && sorted.is_none() && table.len() <= CACHED;
        let sorts = sorted.is_none() && !streams;
        let pass = Pass { x, prediction, sorts, streams, keys, table, zeros: &zeros, out, mode };
        let (work, mut faults) = (rows.len() * dims * (1 + dense / 4), Vec::new());
        let task = |i: usize, _: &Cancellation| Ok(workers.isa.run((&pass, tasks[i])));
        workers.reduce(tasks.len(), work, task, |_, row| faults.extend(row))?;
        faults.into_iter().min().map_or(Ok(()), |row| {
            Err(prediction.design.find_non_finite(x, row).unwrap_or_else(|| Error::overflow(row)))
        })
    };
    if let Some(table) = &predictor.kept {
        run(table, None, rows)?;
    } else {
        let every_key = distinct(rows, waves.bounds, |row| waves.key(row));
        for keys in every_key.chunks((TABLE_VALUES / dims).max(1)) {
            let covered = keys[0]..=keys[keys.len() - 1];
            let some: Vec<usize> =
                rows.iter().copied().filter(|&row| covered.contains(&waves.key(row))).collect();
            run(&predictor.table(workers, waves, keys)?, Some(keys), &some)?;
        }
    }

    if mode != Mode::Whole || rows.len() == sequences * length {
        return Ok(());
    }
    let padding: Vec<usize> =
        (0..sequences * length).filter(|row| rows.binary_search(row).is_err()).collect();
    let tasks: Vec<&[usize]> = padding.chunks(task_rows).collect();
    workers.for_each(tasks.len(), padding.len() * dims, |i, _| {
        tasks[i].iter().for_each(|&row| out.copy_row(row, x));
        Ok(())
    })
}

#[inline(always)]
fn lines(row: &[f64], count: usize) -> &[[f64; FLOATS_PER_LINE]] {
    &row.as_chunks().0[..count]
}

struct Pass<'a> {
    x: &'a View<'a>,
    prediction: &'a Prediction<'a>,
    /// Whether each task is to put its rows in order of position.
    sorts: bool,
    /// Whether rows stay in memory order and take [`Pass::stream`], the fast path for `f32` and the
    /// default terms.
    streams: bool,
    /// The position of each row of `table`, or `None` if the table has every position within the
    /// bounds.
    keys: Option<&'a [i64]>,
    table: &'a [f64],
    /// Used in place of the table row where a lookup replaces the regression.
    zeros: &'a [f64],
    out: &'a Output<'a>,
    mode: Mode,
}

/// A task over some rows. Returns the first row whose result is NaN or would overflow.
impl Kernel for (&Pass<'_>, &[usize]) {
    type Output = Option<usize>;

    #[inline(always)]
    fn run<S: Simd>(self) -> Option<usize> {
        self.0.run::<S::F64>(self.1)
    }
}

/// One lookup's entries for the rows of a [`RowBlock`].
struct Entries<'a> {
    rows: Rows<'a, UNROLL>,
    /// 1 for a row that uses its entry, and 0 for any other.
    weights: [f64; UNROLL],
    ahead: Rows<'a, UNROLL>,
}

/// Rows that are computed side by side.
struct RowBlock<'a> {
    from: Rows<'a, UNROLL>,
    ahead: Rows<'a, UNROLL>,
    to: Option<OutputRows<'a, UNROLL>>,
    to_ahead: Rows<'a, UNROLL>,
    table: [&'a [f64]; UNROLL],
    /// The next block's table row, to prefetch. Between tasks, the activations push the table out
    /// of cache.
    table_ahead: &'a [f64],
    /// For each dense column: its slopes, and its value in each row.
    dense: &'a [(&'a [f64], [f64; UNROLL])],
    entries: &'a [Entries<'a>],
}

impl<'a> Pass<'a> {
    #[inline(always)]
    fn table_row(&self, row: usize) -> &'a [f64] {
        let (waves, stride) = (&self.prediction.design.waves, self.prediction.predictor.stride);
        let key = waves.key(row);
        let place = match self.keys {
            Some(keys) => keys.partition_point(|&other| other < key),
            None => (key - waves.bounds.0) as usize,
        };
        &self.table[place * stride..][..stride]
    }

    /// Fills `found` from the lookups that have an entry for any of `rows`. Returns, for each row,
    /// whether a lookup replaces its prediction.
    #[inline(always)]
    fn look_up(
        &self,
        [rows, ahead]: &[[usize; UNROLL]; 2],
        found: &mut Vec<Entries<'a>>,
    ) -> [bool; UNROLL] {
        let lookups = &self.prediction.lookups;
        let replaced = rows.map(|row| {
            lookups.iter().any(|lookup| lookup.replaces && lookup.index.entry(row).is_some())
        });
        found.clear();
        for Lookup { index, table, replaces } in lookups {
            let (mut entries, mut weights) = ([0; UNROLL], [0.0; UNROLL]);
            for r in 0..UNROLL {
                if let Some(entry) = index.entry(rows[r]).filter(|_| replaced[r] == *replaces) {
                    (entries[r], weights[r]) = (entry, 1.0);
                }
            }
            if weights.contains(&1.0) {
                let ahead = table.rows(&ahead.map(|row| index.entry(row).unwrap_or(0)), 0);
                found.push(Entries { rows: table.rows(&entries, 0), weights, ahead });
            }
        }
        replaced
    }

    #[inline(always)]
    fn run<V: Vector<Scalar = f64>>(&self, rows: &[usize]) -> Option<usize> {
        let (x, Prediction { predictor, design, .. }) = (self.x, self.prediction);
        let whole = x.whole_vectors::<V>().min(self.out.view().whole_vectors::<V>());
        let (paired, all) = (whole / 2 * 2, x.shape()[2].div_ceil(V::LANES));
        let own = self.sorts.then(|| sorted_by(rows, |row| design.waves.key(row)));
        let sorted = own.as_deref().unwrap_or(rows);
        let slopes = predictor.dense.chunks_exact(predictor.stride);
        let mut dense: Vec<_> = slopes.map(|slopes| (slopes, [0.0; UNROLL])).collect();
        let (mut columns, mut entries) = (vec![0.0; GATHERED * dense.len()], Vec::new());
        let mut first_fault = None::<usize>;
        let first = if let Mode::From(first) = self.mode { first } else { 0 };
        // A short last block repeats the last row. That is safe in place, because each vector is
        // read from all the rows before it is written to any.
        let group = |start: usize| std::array::from_fn(|r| sorted[(start + r).min(rows.len() - 1)]);
        for start in (0..rows.len()).step_by(UNROLL) {
            let (some, ahead) = (group(start), group(start + UNROLL));
            if start % GATHERED == 0 {
                for (i, columns) in columns.chunks_exact_mut(dense.len().max(1)).enumerate() {
                    design.fill_dense(sorted[(start + i).min(rows.len() - 1)], columns);
                }
            }
            let replaced = self.look_up(&[some, ahead], &mut entries);
            let mut table = [self.zeros; UNROLL];
            for r in 0..UNROLL {
                if !replaced[r] {
                    table[r] = self.table_row(some[r]);
                }
                let columns = &columns[(start % GATHERED + r) * dense.len()..];
                for ((_, weights), column) in dense.iter_mut().zip(columns) {
                    weights[r] = if replaced[r] { 0.0 } else { *column };
                }
            }
            let block = RowBlock {
                from: x.rows(&some, some[0]),
                ahead: x.rows(&ahead, some[0]),
                to: (self.mode != Mode::Check)
                    .then(|| self.out.rows(&some.map(|row| row - first), 0)),
                to_ahead: self.out.view().rows(&ahead.map(|row| row - first), 0),
                table,
                table_ahead: self.table_row(ahead[UNROLL - 1]),
                dense: &dense,
                entries: &entries,
            };
            let mut faults = [V::zero(); UNROLL];
            let (dtypes, mut done) = ([x.dtype(), self.out.view().dtype()], paired);
            match (dtypes, &block.to) {
                (_, Some(to)) if self.streams && entries.is_empty() && whole > 0 => {
                    let (count, tables) =
                        (whole * V::LANES / FLOATS_PER_LINE, ahead.map(|row| self.table_row(row)));
                    self.stream(&block, to, count, tables, &mut faults);
                    done = count * FLOATS_PER_LINE / V::LANES;
                }
                ([DType::F32, DType::F32], _) => {
                    self.sweep::<V, 2>(&block, 0..paired, Some([DType::F32; 2]), &mut faults)
                }
                _ => self.sweep::<V, 2>(&block, 0..paired, Some(dtypes), &mut faults),
            }
            self.sweep::<V, 1>(&block, done..whole, Some(dtypes), &mut faults);
            self.sweep::<V, 1>(&block, whole..all, None, &mut faults);
            for (row, fault) in some.into_iter().zip(faults) {
                if fault.lanes()[..V::LANES].contains(&1.0) {
                    first_fault = Some(first_fault.map_or(row, |first| first.min(row)));
                }
            }
        }
        first_fault
    }

    /// The fast path of [`Pass::sweep`] when `streams` is set, with the same bits. It finishes one
    /// row before it starts the next.
    #[inline(always)]
    fn stream<V: Vector<Scalar = f64>>(
        &self,
        rows: &RowBlock,
        to: &OutputRows<UNROLL>,
        count: usize,
        tables_ahead: [&[f64]; UNROLL],
        faults: &mut [V; UNROLL],
    ) {
        let (limit, one) = (V::splat(DType::F32.overflow()), V::splat(1.0));
        let sign = V::splat(self.prediction.sign);
        let [(first, first_weights), (second, second_weights)]: [_; DEFAULT_COLUMNS] =
            [rows.dense[0], rows.dense[1]];
        let (first, second) = (lines(first, count), lines(second, count));
        for r in 0..UNROLL {
            let (from, to) = (rows.from.lines(r, count), to.lines(r, count));
            let ahead = [rows.ahead.lines(r, count), rows.to_ahead.lines(r, count)];
            let (table, table_ahead) = (lines(rows.table[r], count), lines(tables_ahead[r], count));
            let weights = [V::splat(first_weights[r]), V::splat(second_weights[r])];
            let mut fault = faults[r];
            for line in 0..count {
                ahead.iter().for_each(|ahead| ahead.prefetch(line));
                table_ahead[line].chunks(LINE).for_each(|half| prefetch(half.as_ptr().cast()));
                for column in (0..FLOATS_PER_LINE / V::LANES).map(|vector| vector * V::LANES) {
                    let mut sum = V::load(&table[line][column..]);
                    sum = weights[0].mul_add(V::load(&first[line][column..]), sum);
                    sum = weights[1].mul_add(V::load(&second[line][column..]), sum);
                    sum = sign.mul_add(sum, from.read(line, column));
                    fault = sum.abs().if_below(limit, fault, one);
                    to.write(line, column, sum);
                }
            }
            faults[r] = fault;
        }
    }

    /// Applies the prediction over a range of vectors, and sets a lane of `faults` to 1 where a
    /// result is NaN or would overflow. Each iteration takes `W` vectors of each row: with only
    /// one, the loop's overhead costs as much as its arithmetic.
    #[inline(always)]
    fn sweep<V: Vector<Scalar = f64>, const W: usize>(
        &self,
        rows: &RowBlock,
        vectors: Range<usize>,
        whole: Option<[DType; 2]>,
        faults: &mut [V; UNROLL],
    ) {
        let (limit, one) = (V::splat(self.out.view().dtype().overflow()), V::splat(1.0));
        let sign = V::splat(self.prediction.sign);
        let (source, target) = whole.map(|[source, target]| (source, target)).unzip();
        for step in 0..vectors.len() / W {
            let first = (vectors.start + step * W) * V::LANES;
            let mut sums = [[V::zero(); UNROLL]; W];
            for r in 0..UNROLL {
                let table = &rows.table[r][first..first + W * V::LANES];
                for w in 0..W {
                    sums[w][r] = V::load(&table[w * V::LANES..]);
                }
            }
            for (slopes, weights) in rows.dense {
                let slopes = &slopes[first..first + W * V::LANES];
                for w in 0..W {
                    let slope = V::load(&slopes[w * V::LANES..]);
                    for r in 0..UNROLL {
                        sums[w][r] = V::splat(weights[r]).mul_add(slope, sums[w][r]);
                    }
                }
            }
            for entries in rows.entries {
                for w in 0..W {
                    let column = first + w * V::LANES;
                    entries.ahead.prefetch(column, DType::F64);
                    let values = entries.rows.read::<V>(column, whole.map(|_| DType::F64));
                    for r in 0..UNROLL {
                        sums[w][r] = V::splat(entries.weights[r]).mul_add(values[r], sums[w][r]);
                    }
                }
            }
            for w in 0..W {
                let column = first + w * V::LANES;
                if let Some(dtype) = source {
                    rows.ahead.prefetch(column, dtype);
                    prefetch(rows.table_ahead.as_ptr().wrapping_add(column).cast());
                }
                let values = rows.from.read::<V>(column, source);
                for r in 0..UNROLL {
                    sums[w][r] = sign.mul_add(sums[w][r], values[r]);
                    faults[r] = sums[w][r].abs().if_below(limit, faults[r], one);
                }
            }
            if let Some(to) = &rows.to {
                for w in 0..W {
                    if let Some(dtype) = target {
                        rows.to_ahead.prefetch(first + w * V::LANES, dtype);
                    }
                    to.write(first + w * V::LANES, target, sums[w]);
                }
            }
        }
    }
}
