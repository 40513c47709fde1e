//! Solves symmetric systems by LLT, falling back to LDLT and then to LBLT.
//!
//! Waiting for faer to report an error is not enough. Its LLT accepts about half of all exactly
//! singular Gram matrices, its LDLT fails only on an exact zero, and its LBLT never fails and
//! divides by zero pivots. So a factorization is accepted only after a check of its pivots and its
//! residual.

use faer::linalg::matmul::matmul;
use faer::linalg::solvers::Solve;
use faer::{Accum, Mat, MatRef, Par, Side};

use crate::runtime::error::{Error, Result};

/// The most copies of the matrix and the right-hand side that a solve holds at once.
pub(super) const COPIES: usize = 8;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Factorization {
    Llt,
    Ldlt,
    Lblt,
}

impl Factorization {
    pub fn name(self) -> &'static str {
        ["llt", "ldlt", "lblt"][self as usize]
    }
}

/// The largest multiplier that a stable 1×1 pivot may produce.
const GROWTH: f64 = 10.0;
/// Pivots this close to the largest count as tied, and the first wins. Rounding then cannot change
/// which of two equivalent columns is kept.
const TIE: f64 = 0.999;
/// Columns eliminated between two updates of the rest of the matrix.
const PANEL: usize = 64;

/// Pivots below this are rounding noise in an equilibrated matrix of this size.
pub(super) fn noise_cut(size: usize) -> f64 {
    4.0 * size.max(16) as f64 * f64::EPSILON
}

/// What elimination with diagonal pivoting learns about a matrix.
pub(super) struct Pivots {
    /// The unknowns whose pivots passed the cut, in pivot order.
    pub kept: Vec<usize>,
    positive: bool,
    /// Whether no pivot was too small for its column, and nothing large was left over.
    stable: bool,
}

/// Eliminates until no pivot is above `cut`. If the matrix is known to be `semidefinite`, negative
/// and unstable pivots can only be noise, and are not looked for.
pub(super) fn find_pivots(a: MatRef<f64>, cut: f64, semidefinite: bool) -> Pivots {
    let size = a.nrows();
    let mut found = Pivots { kept: Vec::new(), positive: true, stable: true };
    let mut rest = a.to_owned();
    let mut diagonal: Vec<f64> = (0..size).map(|i| a[(i, i)]).collect();
    let mut left: Vec<usize> = (0..size).collect();
    // The panel's columns of L D, and of L.
    let (mut columns, mut multipliers) =
        (Mat::<f64>::zeros(size, PANEL), Mat::<f64>::zeros(size, PANEL));
    loop {
        let mut width = 0;
        while width < PANEL {
            let weight = |&i: &usize| if semidefinite { diagonal[i] } else { diagonal[i].abs() };
            let largest = left.iter().map(weight).fold(0.0, f64::max);
            let is_tied = |i: &usize| weight(i) > cut && weight(i) >= TIE * largest;
            let Some(place) = left.iter().position(is_tied) else { break };
            let p = left.remove(place);
            let earlier = columns.get(.., ..width) * multipliers.get(p, ..width).transpose();
            for &i in &left {
                let entry = rest[(i, p)] - earlier[i];
                let multiplier = entry / diagonal[p];
                (columns[(i, width)], multipliers[(i, width)]) = (entry, multiplier);
                diagonal[i] -= entry * multiplier;
                found.stable &= semidefinite || multiplier.abs() <= GROWTH;
            }
            found.positive &= diagonal[p] > 0.0;
            found.kept.push(p);
            width += 1;
        }
        let (columns, multipliers) = (columns.get(.., ..width), multipliers.get(.., ..width));
        matmul(&mut rest, Accum::Add, columns, multipliers.transpose(), -1.0, Par::Seq);
        if width < PANEL {
            break;
        }
    }
    let is_noise = |&i: &usize| left.iter().all(|&j| rest[(j, i)].abs() <= GROWTH * cut);
    found.stable &= semidefinite || left.iter().all(is_noise);
    found
}

