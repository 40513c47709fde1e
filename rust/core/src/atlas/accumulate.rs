//! The one pass over the activations that a fit makes.
//!
//! Rows are visited in order of position. Those of one position are summed first and multiplied by
//! their Fourier columns once, so neither the number of harmonics nor the order of rows matters
//! much. Values widen to `f64` in registers, shifted by the task's first row.

use faer::linalg::matmul::matmul;
use faer::{Accum, MatMut, MatRef, Par};

use super::design::{Design, sorted_by};
use super::moments::{Mean, Moments, add_outer};
use crate::array::View;
use crate::error::{Error, Result};
use crate::pool::{Stop, Workers};
use crate::simd::{Kernel, Simd, Vector};

/// Rows sorted at a time. This bounds the index memory, and how far reads jump within a file.
const SLAB: usize = 1 << 18;
/// Rows read side by side: each running sum is loaded and stored once for all of them.
const TOGETHER: usize = 8;
/// Positions, and rows of dense columns, collected for each matrix product.
const GROUP_TILE: usize = 32;
const ROW_TILE: usize = 256;

/// The moments of some `rows` of `x`, which is `(sequences, length, dims)`.
pub fn accumulate(workers: &Workers, x: &View, design: &Design, rows: &[usize]) -> Result<Moments> {
    let mut total = None::<Moments>;
    for slab in rows.chunks(SLAB) {
        let sorted = sorted_by(slab, |row| design.key(row));
        // Tasks depend on the shape alone, so the sums do not depend on the thread count.
        let size = (slab.len() / 32).max(256).max(8 * design.columns());
        let tasks: Vec<&[usize]> = sorted.chunks(size.next_multiple_of(TOGETHER)).collect();
        workers.reduce(
            tasks.len(),
            slab.len() * (x.shape()[2] + design.columns()) * (1 + design.dense_columns() / 4),
            |index, stop| workers.isa.run(Task { x, design, rows: tasks[index], stop }),
            |_, part| match &mut total {
                Some(total) => total.merge(&part),
                None => total = Some(part),
            },
        )?;
        if !total.as_ref().is_some_and(Moments::is_finite) {
            let too_large = format!(
                "x or {} is too large: a sum of squares overflows float64",
                if design.covariates.is_some() { design.covariates_name } else { "the design" }
            );
            let fault = slab.iter().find_map(|&row| design.find_fault(x, row));
            return Err(fault.unwrap_or(Error::Invalid(too_large)));
        }
    }
    total.ok_or_else(|| Error::Invalid("x has no rows to fit".into()))
}

struct Task<'a> {
    x: &'a View<'a>,
    design: &'a Design<'a>,
    rows: &'a [usize],
    stop: &'a Stop<'a>,
}

impl Kernel for Task<'_> {
    type Output = Result<Moments>;

    #[inline(always)]
    fn run<S: Simd>(self) -> Result<Moments> {
        let Task { x, design, rows, stop } = self;
        let mut data = DataSums::<S::F64>::new(x, rows[0], design.dense_columns());
        let mut sums = DesignSums::new(design, rows[0], x.shape()[2]);
        let mut next = 0;
        for group in rows.chunk_by(|&a, &b| design.key(a) == design.key(b)) {
            for some in group.chunks(TOGETHER) {
                if next % 64 < some.len() {
                    stop.check()?;
                }
                next += some.len();
                let (weights, ahead) = (sums.add_rows(some), &rows[next.min(rows.len() - 1)..]);
                match some.len() {
                    1 => data.add::<1>(x, some, weights, ahead),
                    2..=4 => data.add::<4>(x, some, weights, ahead),
                    _ => data.add::<TOGETHER>(x, some, weights, ahead),
                }
            }
            data.take_group(sums.add_group(design.key(group[0]), group.len()));
        }
        Ok(data.finish(sums, rows.len()))
    }
}

/// The sums that involve every element of `x`, by vector of dims.
struct DataSums<V> {
    origin: Vec<V>,
    total: Vec<V>,
    /// The sum over the current position's rows.
    group: Vec<V>,
    squares: Vec<V>,
    /// `(vectors, dense columns)`.
    products: Vec<V>,
    weights: Vec<[f64; TOGETHER]>,
}

impl<V: Vector<Scalar = f64>> DataSums<V> {
    #[inline(always)]
    fn new(x: &View, first: usize, dense: usize) -> Self {
        let zeros = vec![V::zero(); x.shape()[2].div_ceil(V::LANES)];
        let (mut origin, first) = (zeros.clone(), x.rows::<1>(&[first]));
        for v in 0..origin.len() {
            [origin[v]] = first.read(v * V::LANES);
        }
        DataSums {
            products: vec![V::zero(); zeros.len() * dense],
            weights: vec![[0.0; TOGETHER]; dense],
            origin,
            total: zeros.clone(),
            group: zeros.clone(),
            squares: zeros,
        }
    }

