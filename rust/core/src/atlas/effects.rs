//! Least squares on a design, jointly with a shrunken vector (an "effect") for each of many groups
//! of rows.
//!
//! One-hot columns for the groups would make the normal equations as large as a vocabulary. But the
//! groups' block of the equations is diagonal, so it can be eliminated in closed form. A group of
//! `n` rows whose residuals sum to `R` has the effect `R / (n + λ)`, and so keeps the share
//! `ρ = λ / (n + λ)` of its mean residual. Let `M` be the linear operator that scales each group's
//! mean by its `ρ`. The slopes then minimise `rᵀ M r` over the residuals `r`. That is a regression
//! on moments in which each group's mean is discounted, and the usual solver handles it.

use faer::linalg::matmul::matmul;
use faer::linalg::solvers::Solve;
use faer::{Accum, Mat, MatMut, MatRef, Par};

use super::aligned::LINE;
use super::groups::{GroupSums, Sums};
use super::moments::{Mean, Moments};
use super::regress::{Equations, Model, Regression, System, residual_squares};
use super::solve::COPIES;
use crate::runtime::error::{Error, Result};
use crate::runtime::memory;
use crate::runtime::pool::Workers;
use crate::simd::{Kernel, Simd, prefetch};

/// The effects that one matrix product takes: few enough that their sums stay in cache.
const EFFECTS_PER_PRODUCT: usize = 32;

pub struct Effects<'a> {
    pub sums: &'a GroupSums,
    pub count: usize,
    /// Effect `i` covers the rows of group `i + layer * count` of `sums`, for each `layer` listed
    /// here.
    pub layers: &'a [usize],
    /// For each column of the design that is constant within every effect's rows, the column's
    /// value for each effect. The columns that are `None` here are the columns of `sums`, in order.
    pub constants: Vec<Option<&'a [f64]>>,
    /// The ridge penalty `λ` on the effects, which is above 0.
    pub shrinkage: f64,
}

pub struct JointFit {
    pub regression: Regression,
    /// For each dim, the residual sum of squares. `left_by_effects` is the same for a model of only
    /// the intercept and the effects.
    pub left: Vec<f64>,
    pub left_by_effects: Vec<f64>,
    /// The expected residual sum of squares if `x` were noise of variance 1, without ridge: the
    /// residual degrees of freedom.
    pub noise_left: f64,
}

/// Fits `model`, which has an intercept of 1, and writes the `(count, dims)` effects to `table`.
pub fn regress_jointly(
    workers: &Workers,
    moments: &Moments,
    model: &Model,
    effects: &Effects,
    table: &mut [f64],
) -> Result<JointFit> {
    let (columns, dims) = (moments.columns(), moments.dims());
    let size = (effects.count / 64)
        .max(8 * columns)
        .max(EFFECTS_PER_PRODUCT)
        .next_multiple_of(EFFECTS_PER_PRODUCT);
    let work = effects.count * (dims + 3 * columns) * (2 + columns / 4);
    let (tasks, copy) = (effects.count.div_ceil(size), Moments::size(columns, dims));
    let per_task = 3 * copy + EFFECTS_PER_PRODUCT * (dims + 4 * columns);
    let running = workers.threads_for(work).min(tasks);
    let indices = effects.count * effects.layers.len() * size_of::<Option<Sums>>() / 8;
    memory::require(COPIES * copy + (running + 1) * per_task + 2 * tasks * dims + indices)?;
    let groups = Centred::new(moments, effects);
    let mut total = Discounts::new(columns, dims);
    workers.reduce(
        tasks,
        work,
        |task, _| Ok(workers.isa.run(Discount { groups: &groups, start: task * size, size })),
        |_, part| total.add(&part),
    )?;

    let (count, sum_z, zz) = total.gram(moments, 0, groups.rest);
    let sum_x = total.zx.row(columns).transpose();
    let zz = zz - &sum_z * sum_z.transpose() / count;
    let zx = moments.zx() - total.zx.get(..columns, ..) - &sum_z * sum_x.transpose() / count;
    let plain = Equations::of(moments);
    let rest = Equations {
        count,
        mean_z: (0..columns).map(|j| plain.mean_z[j] + sum_z[j] / count).collect(),
        mean_x: (0..dims).map(|p| plain.mean_x[p] + sum_x[p] / count).collect(),
        zz: zz.as_ref(),
        zx: zx.as_ref(),
    };
    let exact = System::new(&plain, Model { ridge: 0.0, ..*model });
    let noise_left = total.noise_left(moments, groups.rest, &exact.after_eliminating(&rest));
    let solve = |model| System::new(&plain, model).after_eliminating(&rest).solve(exact.rank());
    let (regression, alone) = (solve(*model)?, solve(Model { columns: &[], ..*model })?);

    let offsets = [&regression, &alone].map(|fit| {
        let gaps = plain.mean_gaps(fit.slopes.as_ref());
        gaps.iter().zip(&fit.intercept).map(|(gap, constant)| gap - constant).collect::<Vec<_>>()
    });
    let mut taken = vec![vec![0.0; 2 * dims]; tasks];
    let tasks = table.chunks_mut(size * dims).zip(&mut taken);
    workers.for_each_mut(tasks, work, |task, (table, taken)| {
        let (slopes, start) = (regression.slopes.as_ref(), task * size);
        workers.isa.run(Fill { groups: &groups, start, slopes, offsets: &offsets, table, taken });
        Ok(())
    })?;
    let left = |fit: &Regression, first: usize| -> Result<Vec<f64>> {
        let mut squares = residual_squares(moments, &fit.intercept, fit.slopes.as_ref());
        for (p, left) in squares.iter_mut().enumerate() {
            *left -= taken.iter().map(|part| part[first + p]).sum::<f64>();
        }
        match squares.iter().all(|left| left.is_finite()) {
            true => Ok(squares.iter().map(|left| left.max(0.0)).collect()),
            false => Err(Error::Invalid(
                "x is too large, or token_shrinkage too small, to solve in float64".into(),
            )),
        }
    };
    let (left, left_by_effects) = (left(&regression, 0)?, left(&alone, dims)?);
    Ok(JointFit { regression, left, left_by_effects, noise_left })
}