/// Whether `x` solves the system. A small backward error is not enough: dividing by a pivot that
/// is only noise gives a huge `x`, for which any residual looks small.
fn solves(a: MatRef<f64>, b: MatRef<f64>, x: MatRef<f64>) -> bool {
    let (residual, size) = (b - a * x, a.norm_max() * a.nrows() as f64);
    (0..b.ncols()).all(|k| {
        let (r, b, x) = (residual.col(k).norm_max(), b.col(k).norm_max(), x.col(k).norm_max());
        r <= 1e-10 * (size * x + b) && r <= 1e-2 * b
    }) && x.is_all_finite()
}

/// Tries each factorization in turn. The unknowns that `pivots` dropped are set to 0. Their
/// equations must still hold, unless the caller has chosen to `truncate` the system.
pub(super) fn solve_with_fallbacks(
    a: MatRef<f64>,
    b: MatRef<f64>,
    pivots: &Pivots,
    truncate: bool,
) -> Option<(Mat<f64>, Factorization)> {
    let kept = &pivots.kept;
    let kept_a = Mat::from_fn(kept.len(), kept.len(), |i, j| a[(kept[i], kept[j])]);
    let kept_b = Mat::from_fn(kept.len(), b.ncols(), |i, k| b[(kept[i], k)]);
    let expand = |kept_x: Mat<f64>| {
        let mut x = Mat::zeros(b.nrows(), b.ncols());
        (0..kept.len()).for_each(|i| x.row_mut(kept[i]).copy_from(kept_x.row(i)));
        let passes = match truncate {
            true => solves(kept_a.as_ref(), kept_b.as_ref(), kept_x.as_ref()),
            false => solves(a, b, x.as_ref()),
        };
        passes.then_some(x)
    };
    let attempt = |factorization| match factorization {
        Factorization::Llt if pivots.positive && kept.len() == a.nrows() => {
            expand(kept_a.llt(Side::Lower).ok()?.solve(&kept_b))
        }
        Factorization::Ldlt if pivots.stable => {
            expand(kept_a.ldlt(Side::Lower).ok()?.solve(&kept_b))
        }
        Factorization::Lblt if truncate => expand(solve_lblt(kept_a.as_ref(), kept_b.as_ref())),
        Factorization::Lblt => Some(solve_lblt(a, b)).filter(|x| solves(a, b, x.as_ref())),
        _ => None,
    };
    let fallbacks = [Factorization::Llt, Factorization::Ldlt, Factorization::Lblt];
    fallbacks.into_iter().find_map(|factorization| Some((attempt(factorization)?, factorization)))
}

/// Solves with faer's Bunch-Kaufman factors, skipping the blocks that are only noise.
fn solve_lblt(a: MatRef<f64>, b: MatRef<f64>) -> Mat<f64> {
    let (factors, size) = (a.lblt(Side::Lower), a.nrows());
    let (diagonal, below) = (factors.B_diag(), factors.B_subdiag());
    // faer divides a column of zeros by its zero pivot, which leaves NaN in L.
    let l = Mat::from_fn(size, size, |i, j| {
        Some(factors.L()[(i, j)]).filter(|l| l.is_finite()).unwrap_or(0.0)
    });
    let mut x = factors.P() * b;
    l.solve_unit_lower_triangular_in_place(&mut x);
    let mut i = 0;
    while i < size {
        let last = if below[i] == 0.0 { i } else { i + 1 };
        let (p, q, r) = (diagonal[i], below[i], diagonal[last]);
        let is_noise = p.abs().max(q.abs()).max(r.abs()) <= noise_cut(size);
        for k in 0..x.ncols() {
            let (u, v) = (x[(i, k)], x[(last, k)]);
            (x[(i, k)], x[(last, k)]) = match (is_noise, last == i) {
                (true, _) => (0.0, 0.0),
                (false, true) => (u / p, u / p),
                (false, false) => {
                    ((r * u - q * v) / (p * r - q * q), (p * v - q * u) / (p * r - q * q))
                }
            };
        }
        i = last + 1;
    }
    l.transpose().solve_unit_upper_triangular_in_place(&mut x);
    factors.P().inverse() * x
}

