//! One head over one span: the head's inputs and decays, its y, and its next state.
//!
//! A decay over several steps is computed as the product of the single steps' decays. The usual exp
//! of a difference of cumulative sums loses its digits after one large step.

use std::f64::consts::LOG2_E;

use super::span::Group;
use super::{Block, SPAN, Ssd};
use crate::array::{Accumulate, Matrix, Prefetcher, ProductShape, Structure, View};
use crate::ops::common::Span;
use crate::simd::{DType, Real, Vector, math};

/// One value for each step of a span.
pub type PerStep<T> = [T; SPAN];

pub struct Head<V: Vector> {
    n: usize,
    head_dim: usize,
    /// `(steps, head_dim)`, as is `drive`, which is `dt x`.
    pub x: Matrix<V>,
    pub drive: Matrix<V>,
    pub d: Vec<V>,
    pub dt: PerStep<V::Scalar>,
    /// The derivative of dt, after its softplus and clamp, with respect to the given dt.
    pub slope: PerStep<V::Scalar>,
    decays: PerStep<V::Scalar>,
    /// The decay from before the span through each step. `to_end` is the decay from after each step
    /// to the span's end.
    pub from_start: PerStep<V::Scalar>,
    pub to_end: PerStep<V::Scalar>,
    /// The decay over the whole span.
    pub overall: f64,
    /// The decay from step `s` to step `t`, in row `t` and column `s`, for `s ≤ t`.
    pub decay_matrix: Matrix<V>,
    /// `decay_matrix` times [`Group::scores`], element by element.
    pub decayed_scores: Matrix<V>,
}

/// Smaller decays count as 0, so that their products with the inputs are not denormal.
#[inline(always)]
fn negligible<V: Vector>() -> f64 {
    if V::Scalar::DTYPE == DType::F32 { 1e-30 } else { 1e-290 }
}

#[inline(always)]
fn flush<V: Vector>(decay: f64) -> f64 {
    if decay < negligible::<V>() { 0.0 } else { decay }
}

/// The step of each lane, in vector number `column` of a row that has one value for each step.
#[inline(always)]
pub fn steps_at<V: Vector>(column: usize) -> V {
    V::indices() + V::constant((column * V::LANES) as f64)
}

#[inline(always)]
pub fn scale_rows<V: Vector>(matrix: &mut Matrix<V>, factors: &[V::Scalar]) {
    for (row, &factor) in factors.iter().enumerate() {
        for vector in &mut matrix[row] {
            *vector = *vector * V::splat(factor);
        }
    }
}

/// Loads each of the block's heads from a `(batch, heads, head_dim, n)` array, transposed to
/// `(n, head_dim)`. The states are zeros if `from` is `None`.
#[inline(always)]
pub fn load_states<V: Vector>(ssd: &Ssd, block: &Block, from: Option<View>) -> Vec<Matrix<V>> {
    let mut states = vec![Matrix::zeros(ssd.n(), ssd.head_dim()); block.heads.len()];
    if let Some(from) = from {
        for (state, head) in states.iter_mut().zip(block.heads.clone()) {
            from.at(0, block.sequence).at(0, head).transposed().load_rows(0, state, 0..ssd.n());
        }
    }
    states
}

impl<V: Vector> Head<V> {
    #[inline(always)]
    pub fn new(ssd: &Ssd) -> Self {
        let (n, head_dim, zeros) = (ssd.n(), ssd.head_dim(), Default::default());
        Head {
            n,
            head_dim,
            x: Matrix::zeros(SPAN, head_dim),
            drive: Matrix::zeros(SPAN, head_dim),
            d: vec![V::zero(); head_dim.div_ceil(V::LANES)],
            dt: zeros,
            slope: zeros,
            decays: zeros,
            from_start: zeros,
            to_end: zeros,
            overall: 1.0,
            decay_matrix: Matrix::zeros(SPAN, SPAN),
            decayed_scores: Matrix::zeros(SPAN, SPAN),
        }
    }

    #[inline(always)]
    pub fn load(&mut self, ssd: &Ssd, block: &Block, span: &Span, head: usize) {
        self.load_steps(ssd, block, span, head);
        span.load(ssd.x.at(2, head).at(0, block.sequence), &mut self.x);
        for t in 0..span.count {
            for (drive, &x) in self.drive[t].iter_mut().zip(&self.x[t]) {
                *drive = x * V::splat(self.dt[t]);
            }
        }
        if let Some(d) = ssd.d {
            d.load_row(head, &mut self.d);
        }
    }

