//! Solves for the coefficients from moments, and computes the residual sums of squares.

use faer::{Mat, MatRef};

use super::moments::Moments;
use super::solve::{COPIES, Factorization, Pivots, find_pivots, noise_cut, solve_with_fallbacks};
use crate::runtime::error::{Error, Result};

/// A column is dropped when the kept columns leave less than this share of its squared norm
/// unexplained.
const RANK_CUT: f64 = 1e-10;
/// The least scale of a Fourier column, as a share of its uncentred norm. A slow cosine is almost
/// exactly 1, and scaling it by its tiny centred norm would turn its rounding error into a
/// regressor.
const FOURIER_FLOOR: f64 = 1e-3;
/// After other terms have been eliminated, a column is dropped when less than this share of its
/// squared norm is left.
const ELIMINATED_CUT: f64 = 1e-12;

#[derive(Clone, Copy)]
pub struct Model<'a> {
    /// Which columns of the moments to use.
    pub columns: &'a [usize],
    /// How many leading columns of the moments are Fourier columns.
    pub fourier: usize,
    /// The value of the constant column, which is not among `columns`; 0 to fit through the origin.
    pub intercept: f64,
    pub ridge: f64,
}

pub struct Regression {
    /// `(columns of the moments, dims)`, with zeros for columns that were unused or dropped.
    pub slopes: Mat<f64>,
    /// `(dims)`: the coefficient of the constant column.
    pub intercept: Vec<f64>,
    /// The rank of the design without ridge.
    pub rank: usize,
    pub factorization: Factorization,
}

/// The means and centred sums of the normal equations. They are either some rows' moments, or what
/// remains of the moments after other terms have been eliminated, in which case `count` is not a
/// whole number.
pub(super) struct Equations<'a> {
    pub count: f64,
    pub mean_z: Vec<f64>,
    pub mean_x: Vec<f64>,
    pub zz: MatRef<'a, f64>,
    pub zx: MatRef<'a, f64>,
}

impl<'a> Equations<'a> {
    pub fn of(moments: &'a Moments) -> Self {
        let (mean_z, mean_x) = (moments.z.values(), moments.x.values());
        Equations {
            count: moments.count as f64,
            mean_z,
            mean_x,
            zz: moments.zz(),
            zx: moments.zx(),
        }
    }

    /// Eliminating a constant column `c` under ridge `λ` leaves the centred sums plus this weight
    /// times the outer product of the means. It is `n λ / (n c² + λ)`: 0 with no ridge (plain
    /// centring) and `n` with no intercept (raw sums).
    fn weight(&self, model: &Model) -> f64 {
        match (model.intercept, model.ridge) {
            (0.0, _) => self.count,
            (_, 0.0) => 0.0,
            (c, ridge) => self.count / (self.count * c * c / ridge + 1.0),
        }
    }

    fn entry(&self, weight: f64, i: usize, j: usize) -> f64 {
        self.zz[(i, j)] + weight * self.mean_z[i] * self.mean_z[j]
    }

    /// The squared norm that each of the model's columns is to be scaled by.
    fn squares(&self, model: &Model) -> Vec<f64> {
        let floor = |i: usize| match i < model.fourier {
            true => FOURIER_FLOOR.powi(2) * self.entry(self.count, i, i),
            false => 0.0,
        };
        let square =
            |&i: &usize| (self.entry(self.weight(model), i, i) + model.ridge).max(floor(i));
        model.columns.iter().map(square).collect()
    }

    /// The mean of `x - z slopes`, for each dim.
    pub fn mean_gaps(&self, slopes: MatRef<f64>) -> Vec<f64> {
        let Equations { mean_z, mean_x, .. } = self;
        let predicted = |p| (0..mean_z.len()).map(|j| mean_z[j] * slopes[(j, p)]).sum::<f64>();
        (0..mean_x.len()).map(|p| mean_x[p] - predicted(p)).collect()
    }
}

/// The normal equations with the intercept eliminated, scaled and pivoted.
pub(super) struct System<'a> {
    equations: &'a Equations<'a>,
    model: Model<'a>,
    gram: Mat<f64>,
    pub scales: Vec<f64>,
    pub pivots: Pivots,
}

impl<'a> System<'a> {
    /// Scales the equations to a unit diagonal.
    pub fn new(equations: &'a Equations, model: Model<'a>) -> Self {
        let cut = if model.ridge > 0.0 { noise_cut(model.columns.len()) } else { RANK_CUT };
        Self::scaled(equations, model, &equations.squares(&model), cut)
    }