/// Powers of two that bring the largest entry of every row and column near 1 (Ruiz's iteration).
fn equilibrate(a: MatRef<f64>) -> Vec<f64> {
    let mut scales = vec![1.0; a.nrows()];
    for _ in 0..32 {
        let step = |j: usize| {
            let entries = (0..a.nrows()).map(|i| (a[(i, j)] * scales[i] * scales[j]).abs());
            let largest = entries.fold(0.0, f64::max);
            if largest > 0.0 { (-largest.log2() / 2.0).trunc().exp2() } else { 1.0 }
        };
        let steps: Vec<f64> = (0..a.nrows()).map(step).collect();
        if steps.iter().all(|&step| step == 1.0) {
            break;
        }
        scales.iter_mut().zip(steps).for_each(|(scale, step)| *scale *= step);
    }
    scales
}

/// Solves `a x = b` for a finite, symmetric `a`, by the first factorization that passes its checks.
pub fn solve_symmetric(a: MatRef<f64>, b: MatRef<f64>) -> Result<(Mat<f64>, Factorization)> {
    crate::runtime::memory::require(COPIES * a.nrows() * (a.nrows() + b.ncols()))?;
    let (size, scales) = (a.nrows(), equilibrate(a));
    let scaled = Mat::from_fn(size, size, |i, j| a[(i, j)] * scales[i] * scales[j]);
    for (i, j) in (0..size).flat_map(|i| (0..i).map(move |j| (i, j))) {
        if (scaled[(i, j)] - scaled[(j, i)]).abs() > 1e-10 {
            let (lower, upper) = (a[(i, j)], a[(j, i)]);
            return Err(Error::Invalid(format!(
                "a is not symmetric: a[{i}, {j}] is {lower:?} but a[{j}, {i}] is {upper:?}"
            )));
        }
    }
    let scale = |m: MatRef<f64>| Mat::from_fn(size, m.ncols(), |i, k| m[(i, k)] * scales[i]);
    let pivots = find_pivots(scaled.as_ref(), noise_cut(size), false);
    solve_with_fallbacks(scaled.as_ref(), scale(b).as_ref(), &pivots, false)
        .map(|(x, factorization)| (scale(x.as_ref()), factorization))
        .filter(|(x, _)| x.is_all_finite())
        .ok_or_else(|| Error::Invalid("a is singular, and a @ x = b has no solution".into()))
}

#[cfg(test)]
mod tests {
    use faer::mat;

    use super::*;

    fn factorization_used(a: Mat<f64>) -> Factorization {
        let b = &a * Mat::from_fn(a.nrows(), 2, |i, k| (1 + i + 3 * k) as f64);
        let (x, factorization) = solve_symmetric(a.as_ref(), b.as_ref()).unwrap();
        assert!((&a * x - &b).norm_max() <= 1e-12 * b.norm_max());
        factorization
    }

    #[test]
    fn each_fallback_is_reached() {
        assert_eq!(factorization_used(mat![[2.0, 1.0], [1.0, 3.0]]), Factorization::Llt);
        assert_eq!(factorization_used(mat![[2.0, 1.0], [1.0, -3.0]]), Factorization::Ldlt);
        assert_eq!(factorization_used(mat![[1.0, 1.0], [1.0, 1.0]]), Factorization::Ldlt);
        assert_eq!(factorization_used(mat![[0.0, 1.0], [1.0, 0.0]]), Factorization::Lblt);
        assert_eq!(factorization_used(mat![[1e-9, 1.0], [1.0, 1e-9]]), Factorization::Lblt);
        let singular = mat![[0.0, 0.0, 0.0], [0.0, 0.0, 1.0], [0.0, 1.0, 0.0]];
        assert_eq!(factorization_used(singular), Factorization::Lblt);
    }

    #[test]
    fn rank_is_found_across_panels() {
        let z = Mat::from_fn(150, 200, |i, j| ((i * i * 7 + j * j * j + i * j * 13) as f64).sin());
        let gram = z.transpose() * &z;
        assert_eq!(find_pivots(gram.as_ref(), 1e-8, true).kept.len(), 150);
        assert_eq!(factorization_used(gram), Factorization::Ldlt);
    }
}