/// Each effect's sums, centred on the means of all rows.
struct Centred<'a> {
    effects: &'a Effects<'a>,
    /// `(effects, layers)`: each group's sums, if the group has rows.
    sums: Vec<Option<Sums<'a>>>,
    /// The columns' means, less the origin of the sums. The origin of a constant column is 0.
    mean_z: Vec<f64>,
    mean_x: Vec<f64>,
    /// The number of rows that have no effect.
    rest: f64,
}

/// The shrinkage factors of an effect that has `n` rows.
#[derive(Clone, Copy, Default)]
struct Weights {
    n: f64,
    /// `1 / (n + λ)`. `kept` is `ρ`. Both are 0 for an effect with no rows.
    inverse: f64,
    kept: f64,
}

impl Weights {
    /// `(1 - ρ^p) / n` and `ρ^p`, for `p` from 1 to 3.
    fn powers(self) -> [(f64, f64); 3] {
        let Weights { inverse: w, kept: r, .. } = self;
        [(w, r), (w * (1.0 + r), r * r), (w * (1.0 + r + r * r), r * r * r)]
    }
}

impl<'a> Centred<'a> {
    fn new(moments: &Moments, effects: &'a Effects) -> Self {
        let Effects { count, layers, .. } = *effects;
        let mut sums = vec![None; count * layers.len()];
        for (group, own) in effects.sums.iter() {
            if let Some(place) = layers.iter().position(|&layer| layer == group / count) {
                sums[group % count * layers.len() + place] = Some(own);
            }
        }
        let about = |mean: &Mean, origin: &[f64]| -> Vec<f64> {
            (0..origin.len()).map(|i| (mean.origin[i] - origin[i]) + mean.offset[i]).collect()
        };
        let origin = effects.sums.origin();
        let mut summed = origin.z.iter().copied();
        let origin_of =
            |constant: &Option<_>| constant.map_or_else(|| summed.next(), |_| Some(0.0));
        let origin_z: Vec<f64> = effects.constants.iter().map_while(origin_of).collect();
        assert_eq!(origin_z.len(), moments.columns());
        let rest = moments.count - sums.iter().flatten().map(|sums| sums.count).sum::<u64>();
        let (mean_z, mean_x) = (about(&moments.z, &origin_z), about(&moments.x, origin.x));
        Centred { effects, sums, mean_z, mean_x, rest: rest as f64 }
    }

