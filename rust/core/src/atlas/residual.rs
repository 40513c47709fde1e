//! Subtracts a fit's prediction from activations, or adds it back.
//!
//! The intercept and the Fourier terms reach 5e6 and cancel, so they are summed in `f64`, once for
//! each position, into a table. A row then costs one table row and its dense terms. Every sum runs
//! in a fixed order, so a row's result does not depend on what else is in its batch.

use std::ops::{Deref, DerefMut, Range};

use super::design::{Design, sorted_by};
use crate::array::{DType, Output, OutputRows, Rows, View};
use crate::error::{Error, Result};
use crate::pool::Workers;
use crate::simd::{Kernel, Simd, Vector, prefetch};

/// Values in the table at a time. Positions beyond that are taken in bands.
const TABLE: usize = 1 << 21;
/// Rows, or vectors of a table row, computed side by side.
const TOGETHER: usize = 4;
/// Table and coefficient rows are padded to whole groups of the widest vectors.
const PADDING: usize = 8 * TOGETHER;
/// Elements in a task: several sequences, and enough that threads seldom fault on one huge page.
const TASK: usize = 1 << 22;

/// A table or coefficient row. It starts on a cache line, so that no vector straddles two.
struct Padded {
    values: Vec<f64>,
    part: Range<usize>,
}

impl Padded {
    fn new(row: &[f64], factor: f64) -> Self {
        let len = row.len().next_multiple_of(PADDING);
        let values = vec![0.0; len + 7];
        let start = values.as_ptr().align_offset(64);
        let mut padded = Padded { values, part: start..start + len };
        padded.iter_mut().zip(row).for_each(|(to, from)| *to = from * factor);
        padded
    }
}

impl Deref for Padded {
    type Target = [f64];
    #[inline(always)]
    fn deref(&self) -> &[f64] {
        &self.values[self.part.clone()]
    }
}

impl DerefMut for Padded {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut [f64] {
        &mut self.values[self.part.clone()]
    }
}

pub struct Prediction<'a> {
    pub design: Design<'a>,
    /// `(dims)`.
    pub constant: &'a [f64],
    /// `(columns, dims)` in C order.
    pub slopes: &'a [f64],
    /// For each leading position, the mean that replaces the regression there, if it has one.
    pub sinks: Vec<Option<&'a [f64]>>,
    /// -1 subtracts the prediction and 1 adds it.
    pub sign: f64,
}

impl Prediction<'_> {
    fn sink(&self, position: i64) -> Option<&[f64]> {
        *self.sinks.get(usize::try_from(position).ok()?)?
    }

    /// Rows with the same key share a table row. A sink's key is negative.
    fn key(&self, row: usize) -> i64 {
        match self.design.positions.get(row) {
            Some(&position) if self.sink(position).is_some() => !position,
            _ => self.design.key(row),
        }
    }
}

