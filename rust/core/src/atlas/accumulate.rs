//! The single pass that a fit makes over the activations.
//!
//! Rows are visited in order of position. The rows of one position are summed first, and the sum is
//! multiplied by that position's Fourier columns once. So the cost hardly depends on the number of
//! harmonics, or on the order of the rows. Rows are sorted only roughly before they are divided
//! among tasks, and the tasks finish the sort in parallel and in cache. Values are widened to `f64`
//! in registers. Each task subtracts its first row from the others, so that a large mean costs no
//! digits.

use std::ops::Range;

use faer::linalg::matmul::matmul;
use faer::{Accum, MatMut, MatRef, Par};

use super::design::{DEFAULT_COLUMNS, Design};
use super::groups::{GroupSums, Grouping, Hot, HotSums, Sorted};
use super::histogram::Histogram;
use super::moments::{Mean, Moments, add_outer};
use super::norms::squared_norms;
use super::order::{by_position, partition_rows};
use crate::array::{Rows, SequentialPrefetch, View};
use crate::runtime::error::{Error, Result};
use crate::runtime::memory;
use crate::runtime::pool::{Cancellation, Workers};
use crate::simd::{DType, Kernel, MAX_LANES, Simd, Vector};

/// Rows sorted at a time. This bounds the index memory, and how far reads jump within a file.
const SLAB: usize = 1 << 18;
/// Rows read side by side, so that each running sum is loaded and stored once for all those rows.
const UNROLL: usize = 8;
/// How many positions, and how many rows of dense columns, are collected for each matrix product.
const POSITIONS_PER_PRODUCT: usize = 32;
const ROWS_PER_PRODUCT: usize = 256;

/// The moments of some `rows` of `x`, which is `(sequences, length, dims)`.
///
/// If `groups` is given, the rows are also added to those sums, one slab at a time, so that a
/// mapped file is read from disk only once. If `histogram` is given, the rows' norms are counted in
/// it while the rows are in cache.
pub fn accumulate(
    workers: &Workers,
    x: &View,
    design: &Design,
    rows: &[usize],
    mut groups: Option<(&mut GroupSums, Grouping)>,
    mut histogram: Option<&mut Histogram>,
) -> Result<Moments> {
    let (mut total, counts_norms) = (None::<Moments>, histogram.is_some());
    let (dims, all_dense) = (x.shape()[2], design.all_dense());
    for slab in rows.chunks(SLAB) {
        // The split into tasks depends on the rows alone, so the sums do not depend on the thread
        // count. With many columns, each task's sums are slow to allocate and merge, so there are
        // fewer tasks.
        let most_tasks = if design.columns() > 64 { 16 } else { 32 };
        let size = slab.len().div_ceil(most_tasks).max(512).max(8 * design.columns());
        let work = slab.len() * (dims + design.columns());
        let running = workers.threads_for(work).min(slab.len().div_ceil(size));
        let per_task =
            2 * Moments::size(design.columns(), dims) + (POSITIONS_PER_PRODUCT + UNROLL) * dims;
        memory::require((running + 1) * per_task)?;
        let (mut partition, mut by_group) = (Default::default(), None);
        let by = groups.as_ref().map(|(_, by)| *by);
        let sorts: [&mut (dyn FnMut() + Send); 2] =
            [&mut || partition = partition_rows(slab, &design.waves, size), &mut || {
                by_group = by.map(|by| Sorted::new(by, slab))
            }];
        workers.for_each_mut(sorts, by.map_or(0, |_| 16 * slab.len()), |_, sort| {
            sort();
            Ok(())
        })?;
        let (sorted, ranges): (Vec<usize>, Vec<Range<usize>>) = partition;
        let tasks: Vec<&[usize]> = ranges.into_iter().map(|range| &sorted[range]).collect();
        let hot = by_group.as_ref().and_then(|sorted| Hot::new(sorted, tasks.len(), dims));
        let (hot, mut hot_sums) = (hot.as_ref(), None::<HotSums>);
        workers.reduce(
            tasks.len(),
            work * (1 + design.dense_columns() / 4),
            |index, cancellation| {
                let (rows, sizes) = by_position(tasks[index], &design.waves);
                // Summing by position gains nothing if few rows share a position, as in a single
                // sequence. The Fourier columns are then treated as dense.
                let whole = [rows.len()];
                let (design, rows, sizes) = match 3 * sizes.len() < 2 * rows.len() {
                    true => (design, &rows[..], &sizes[..]),
                    false => (&all_dense, tasks[index], &whole[..]),
                };
                workers.isa.run(Task { x, design, hot, counts_norms, rows, sizes, cancellation })
            },
            |_, (part, hot_part, norms)| {
                if let Some(histogram) = &mut histogram {
                    **histogram = histogram.merged(&norms);
                }
                match &mut total {
                    Some(total) => total.merge(&part),
                    None => total = Some(part),
                }
                match (&mut hot_sums, hot_part) {
                    (Some(sums), Some(part)) => sums.merge(&part),
                    (sums, part) => *sums = part,
                }
            },
        )?;
        if !total.as_ref().is_some_and(Moments::is_finite) {
            let too_large = format!(
                "x or {} is too large: a sum of squares overflows float64",
                design.given().next().map_or("the design", |(_, name)| name)
            );
            let fault = slab.iter().find_map(|&row| design.find_non_finite(x, row));
            return Err(fault.unwrap_or(Error::Invalid(too_large)));
        }
        if let Some(((sums, _), sorted)) = groups.as_mut().zip(by_group.as_ref()) {
            sums.add_sorted(workers, x, sorted, hot.zip(hot_sums.as_ref()))?;
        }
    }
    total.ok_or_else(|| Error::Invalid("x has no rows to fit".into()))
}