    #[inline(always)]
    fn load_steps(&mut self, ssd: &Ssd, block: &Block, span: &Span, head: usize) {
        let (given, a) = (ssd.dt.at(0, block.sequence), ssd.a.get(head, 0));
        let bias = ssd.dt_bias.map_or(0.0, |bias| bias.get(head, 0));
        self.dt = Default::default();
        for (t, step) in span.steps().enumerate() {
            self.dt[t] = Real::from_f64(given.get(step, head) + bias);
        }
        let (low, high) = (V::constant(ssd.dt_min), V::constant(ssd.dt_max));
        for t in (0..span.count).step_by(V::LANES) {
            let (mut dt, mut slope) = (V::load(&self.dt[t..]), V::constant(1.0));
            if ssd.dt_softplus {
                ([dt], [slope]) = math::softplus_all([dt]);
            }
            dt.if_below(low, V::zero(), high.if_below(dt, V::zero(), slope))
                .store(&mut self.slope[t..]);
            dt = dt.if_below(low, low, high.if_below(dt, high, dt));
            dt.store(&mut self.dt[t..]);
            math::exp2(dt * V::constant(a * LOG2_E)).store(&mut self.decays[t..]);
        }
        let (mut from_start, mut to_end, mut elapsed) = (1.0, 1.0, 0.0);
        for (t, back) in (0..span.count).zip((0..span.count).rev()) {
            from_start *= self.decays[t].to_f64();
            self.from_start[t] = Real::from_f64(flush::<V>(from_start));
            self.to_end[back] = Real::from_f64(flush::<V>(to_end));
            to_end *= self.decays[back].to_f64();
            elapsed += self.dt[t].to_f64();
        }
        // An error in the overall decay would compound over the whole sequence, so it is computed
        // in `f64`.
        self.overall = flush::<V>((elapsed * a).exp());
    }

    /// Finds `decay_matrix` and `decayed_scores`.
    #[inline(always)]
    pub fn decay_scores(&mut self, group: &Group<V>, span: &Span) {
        let (one, tiny) = (V::constant(1.0), V::constant(negligible::<V>()));
        let mut left = [one; SPAN];
        for t in 0..span.count {
            let (decay, now) = (V::splat(self.decays[t]), V::constant(t as f64));
            let (decay_matrix, decayed_scores, scores) =
                (&mut self.decay_matrix[t], &mut self.decayed_scores[t], &group.scores[t]);
            for j in 0..SPAN / V::LANES {
                let decayed = left[j] * decay;
                left[j] =
                    steps_at::<V>(j).if_below(now, decayed.if_below(tiny, V::zero(), decayed), one);
                (decay_matrix[j], decayed_scores[j]) = (left[j], left[j] * scores[j]);
            }
        }
    }

    /// Computes y before the gate. [`Head::decay_scores`] must have run.
    #[inline(always)]
    pub fn output(
        &self,
        ssd: &Ssd,
        group: &Group<V>,
        span: &Span,
        state: &Matrix<V>,
        y: &mut Matrix<V>,
        prefetcher: &mut Prefetcher,
    ) {
        let size = ProductShape { rows: span.count, depth: self.n, columns: self.head_dim };
        if span.has_state {
            y.multiply(
                Accumulate::Overwrite,
                (group.c.left(), Structure::Full),
                state,
                size,
                prefetcher,
            );
        }
        for t in 0..span.count {
            let left = V::splat(self.from_start[t]);
            for ((y, &x), &d) in y[t].iter_mut().zip(&self.x[t]).zip(&self.d) {
                let skip = if ssd.d.is_some() { d * x } else { V::zero() };
                *y = if span.has_state { y.mul_add(left, skip) } else { skip };
            }
        }
        let size = ProductShape { depth: span.count, ..size };
        y.multiply(
            Accumulate::Add,
            (self.decayed_scores.left(), Structure::Lower),
            &self.drive,
            size,
            prefetcher,
        );
    }

    /// Takes the state to the end of the span. This overwrites `drive`.
    #[inline(always)]
    pub fn advance(
        &mut self,
        group: &Group<V>,
        span: &Span,
        state: &mut Matrix<V>,
        prefetcher: &mut Prefetcher,
    ) {
        scale_rows(&mut self.drive, &self.to_end[..span.count]);
        let accumulate = if span.has_state { self.decayed() } else { Accumulate::Overwrite };
        let size = ProductShape { rows: self.n, depth: span.count, columns: self.head_dim };
        let b = (group.b.left().transposed(), Structure::Full);
        state.multiply(accumulate, b, &self.drive, size, prefetcher);
    }

    /// Makes a product first scale its destination, a state or a state's gradient, by the overall
    /// decay.
    #[inline(always)]
    pub fn decayed(&self) -> Accumulate<'static, V> {
        let high = V::Scalar::from_f64(self.overall);
        let error = self.overall - high.to_f64();
        Accumulate::ScaleAndAdd(
            V::splat(high),
            V::constant(if self.overall < 0.5 { 0.0 } else { error }),
        )
    }
}