/// Writes `x + sign * prediction` to `rows` of `out`, and copies the other rows.
///
/// `rows` is ascending, and `out` may be `x`. With `check_only` nothing is written, but a value that
/// is not finite or would overflow is still an error.
pub fn apply(
    workers: &Workers,
    x: &View,
    prediction: &Prediction,
    rows: &[usize],
    out: &Output,
    check_only: bool,
) -> Result<()> {
    let [sequences, length, dims, _] = x.shape();
    let signed = |row: &[f64]| Padded::new(row, prediction.sign);
    let slopes: Vec<Padded> = prediction.slopes.chunks(dims).map(signed).collect();
    let (fourier, dense) = slopes.split_at(prediction.design.fourier_columns());
    let dense = &dense.iter().map(Deref::deref).collect::<Vec<_>>();
    let constant = signed(prediction.constant);
    let task_rows = (TASK / dims / (1 + dense.len() / 8)).min(rows.len() / 16).max(32);

    let all_keys = distinct(rows, |row| prediction.key(row));
    for keys in all_keys.chunks((TABLE / dims).max(1)) {
        let mut table = Vec::with_capacity(keys.len());
        let entry = |key: i64| match prediction.sink(!key) {
            Some(mean) => signed(mean),
            None => workers.isa.run(TableRow {
                design: &prediction.design,
                key,
                constant: &constant,
                fourier,
            }),
        };
        let work = keys.len() * dims * fourier.len() / 4;
        workers.reduce(keys.len(), work, |i, _| Ok(entry(keys[i])), |_, row| table.push(row))?;

        let mut some = Vec::new();
        if keys.len() < all_keys.len() {
            let band = keys[0]..=keys[keys.len() - 1];
            some.extend(rows.iter().filter(|&&row| band.contains(&prediction.key(row))));
        }
        let rows = if some.is_empty() { rows } else { &some };
        let tasks: Vec<&[usize]> = rows.chunks(task_rows).collect();
        let pass = Pass { x, prediction, dense, keys, table: &table, out, check_only };
        let work = rows.len() * dims * (1 + dense.len() / 4);
        workers.for_each(tasks.len(), work, |i, _| workers.isa.run((&pass, tasks[i])))?;
    }

    if check_only || rows.len() == sequences * length {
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

/// The keys of `rows` in ascending order, each once.
fn distinct(rows: &[usize], key: impl Fn(usize) -> i64) -> Vec<i64> {
    // Keys are mostly a few thousand small numbers, so this small cache catches nearly all repeats.
    let mut recent = vec![None; rows.len().next_power_of_two().min(1 << 14)];
    let slots = recent.len() - 1;
    let is_new = |&key: &i64| recent[key as usize & slots].replace(key) != Some(key);
    let mut keys: Vec<i64> = rows.iter().map(|&row| key(row)).filter(is_new).collect();
    keys.sort_unstable();
    keys.dedup();
    keys
}

struct TableRow<'a> {
    design: &'a Design<'a>,
    key: i64,
    constant: &'a [f64],
    fourier: &'a [Padded],
}

impl Kernel for TableRow<'_> {
    type Output = Padded;

    #[inline(always)]
    fn run<S: Simd>(self) -> Padded {
        let lanes = S::F64::LANES;
        let (mut weights, mut row) =
            (vec![0.0; self.fourier.len()], Padded::new(self.constant, 1.0));
        self.design.fourier(self.key, &mut weights);
        for (group, values) in row.chunks_exact_mut(lanes * TOGETHER).enumerate() {
            let mut sums = [S::F64::zero(); TOGETHER];
            for i in 0..TOGETHER {
                sums[i] = S::F64::load(&values[i * lanes..]);
            }
            for (slopes, &weight) in self.fourier.iter().zip(&weights) {
                let slopes = &slopes[group * values.len()..][..values.len()];
                for i in 0..TOGETHER {
                    sums[i] =
                        S::F64::splat(weight).mul_add(S::F64::load(&slopes[i * lanes..]), sums[i]);
                }
            }
            for i in 0..TOGETHER {
                sums[i].store(&mut values[i * lanes..]);
            }
        }
        row
    }
}

struct Pass<'a> {
    x: &'a View<'a>,
    prediction: &'a Prediction<'a>,
    dense: &'a [&'a [f64]],
    keys: &'a [i64],
    table: &'a [Padded],
    out: &'a Output<'a>,
    check_only: bool,
}

impl Kernel for (&Pass<'_>, &[usize]) {
    type Output = Result<()>;

    #[inline(always)]
    fn run<S: Simd>(self) -> Result<()> {
        self.0.run::<S::F64>(self.1)
    }
}

/// Rows that are computed side by side.
struct Together<'a> {
    from: Rows<'a, TOGETHER>,
    ahead: Rows<'a, TOGETHER>,
    to: Option<OutputRows<'a, TOGETHER>>,
    table: [&'a [f64]; TOGETHER],
    /// The table row after theirs. The activations stream the table out of cache between tasks.
    table_ahead: &'a [f64],
    /// Their dense columns.
    weights: &'a [[f64; TOGETHER]],
}