struct Task<'a> {
    x: &'a View<'a>,
    design: &'a Design<'a>,
    hot: Option<&'a Hot<'a>>,
    counts_norms: bool,
    rows: &'a [usize],
    /// The length of each run of `rows` that share a position.
    sizes: &'a [usize],
    cancellation: &'a Cancellation<'a>,
}

impl Kernel for Task<'_> {
    type Output = Result<(Moments, Option<HotSums>, Histogram)>;

    #[inline(always)]
    fn run<S: Simd>(self) -> Self::Output {
        let Task { x, design, hot, counts_norms, rows, sizes, cancellation } = self;
        let mut data = DataSums::<S::F64>::new(x, rows[0], design.dense_columns());
        if let Some(hot) = hot {
            data.hot = Some((hot, HotSums::new(hot, unpack(&data.origin, 1, x.shape()[2]))?));
        }
        data.squared_norms = counts_norms.then(|| Vec::with_capacity(rows.len()));
        let mut sums = DesignSums::new(design, rows[0], x.shape()[2]);
        let mut rest = rows;
        let groups: Vec<&[usize]> =
            sizes.iter().filter_map(|&size| rest.split_off(..size)).collect();
        for positions in groups.chunks(POSITIONS_PER_PRODUCT) {
            let turns = round_robin(positions);
            for (turn, &(group, some)) in turns.iter().enumerate() {
                if turn % 32 == 0 {
                    cancellation.check()?;
                }
                let ahead = turns[(turn + 1).min(turns.len() - 1)].1;
                ahead.iter().for_each(|&row| design.prefetch(row));
                let (weights, total) = sums.add_rows(group, some);
                match some.len() {
                    1 => data.add::<S, 1>(x, some, weights, total, ahead),
                    2..=4 => data.add::<S, 4>(x, some, weights, total, ahead),
                    _ => data.add::<S, UNROLL>(x, some, weights, total, ahead),
                }
            }
            sums.add_groups(positions);
        }
        let hot = data.hot.take().map(|(_, sums)| sums);
        let mut norms = data.squared_norms.take().unwrap_or_default();
        for norm in &mut norms {
            *norm = norm.sqrt();
        }
        Ok((data.finish(sums, rows.len()), hot, Histogram::of(&norms)))
    }
}

/// Takes a few rows from each group in turn, and returns them with the group's index. Each group is
/// one position, so consecutive turns read consecutive rows of the same sequences, which the
/// hardware prefetcher can follow.
fn round_robin<'a>(groups: &[&'a [usize]]) -> Vec<(usize, &'a [usize])> {
    let mut left: Vec<_> = groups.iter().map(|rows| rows.chunks(UNROLL)).enumerate().collect();
    let mut turns = Vec::new();
    while !left.is_empty() {
        left.retain_mut(|(group, rows)| {
            rows.next().map(|some| turns.push((*group, some))).is_some()
        });
    }
    turns
}

