//! From moments to coefficients, and to the variance that coefficients leave.

use faer::{Mat, MatRef};

use super::moments::Moments;
use super::solve::{Factorization, find_pivots, ladder, noise_cut};
use crate::error::{Error, Result};

/// A column is dropped when the kept ones leave less than this share of its squared norm.
const RANK_CUT: f64 = 1e-10;
/// The least scale of a Fourier column, as a share of its raw norm. A slow cosine is 1 minus almost
/// nothing, and scaling by that alone would turn its rounding error into a regressor.
const FOURIER_FLOOR: f64 = 1e-3;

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
    /// Of the design itself, whatever the ridge.
    pub rank: usize,
    pub factorization: Factorization,
}

/// The normal equations with the intercept eliminated, scaled to a unit diagonal.
///
/// Eliminating a constant column `c` under ridge `λ` leaves the centred sums plus `weight` times
/// the outer product of the means, where `weight = n λ / (n c² + λ)`. That is 0 with no ridge (plain
/// centring) and `n` with no intercept (raw sums).
struct System {
    gram: Mat<f64>,
    scales: Vec<f64>,
    weight: f64,
}

impl System {
    fn new(moments: &Moments, model: &Model, ridge: f64) -> Self {
        let (n, c, used) = (moments.count as f64, model.intercept, model.columns);
        let weight = match (c, ridge) {
            (0.0, _) => n,
            (_, 0.0) => 0.0,
            _ => n / (n * c * c / ridge + 1.0),
        };
        let (zz, mean) = (moments.zz(), moments.z.values());
        let entry = |i: usize, j: usize| zz[(i, j)] + weight * mean[i] * mean[j];
        let floor = |i: usize| match i < model.fourier {
            true => FOURIER_FLOOR.powi(2) * (zz[(i, i)] + n * mean[i] * mean[i]),
            false => 0.0,
        };
        let squares: Vec<f64> = used.iter().map(|&i| (entry(i, i) + ridge).max(floor(i))).collect();
        let scale = |&square: &f64| if square > 0.0 { square.sqrt().recip() } else { 0.0 };
        let scales: Vec<f64> = squares.iter().map(scale).collect();
        let gram = Mat::from_fn(used.len(), used.len(), |i, j| match i == j && squares[i] > 0.0 {
            // Exactly 1 unless floored, so that pivot ties always break the same way.
            true => (entry(used[i], used[i]) + ridge) / squares[i],
            false => entry(used[i.min(j)], used[i.max(j)]) * scales[i.min(j)] * scales[i.max(j)],
        });
        System { gram, scales, weight }
    }
}

pub fn regress(moments: &Moments, model: &Model) -> Result<Regression> {
    let (used, dims) = (model.columns, moments.dims());
    let mut system = System::new(moments, model, 0.0);
    let mut pivots = find_pivots(system.gram.as_ref(), RANK_CUT, true);
    let rank = pivots.kept.len() + usize::from(model.intercept != 0.0);
    if model.ridge > 0.0 {
        system = System::new(moments, model, model.ridge);
        pivots = find_pivots(system.gram.as_ref(), noise_cut(used.len()), true);
    }

    let (zx, mean_z, mean_x) = (moments.zx(), moments.z.values(), moments.x.values());
    let right = Mat::from_fn(used.len(), dims, |i, p| {
        (zx[(used[i], p)] + system.weight * mean_z[used[i]] * mean_x[p]) * system.scales[i]
    });
    let (solution, factorization) = ladder(system.gram.as_ref(), right.as_ref(), &pivots, true)
        .filter(|_| system.gram.is_all_finite())
        .ok_or_else(|| Error::Invalid("x or the design is too large to solve in float64".into()))?;

    let mut slopes = Mat::zeros(moments.columns(), dims);
    for (i, &column) in used.iter().enumerate() {
        (0..dims).for_each(|p| slopes[(column, p)] = solution[(i, p)] * system.scales[i]);
    }
    let (n, c) = (moments.count as f64, model.intercept);
    let shrink = |gap| if c == 0.0 { 0.0 } else { gap / (c + model.ridge / (n * c)) };
    let intercept = mean_gaps(moments, slopes.as_ref()).into_iter().map(shrink).collect();
    Ok(Regression { slopes, intercept, rank, factorization })
}

/// The mean of `x - z slopes`, for each dim.
fn mean_gaps(moments: &Moments, slopes: MatRef<f64>) -> Vec<f64> {
    let (mean_z, mean_x) = (moments.z.values(), moments.x.values());
    let predicted = |p| (0..mean_z.len()).map(|j| mean_z[j] * slopes[(j, p)]).sum::<f64>();
    (0..mean_x.len()).map(|p| mean_x[p] - predicted(p)).collect()
}

/// The sum of squares of `x - constant - z slopes` over the rows behind `moments`, for each dim.
pub fn residual_squares(moments: &Moments, constant: &[f64], slopes: MatRef<f64>) -> Vec<f64> {
    let (zx, fitted, gaps) = (moments.zx(), moments.zz() * slopes, mean_gaps(moments, slopes));
    let squares = |p: usize| {
        let change = |j| slopes[(j, p)] * (fitted[(j, p)] - 2.0 * zx[(j, p)]);
        let centred = moments.xx[p] + (0..moments.columns()).map(change).sum::<f64>();
        centred.max(0.0) + moments.count as f64 * (gaps[p] - constant[p]).powi(2)
    };
    (0..moments.dims()).map(squares).collect()
}