    /// Writes an effect's centred sums to `z` and `x`, and returns the effect's weights.
    #[inline(always)]
    fn read(&self, effect: usize, z: &mut [f64], x: &mut [f64]) -> Weights {
        let Effects { layers, constants, shrinkage, .. } = self.effects;
        let layers = layers.len();
        let parts = self.sums[effect * layers..][..layers].iter().flatten();
        let n = parts.clone().map(|part| part.count).sum::<u64>() as f64;
        let mut summed = 0;
        for ((sum, mean), constant) in z.iter_mut().zip(&self.mean_z).zip(constants) {
            *sum = match constant {
                Some(values) => n * (values[effect] - mean),
                None => {
                    summed += 1;
                    parts.clone().map(|part| part.z[summed - 1]).sum::<f64>() - n * mean
                }
            };
        }
        let mut parts = parts;
        let Some(first) = parts.next() else {
            x.fill(0.0);
            return Weights::default();
        };
        // The groups' sums are scattered in memory, so the hardware prefetcher cannot predict the
        // next.
        let next = self.sums.get((effect + 1) * layers).copied().flatten().unwrap_or(*first).x;
        let lines = x.chunks_mut(LINE).zip(first.x.chunks(LINE)).zip(self.mean_x.chunks(LINE));
        for (line, ((sums, own), means)) in lines.enumerate() {
            prefetch(next.as_ptr().wrapping_add(line * LINE).cast());
            let centre = |((sum, own), mean): ((&mut f64, &f64), &f64)| *sum = own - n * mean;
            match <&mut [f64; LINE]>::try_from(&mut *sums) {
                Ok(sums) => sums.iter_mut().zip(&own[..LINE]).zip(&means[..LINE]).for_each(centre),
                Err(_) => sums.iter_mut().zip(own).zip(means).for_each(centre),
            }
        }
        for part in parts {
            x.iter_mut().zip(part.x).for_each(|(sum, more)| *sum += more);
        }
        Weights { n, inverse: (n + shrinkage).recip(), kept: shrinkage / (n + shrinkage) }
    }
}

/// How weighting by `M`, `M²` and `M³` changes the sums of products of `1`, the centred columns and
/// `x`. The fit needs only `M`, and [`Discounts::noise_left`] needs all three.
struct Discounts {
    /// `(columns + 1, dims)`: what `M` takes from each column's products with `x`. The last row is
    /// the sum of `M x`.
    zx: Mat<f64>,
    /// Like `zx` with the columns in place of `x`, for each power of `M`.
    zz: [Mat<f64>; 3],
    /// For each power `p`, the sum of `n ρ^p` over the effects. `trace_loss` is `N - tr M²`, for
    /// `N` rows.
    counts: [f64; 3],
    trace_loss: f64,
}

impl Discounts {
    fn new(columns: usize, dims: usize) -> Self {
        let zz = [(); 3].map(|()| Mat::zeros(columns + 1, columns));
        Discounts { zx: Mat::zeros(columns + 1, dims), zz, counts: [0.0; 3], trace_loss: 0.0 }
    }

    fn add(&mut self, other: &Self) {
        self.zx += &other.zx;
        for p in 0..3 {
            self.zz[p] += &other.zz[p];
            self.counts[p] += other.counts[p];
        }
        self.trace_loss += other.trace_loss;
    }

    /// `1ᵀ A 1`, `Zᵀ A 1` and `Zᵀ A Z`, where `A` is `M` to the power `p + 1`.
    fn gram(&self, moments: &Moments, p: usize, rest: f64) -> (f64, faer::Col<f64>, Mat<f64>) {
        let (lost, columns) = (&self.zz[p], moments.columns());
        let sum = lost.row(columns).transpose().to_owned();
        (rest + self.counts[p], sum, moments.zz() - lost.get(..columns, ..))
    }

    /// Returns `tr R²`, where the residual is `R x` with `R = M - M Z G⁻¹ Zᵀ M` and `G = Zᵀ M Z`.
    fn noise_left(&self, moments: &Moments, rest: f64, system: &System) -> f64 {
        let (kept, first_scale) = (&system.pivots.kept, (rest + self.counts[0]).sqrt().recip());
        let [one, two, three] = [0, 1, 2].map(|p| {
            let (count, sum, zz) = self.gram(moments, p, rest);
            let scale = |i: usize| kept.get(i).map_or(first_scale, |&j| system.scales[j]);
            Mat::from_fn(kept.len() + 1, kept.len() + 1, |i, j| {
                let entry = match (kept.get(i), kept.get(j)) {
                    (Some(&i), Some(&j)) => zz[(i, j)],
                    (Some(&i), None) | (None, Some(&i)) => sum[i],
                    (None, None) => count,
                };
                entry * scale(i) * scale(j)
            })
        });
        let factors = one.partial_piv_lu();
        let (two, three) = (factors.solve(two), factors.solve(three));
        let term = |i: usize| two.row(i) * two.col(i) - 2.0 * three[(i, i)];
        let left = moments.count as f64 - self.trace_loss + (0..=kept.len()).map(term).sum::<f64>();
        left.max(0.0)
    }
}

/// A task that computes the [`Discounts`] of `size` effects from `start` on.
struct Discount<'a> {
    groups: &'a Centred<'a>,
    start: usize,
    size: usize,
}