/// The sums that involve every element of `x`. Each vector covers `LANES` dims.
struct DataSums<'a, V> {
    /// The index of the row that is subtracted from every row. `origin` holds that row's values.
    first: usize,
    origin: Vec<V>,
    squares: Vec<V>,
    /// `(vectors, dense columns)`: the sums of `x` times each dense column.
    products: Vec<V>,
    weights: Vec<[f64; UNROLL]>,
    hot: Option<(&'a Hot<'a>, HotSums)>,
    squared_norms: Option<Vec<f64>>,
}

impl<V: Vector<Scalar = f64>> DataSums<'_, V> {
    #[inline(always)]
    fn new(x: &View, first: usize, dense: usize) -> Self {
        let zeros = vec![V::zero(); x.shape()[2].div_ceil(V::LANES)];
        let (mut origin, row) = (zeros.clone(), x.rows::<1>(&[], first));
        for v in 0..origin.len() {
            [origin[v]] = row.read(v * V::LANES, None);
        }
        DataSums {
            products: vec![V::zero(); zeros.len() * dense],
            weights: vec![[0.0; UNROLL]; dense],
            first,
            origin,
            squares: zeros,
            hot: None,
            squared_norms: None,
        }
    }

    /// Adds up to `R` rows to these sums and to `total`. `dense` holds the rows' dense columns, and
    /// `ahead` lists the rows to prefetch.
    #[inline(always)]
    fn add<S: Simd, const R: usize>(
        &mut self,
        x: &View,
        rows: &[usize],
        dense: &[f64],
        total: &mut [f64],
        ahead: &[usize],
    ) {
        let (count, columns) = (rows.len(), self.weights.len());
        for (j, weights) in self.weights.iter_mut().enumerate() {
            (0..count).for_each(|r| weights[r] = dense[r * columns + j]);
        }
        let mut starts = [0; R];
        if let Some((hot, sums)) = &mut self.hot {
            for (start, &row) in starts.iter_mut().zip(rows) {
                let slot = hot.slot_of_row(row);
                sums.counts[slot] += 1.0;
                *start = slot * sums.stride;
            }
        }
        // If there are fewer than `R` rows, the origin's row fills up. Less the origin, it adds
        // zero.
        let rows = [x.rows::<R>(rows, self.first), x.rows::<R>(ahead, self.first)];
        let whole = x.whole_vectors::<V>();
        let is_default = R == UNROLL && columns == DEFAULT_COLUMNS && self.hot.is_none();
        match x.dtype() {
            DType::F32 if is_default => {
                self.sweep::<R, true>(&rows, starts, total, 0..whole, Some(DType::F32))
            }
            DType::BF16 if is_default => {
                self.sweep::<R, true>(&rows, starts, total, 0..whole, Some(DType::BF16))
            }
            DType::F32 => self.sweep::<R, false>(&rows, starts, total, 0..whole, Some(DType::F32)),
            DType::BF16 => {
                self.sweep::<R, false>(&rows, starts, total, 0..whole, Some(DType::BF16))
            }
            other => self.sweep::<R, false>(&rows, starts, total, 0..whole, Some(other)),
        }
        self.sweep::<R, false>(&rows, starts, total, whole..self.origin.len(), None);
        if let Some(found) = &mut self.squared_norms {
            found.extend(&squared_norms::<S, R>(x, &rows[0], None)[..count]);
        }
    }

    /// Adds the rows over a range of vectors. `IS_DEFAULT` promises [`DEFAULT_COLUMNS`] dense
    /// columns and no sums by token. The weights then stay in registers, and the loop has half the
    /// instructions.
    #[inline(always)]
    fn sweep<const R: usize, const IS_DEFAULT: bool>(
        &mut self,
        [rows, ahead]: &[Rows<R>; 2],
        hot_starts: [usize; R],
        total: &mut [f64],
        vectors: Range<usize>,
        whole: Option<DType>,
    ) {
        let mut fixed = [[0.0; UNROLL]; DEFAULT_COLUMNS];
        if IS_DEFAULT {
            fixed.copy_from_slice(&self.weights);
        }
        let (weights, end) = (if IS_DEFAULT { &fixed[..] } else { &self.weights[..] }, vectors.end);
        let (origin, squares) = (&self.origin[..end], &mut self.squares[..end]);
        let (total, products) =
            (&mut total[..end * V::LANES], &mut self.products[..end * weights.len()]);
        let mut hot = self.hot.as_mut().filter(|_| !IS_DEFAULT).map(|(_, hot)| &mut hot.sums[..]);
        let (rows, mut ahead) = (*rows, SequentialPrefetch::new(ahead));
        for v in vectors {
            if let Some(dtype) = whole {
                ahead.fetch::<V>(dtype);
            }
            let mut values = rows.read::<V>(v * V::LANES, whole);
            for r in 0..R {
                values[r] = values[r] - origin[v];
            }
            if let Some(sums) = &mut hot {
                for r in 0..R {
                    if hot_starts[r] > 0 {
                        let sum = &mut sums[hot_starts[r] + v * V::LANES..];
                        (V::load(sum) + values[r]).store(sum);
                    }
                }
            }
            let total = &mut total[v * V::LANES..];
            sum_of(V::load(total), &values).store(total);
            squares[v] = dot(squares[v], &values, &values);
            for (weights, product) in
                weights.iter().zip(&mut products[v * weights.len()..][..weights.len()])
            {
                let mut factors = values;
                for r in 0..R {
                    factors[r] = V::splat(weights[r]);
                }
                *product = dot(*product, &factors, &values);
            }
        }
    }

    /// Turns the sums about the origin into centred moments.
    #[inline(always)]
    fn finish(self, mut sums: DesignSums, count: usize) -> Moments {
        sums.flush_rows();
        let DesignSums { design, dims, origin, total, x_total, mut zz, mut zx, .. } = sums;
        let (fourier, dense) = (design.waves.columns(), design.dense_columns());
        for j in 0..dense {
            zx.extend(unpack(&self.products[j..], dense, dims));
        }
        for j in fourier..origin.len() {
            (0..fourier).for_each(|i| zz[j * origin.len() + i] = zz[i * origin.len() + j]);
        }
        let n = count as f64;
        let mean = |origin, total: Vec<f64>| Mean {
            origin,
            offset: total.iter().map(|t| t / n).collect(),
        };
        let z = mean(origin, total);
        let x = mean(unpack(&self.origin, 1, dims), x_total);
        let mut xx = unpack(&self.squares, 1, dims);
        xx.iter_mut().zip(&x.offset).for_each(|(sum, mean)| *sum -= n * mean * mean);
        add_outer(&mut zz, -n, &z.offset, &z.offset);
        add_outer(&mut zx, -n, &z.offset, &x.offset);
        Moments { count: count as u64, z, x, zz, zx, xx }
    }
}