    /// The system for the same columns, after other terms have been eliminated to give `rest`. The
    /// columns keep their original scales. Where the eliminated terms explain a column, only
    /// rounding error remains of it, which rescaling would magnify.
    pub fn after_eliminating(&self, rest: &'a Equations) -> Self {
        let (all, mut squares) =
            (self.equations.squares(&self.model), vec![0.0; self.scales.len()]);
        self.pivots.kept.iter().for_each(|&i| squares[i] = all[i]);
        Self::scaled(rest, self.model, &squares, noise_cut(squares.len()).max(ELIMINATED_CUT))
    }

    /// Scales each column by the root of its entry in `squares`, and drops the column if that is 0.
    fn scaled(equations: &'a Equations, model: Model<'a>, squares: &[f64], cut: f64) -> Self {
        let (used, weight) = (model.columns, equations.weight(&model));
        let entry = |i: usize, j: usize| equations.entry(weight, used[i], used[j]);
        let scale = |&square: &f64| if square > 0.0 { square.sqrt().recip() } else { 0.0 };
        let scales: Vec<f64> = squares.iter().map(scale).collect();
        let gram = Mat::from_fn(used.len(), used.len(), |i, j| match i == j && squares[i] > 0.0 {
            // Dividing gives exactly 1, so that ties between pivots always break the same way.
            true => (entry(i, i) + model.ridge) / squares[i],
            false => entry(i.min(j), i.max(j)) * scales[i.min(j)] * scales[i.max(j)],
        });
        let pivots = find_pivots(gram.as_ref(), cut, true);
        System { equations, model, gram, scales, pivots }
    }

    pub fn rank(&self) -> usize {
        self.pivots.kept.len() + usize::from(self.model.intercept != 0.0)
    }

    pub fn solve(&self, rank: usize) -> Result<Regression> {
        let System { equations, model, gram, scales, pivots } = self;
        let Equations { count: n, mean_z, mean_x, zx, .. } = equations;
        let (used, dims, weight) = (model.columns, mean_x.len(), equations.weight(model));
        let right = Mat::from_fn(used.len(), dims, |i, p| {
            (zx[(used[i], p)] + weight * mean_z[used[i]] * mean_x[p]) * scales[i]
        });
        let too_large =
            || Error::Invalid("x or the design is too large to solve in float64".into());
        let (solution, factorization) =
            solve_with_fallbacks(gram.as_ref(), right.as_ref(), pivots, true)
                .filter(|_| gram.is_all_finite())
                .ok_or_else(too_large)?;

        let mut slopes = Mat::zeros(mean_z.len(), dims);
        for (i, &column) in used.iter().enumerate() {
            (0..dims).for_each(|p| slopes[(column, p)] = solution[(i, p)] * scales[i]);
        }
        let c = model.intercept;
        let shrink = |gap| if c == 0.0 { 0.0 } else { gap / (c + model.ridge / (n * c)) };
        let intercept = equations.mean_gaps(slopes.as_ref()).into_iter().map(shrink).collect();
        Ok(Regression { slopes, intercept, rank, factorization })
    }
}

pub fn regress(moments: &Moments, model: &Model) -> Result<Regression> {
    moments.require_room(COPIES)?;
    let equations = Equations::of(moments);
    let plain = System::new(&equations, Model { ridge: 0.0, ..*model });
    let rank = plain.rank();
    if model.ridge > 0.0 { System::new(&equations, *model) } else { plain }.solve(rank)
}

/// The sum of squares of `x - constant - z slopes` over the rows that `moments` summarises, for
/// each dim.
pub fn residual_squares(moments: &Moments, constant: &[f64], slopes: MatRef<f64>) -> Vec<f64> {
    // A model of one block, or of low rank, leaves most slopes at 0.
    let is_used = |&j: &usize| slopes.row(j).iter().any(|&slope| slope != 0.0);
    let used: Vec<usize> = (0..moments.columns()).filter(is_used).collect();
    let (zz, zx, mean_z) = (moments.zz(), moments.zx(), moments.z.values());
    let own = Mat::from_fn(moments.dims(), used.len(), |p, j| slopes[(used[j], p)]);
    let fitted = &own * Mat::from_fn(used.len(), used.len(), |i, j| zz[(used[i], used[j])]);
    let (mut change, mut predicted) = (vec![0.0; moments.dims()], vec![0.0; moments.dims()]);
    for (j, &column) in used.iter().enumerate() {
        for (p, (slope, fitted)) in
            own.col_as_slice(j).iter().zip(fitted.col_as_slice(j)).enumerate()
        {
            change[p] += slope * (fitted - 2.0 * zx[(column, p)]);
            predicted[p] += mean_z[column] * slope;
        }
    }
    let mean_x = moments.x.values();
    let squares = |p: usize| {
        let gap = mean_x[p] - predicted[p] - constant[p];
        (moments.xx[p] + change[p]).max(0.0) + moments.count as f64 * gap.powi(2)
    };
    (0..moments.dims()).map(squares).collect()
}