impl Kernel for Discount<'_> {
    type Output = Discounts;

    #[inline(always)]
    fn run<S: Simd>(self) -> Discounts {
        let Discount { groups, start, size } = self;
        let (columns, dims) = (groups.mean_z.len(), groups.mean_x.len());
        let (end, mut found) =
            (groups.effects.count.min(start + size), Discounts::new(columns, dims));
        let (mut z, mut x) =
            (vec![0.0; EFFECTS_PER_PRODUCT * columns], vec![0.0; EFFECTS_PER_PRODUCT * dims]);
        let mut weighted = [(); 3].map(|()| Mat::zeros(columns + 1, EFFECTS_PER_PRODUCT));
        let mut xz = Mat::zeros(dims, columns + 1);
        for first in (start..end).step_by(EFFECTS_PER_PRODUCT) {
            let len = EFFECTS_PER_PRODUCT.min(end - first);
            for i in 0..len {
                let z = &mut z[i * columns..][..columns];
                let weights = groups.read(first + i, z, &mut x[i * dims..][..dims]);
                for (p, (lost, kept)) in weights.powers().into_iter().enumerate() {
                    let column = weighted[p].col_as_slice_mut(i);
                    column.iter_mut().zip(&*z).for_each(|(to, sum)| *to = lost * sum);
                    // Centred sums add up to 0 over all rows. So if every row has an effect, the
                    // sum under `M` is both what is kept and minus what is lost. Summing what is
                    // kept stays exact as `λ` nears 0.
                    column[columns] = if groups.rest == 0.0 { kept } else { -lost * weights.n };
                    found.counts[p] += weights.n * kept;
                }
                found.trace_loss += weights.n * weights.powers()[1].0;
            }
            let z = MatRef::from_row_major_slice(&z[..len * columns], len, columns);
            let x = MatRef::from_column_major_slice(&x[..len * dims], dims, len);
            matmul(&mut xz, Accum::Add, x, weighted[0].get(.., ..len).transpose(), 1.0, Par::Seq);
            for (sum, weighted) in found.zz.iter_mut().zip(&weighted) {
                matmul(sum, Accum::Add, weighted.get(.., ..len), z, 1.0, Par::Seq);
            }
        }
        found.zx.copy_from(xz.transpose());
        found
    }
}

/// A task that writes the effects from `start` on to `table`.
struct Fill<'a> {
    groups: &'a Centred<'a>,
    start: usize,
    slopes: MatRef<'a, f64>,
    /// The mean residual before the effects are fitted: for the whole model, and for the intercept
    /// alone.
    offsets: &'a [Vec<f64>; 2],
    table: &'a mut [f64],
    /// `(2, dims)`: the sum of squares that the effects remove, for each of the models in
    /// `offsets`.
    taken: &'a mut [f64],
}

impl Kernel for Fill<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self) {
        let Fill { groups, start, slopes, offsets: [offset, offset_alone], table, taken } = self;
        let (columns, dims) = slopes.shape();
        let (taken, taken_alone) = taken.split_at_mut(dims);
        let (mut z, mut weights) =
            (vec![0.0; EFFECTS_PER_PRODUCT * columns], [Weights::default(); EFFECTS_PER_PRODUCT]);
        let slopes = slopes.transpose().to_owned();
        for (product, table) in table.chunks_mut(EFFECTS_PER_PRODUCT * dims).enumerate() {
            let len = table.len() / dims;
            for (i, x) in table.chunks_exact_mut(dims).enumerate() {
                weights[i] = groups.read(
                    start + product * EFFECTS_PER_PRODUCT + i,
                    &mut z[i * columns..][..columns],
                    x,
                );
                let (n, lost) = (weights[i].n, weights[i].powers()[1].0);
                for ((taken, sum), offset) in taken_alone.iter_mut().zip(&*x).zip(offset_alone) {
                    *taken += lost * (sum + n * offset) * (sum + n * offset);
                }
            }
            let z = MatRef::from_column_major_slice(&z[..len * columns], columns, len);
            let residuals = MatMut::from_column_major_slice_mut(table, dims, len);
            matmul(residuals, Accum::Add, &slopes, z, -1.0, Par::Seq);
            for (row, weights) in table.chunks_exact_mut(dims).zip(weights) {
                let lost = weights.powers()[1].0;
                for ((taken, value), offset) in taken.iter_mut().zip(row).zip(offset) {
                    let sum = *value + weights.n * offset;
                    *taken += lost * sum * sum;
                    *value = sum * weights.inverse;
                }
            }
        }
    }
}