/// Adds in two chains, so that the additions do not all wait for each other.
#[inline(always)]
fn sum_of<V: Vector, const R: usize>(sum: V, values: &[V; R]) -> V {
    let mut chains = [values[0], sum];
    for r in 1..R {
        chains[r % 2] = chains[r % 2] + values[r];
    }
    chains[0] + chains[1]
}

/// `sum + a·b`, in two chains like [`sum_of`].
#[inline(always)]
fn dot<V: Vector, const R: usize>(sum: V, a: &[V; R], b: &[V; R]) -> V {
    let mut chains = [a[0] * b[0], sum];
    for r in 1..R {
        chains[r % 2] = a[r].mul_add(b[r], chains[r % 2]);
    }
    chains[0] + chains[1]
}

/// The first `len` lanes of every `step`-th vector.
#[inline(always)]
fn unpack<V: Vector<Scalar = f64>>(vectors: &[V], step: usize, len: usize) -> Vec<f64> {
    let mut values = vec![0.0; len.next_multiple_of(V::LANES)];
    for (lanes, vector) in values.chunks_exact_mut(V::LANES).zip(vectors.iter().step_by(step)) {
        vector.store(lanes);
    }
    values.truncate(len);
    values
}

/// The sums that involve only the design and the per-position sums of `x`. All are in C order.
struct DesignSums<'a> {
    design: &'a Design<'a>,
    dims: usize,
    origin: Vec<f64>,
    total: Vec<f64>,
    x_total: Vec<f64>,
    /// `(columns, columns)`. The block of dense rows by Fourier columns is left out, and is filled
    /// in by symmetry at the end.
    zz: Vec<f64>,
    /// `(Fourier columns, dims)`. The dense columns' products with `x` are in [`DataSums`].
    zx: Vec<f64>,
    /// The dense columns of the rows that have not yet been multiplied into `zz`.
    rows: Vec<f64>,
    /// For each pending position, the sums of `z`. `group_x` has the sums of `x`, padded to whole
    /// vectors.
    group_z: Vec<f64>,
    group_x: Vec<f64>,
}