impl Pass<'_> {
    #[inline(always)]
    fn run<V: Vector<Scalar = f64>>(&self, rows: &[usize]) -> Result<()> {
        let Pass { x, prediction, .. } = self;
        let whole = x.whole_vectors::<V>().min(self.out.view().whole_vectors::<V>());
        // Rows of one position then share their table row while it is in cache.
        let sorted = sorted_by(rows, |row| prediction.key(row));
        let mut columns = vec![0.0; self.dense.len()];
        let mut weights = vec![[0.0; TOGETHER]; self.dense.len()];
        let (mut entry, mut first_fault) = (0, None::<usize>);
        for (index, some) in sorted.chunks(TOGETHER).enumerate() {
            // A short last group repeats its last row, which is read before it is written.
            let last = some[some.len() - 1];
            let mut table = [&[][..]; TOGETHER];
            for r in 0..TOGETHER {
                let row = *some.get(r).unwrap_or(&last);
                let key = prediction.key(row);
                if self.keys[entry] != key {
                    entry = self.keys.partition_point(|&other| other < key);
                }
                table[r] = &self.table[entry];
                prediction.design.dense(row, &mut columns);
                for (weights, column) in weights.iter_mut().zip(&columns) {
                    weights[r] = if key < 0 { 0.0 } else { *column };
                }
            }
            let together = Together {
                from: x.rows(some, last),
                ahead: x.rows(&sorted[index * TOGETHER + some.len()..], last),
                to: (!self.check_only).then(|| self.out.rows(some, last)),
                table,
                table_ahead: &self.table[(entry + 1).min(self.table.len() - 1)],
                weights: &weights,
            };
            let mut faults = [V::zero(); TOGETHER];
            match [x.dtype(), self.out.view().dtype()] {
                [DType::F32, DType::F32] => {
                    self.sweep(&together, 0..whole, Some([DType::F32; 2]), &mut faults)
                }
                others => self.sweep(&together, 0..whole, Some(others), &mut faults),
            }
            self.sweep(&together, whole..x.shape()[2].div_ceil(V::LANES), None, &mut faults);
            for (&row, fault) in some.iter().zip(faults) {
                if fault.lanes()[..V::LANES].contains(&1.0) {
                    first_fault = Some(first_fault.map_or(row, |first| first.min(row)));
                }
            }
        }
        match first_fault {
            Some(row) => {
                Err(prediction.design.find_fault(x, row).unwrap_or(Error::Overflow { row }))
            }
            None => Ok(()),
        }
    }

    /// Sets a lane of `faults` to 1 where a result is NaN or would overflow.
    #[inline(always)]
    fn sweep<V: Vector<Scalar = f64>>(
        &self,
        rows: &Together,
        vectors: Range<usize>,
        whole: Option<[DType; 2]>,
        faults: &mut [V; TOGETHER],
    ) {
        let (limit, one) = (V::splat(self.out.view().dtype().overflow()), V::splat(1.0));
        let (source, target) = whole.map(|[source, target]| (source, target)).unzip();
        for v in vectors {
            let column = v * V::LANES;
            if let Some(dtype) = source {
                rows.ahead.prefetch(column, dtype);
                prefetch(rows.table_ahead.as_ptr().wrapping_add(column).cast());
            }
            let mut sums = [V::zero(); TOGETHER];
            for r in 0..TOGETHER {
                sums[r] = V::load(&rows.table[r][column..column + V::LANES]);
            }
            for (slopes, weights) in self.dense.iter().zip(rows.weights) {
                let slope = V::load(&slopes[column..column + V::LANES]);
                for r in 0..TOGETHER {
                    sums[r] = V::splat(weights[r]).mul_add(slope, sums[r]);
                }
            }
            let values = rows.from.read::<V>(column, source);
            for r in 0..TOGETHER {
                sums[r] = sums[r] + values[r];
                faults[r] = sums[r].abs().if_below(limit, faults[r], one);
            }
            if let Some(to) = &rows.to {
                to.write(column, target, sums);
            }
        }
    }
}