    /// Adds up to `R` rows, whose dense columns are the rows of `dense`.
    #[inline(always)]
    fn add<const R: usize>(&mut self, x: &View, rows: &[usize], dense: &[f64], ahead: &[usize]) {
        let (count, columns) = (rows.len(), self.weights.len());
        for (j, weights) in self.weights.iter_mut().enumerate() {
            (0..count).for_each(|r| weights[r] = dense[r * columns + j]);
        }
        let (rows, ahead) = (x.rows::<R>(rows), x.rows::<R>(ahead));
        let sums = self.origin.iter().zip(&mut self.group).zip(&mut self.squares);
        for (v, ((origin, group), squares)) in sums.enumerate() {
            ahead.prefetch(v * V::LANES);
            let mut values = rows.read::<V>(v * V::LANES);
            for r in 0..R {
                values[r] = values[r] - *origin;
            }
            if count < R {
                for r in 0..R {
                    values[r] = if r < count { values[r] } else { V::zero() };
                }
            }
            let (mut sum, mut square) = (*group, *squares);
            for value in values {
                (sum, square) = (sum + value, value.mul_add(value, square));
            }
            (*group, *squares) = (sum, square);
            for (product, weights) in self.products[v * columns..].iter_mut().zip(&self.weights) {
                let mut sum = *product;
                for r in 0..R {
                    sum = V::splat(weights[r]).mul_add(values[r], sum);
                }
                *product = sum;
            }
        }
    }

    /// Moves the current position's sum to `to`, which may be overwritten past its dims.
    #[inline(always)]
    fn take_group(&mut self, to: &mut [f64]) {
        for v in 0..self.group.len() {
            self.group[v].store(&mut to[v * V::LANES..]);
            (self.total[v], self.group[v]) = (self.total[v] + self.group[v], V::zero());
        }
    }

    /// Centres the shifted sums.
    #[inline(always)]
    fn finish(self, mut sums: DesignSums, count: usize) -> Moments {
        sums.flush_groups();
        sums.flush_rows();
        let DesignSums { design, dims, origin, total, mut zz, mut zx, .. } = sums;
        let (fourier, dense) = (design.fourier_columns(), design.dense_columns());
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
        let x = mean(unpack(&self.origin, 1, dims), unpack(&self.total, 1, dims));
        let mut xx = unpack(&self.squares, 1, dims);
        xx.iter_mut().zip(&x.offset).for_each(|(sum, mean)| *sum -= n * mean * mean);
        add_outer(&mut zz, -n, &z.offset, &z.offset);
        add_outer(&mut zx, -n, &z.offset, &x.offset);
        Moments { count: count as u64, z, x, zz, zx, xx }
    }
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
    /// Lacks the block of dense rows and Fourier columns.
    zz: Vec<f64>,
    /// Only the Fourier rows.
    zx: Vec<f64>,
    /// Waiting rows: their dense columns.
    rows: Vec<f64>,
    /// The current position's sum of each column.
    group: Vec<f64>,
    /// Waiting positions: their Fourier columns, and their sums of `z` and of `x`.
    fourier: Vec<f64>,
    group_z: Vec<f64>,
    group_x: Vec<f64>,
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
        zx.resize(design.fourier_columns() * dims, 0.0);
        DesignSums {
            design,
            dims,
            origin,
            total: vec![0.0; columns],
            zz: vec![0.0; columns * columns],
            zx,
            rows: Vec::new(),
            group: vec![0.0; columns],
            fourier: Vec::new(),
            group_z: Vec::new(),
            group_x: vec![0.0; GROUP_TILE * dims + crate::simd::MAX_LANES],
        }
    }

    /// Adds rows to the current position, and gives their shifted dense columns.
    fn add_rows(&mut self, rows: &[usize]) -> &[f64] {
        let (fourier, dense) = (self.design.fourier_columns(), self.design.dense_columns());
        if self.rows.len() >= ROW_TILE * dense {
            self.flush_rows();
        }
        let start = self.rows.len();
        self.rows.resize(start + rows.len() * dense, 0.0);
        for (&row, columns) in rows.iter().zip(self.rows[start..].chunks_mut(dense.max(1))) {
            self.design.dense(row, columns);
            for j in 0..dense {
                columns[j] -= self.origin[fourier + j];
                self.group[fourier + j] += columns[j];
            }
        }
        &self.rows[start..]
    }

    /// Ends the current position, and gives the place for its sum of `x`.
    fn add_group(&mut self, key: i64, count: usize) -> &mut [f64] {
        let fourier = self.design.fourier_columns();
        if self.fourier.len() >= GROUP_TILE * fourier {
            self.flush_groups();
        }
        let waiting = self.fourier.len() / fourier.max(1);
        self.design.fourier(key, &mut self.group[..fourier]);
        for j in 0..fourier {
            let shifted = self.group[j] - self.origin[j];
            self.fourier.push(shifted);
            self.group[j] = shifted * count as f64;
        }
        self.total.iter_mut().zip(&self.group).for_each(|(total, sum)| *total += sum);
        self.group_z.extend(&self.group);
        self.group.fill(0.0);
        &mut self.group_x[waiting * self.dims..]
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

    fn flush_groups(&mut self) {
        let (columns, fourier) = (self.origin.len(), self.design.fourier_columns());
        if !self.fourier.is_empty() {
            let groups = self.fourier.len() / fourier;
            let left = MatRef::from_row_major_slice(&self.fourier, groups, fourier);
            let pairs =
                [(&mut self.zz, &self.group_z, columns), (&mut self.zx, &self.group_x, self.dims)];
            for (sum, right, width) in pairs {
                let sum =
                    MatMut::from_row_major_slice_mut(&mut sum[..fourier * width], fourier, width);
                let right = MatRef::from_row_major_slice(&right[..groups * width], groups, width);
                add_product(sum, left, right);
            }
        }
        self.fourier.clear();
        self.group_z.clear();
    }
}