fn add_to(total: &mut [f64], values: &[f64]) {
    total.iter_mut().zip(values).for_each(|(total, value)| *total += value);
}

/// `sum += leftᵀ right`.
fn add_product(sum: MatMut<f64>, left: MatRef<f64>, right: MatRef<f64>) {
    matmul(sum, Accum::Add, left.transpose(), right, 1.0, Par::Seq);
}

impl<'a> DesignSums<'a> {
    fn new(design: &'a Design, first: usize, dims: usize) -> Self {
        let columns = design.columns();
        let mut origin = vec![0.0; columns];
        design.row(first, &mut origin);
        let mut zx = Vec::with_capacity(columns * dims);
        zx.resize(design.waves.columns() * dims, 0.0);
        DesignSums {
            design,
            dims,
            origin,
            total: vec![0.0; columns],
            zz: vec![0.0; columns * columns],
            zx,
            rows: Vec::new(),
            x_total: vec![0.0; dims],
            group_z: vec![0.0; POSITIONS_PER_PRODUCT * columns],
            group_x: vec![0.0; POSITIONS_PER_PRODUCT * dims.next_multiple_of(MAX_LANES)],
        }
    }

    /// Adds rows to the pending position `group`. Returns the rows' dense columns less the origin,
    /// and the position's sum of `x`, which the caller adds to.
    fn add_rows(&mut self, group: usize, rows: &[usize]) -> (&[f64], &mut [f64]) {
        let (fourier, dense) = (self.design.waves.columns(), self.design.dense_columns());
        if self.rows.len() >= ROWS_PER_PRODUCT * dense {
            self.flush_rows();
        }
        let start = self.rows.len();
        self.rows.resize(start + rows.len() * dense, 0.0);
        for (&row, columns) in rows.iter().zip(self.rows[start..].chunks_mut(dense.max(1))) {
            self.design.fill_dense(row, columns);
            for j in 0..dense {
                columns[j] -= self.origin[fourier + j];
                self.group_z[group * (fourier + dense) + fourier + j] += columns[j];
            }
        }
        (&self.rows[start..], &mut self.group_x[group * self.dims.next_multiple_of(MAX_LANES)..])
    }

    /// Multiplies the pending positions' sums into `zz` and `zx`, and clears those sums. `groups`
    /// lists each position's rows.
    fn add_groups(&mut self, groups: &[&[usize]]) {
        let (columns, fourier) = (self.origin.len(), self.design.waves.columns());
        let (count, padded) = (groups.len(), self.dims.next_multiple_of(MAX_LANES));
        let mut waves = vec![0.0; count * fourier];
        for (group, rows) in groups.iter().enumerate() {
            let waves = &mut waves[group * fourier..][..fourier];
            let sums = &mut self.group_z[group * columns..][..columns];
            self.design.waves.fill(self.design.waves.key(rows[0]), waves);
            for j in 0..fourier {
                waves[j] -= self.origin[j];
                sums[j] = waves[j] * rows.len() as f64;
            }
            add_to(&mut self.total, sums);
            add_to(&mut self.x_total, &self.group_x[group * padded..]);
        }
        let left = MatRef::from_row_major_slice(&waves, count, fourier);
        for (sum, right, width, stride) in [
            (&mut self.zz, &mut self.group_z, columns, columns),
            (&mut self.zx, &mut self.group_x, self.dims, padded),
        ] {
            let sum = MatMut::from_row_major_slice_mut(&mut sum[..fourier * width], fourier, width);
            let right = &mut right[..count * stride];
            add_product(
                sum,
                left,
                MatRef::from_row_major_slice(right, count, stride).get(.., ..width),
            );
            right.fill(0.0);
        }
    }

    fn flush_rows(&mut self) {
        let (columns, dense) = (self.origin.len(), self.design.dense_columns());
        if !self.rows.is_empty() {
            let rows = MatRef::from_row_major_slice(&self.rows, self.rows.len() / dense, dense);
            let zz = MatMut::from_row_major_slice_mut(&mut self.zz, columns, columns);
            add_product(zz.get_mut(columns - dense.., columns - dense..), rows, rows);
        }
        self.rows.clear();
    }
}
