//! The gradients of one span, head by head.

use super::head::{Head, PerStep, scale_rows, steps_at};
use super::span::Group;
use super::{SPAN, Ssd};
use crate::array::{Accumulate, Matrix, Prefetcher, ProductShape, Structure};
use crate::ops::common::Span;
use crate::simd::{Real, Vector};

/// The gradient of B or of C, summed over the heads of a block.
pub struct GroupGradient<V> {
    /// `(n, steps)`: the part that comes through the states at the span's ends.
    by_state: Matrix<V>,
    /// `(steps, n)`: the whole gradient, once [`BackwardPass::finish`] has run.
    pub total: Matrix<V>,
}

/// The gradients and scratch space for one span, which the heads of a block use in turn.
pub struct BackwardPass<V: Vector> {
    n: usize,
    head_dim: usize,
    /// `(steps, head_dim)`, as is `grad_drive`: the gradient of y before the gate, which the caller
    /// fills.
    pub grad_y: Matrix<V>,
    pub grad_drive: Matrix<V>,
    /// The gradient of each step's `dt A`.
    pub grad_exponent: [f64; SPAN],
    pub grad_b: GroupGradient<V>,
    pub grad_c: GroupGradient<V>,
    grad_scores: Matrix<V>,
    c_by_state: Matrix<V>,
    /// `(head_dim, steps)`: the transpose of `grad_y` or of the drive.
    by_channel: Matrix<V>,
    /// Scratch space: `product` is `(n, steps)`, and `pairs` is `(steps, steps)`.
    product: Matrix<V>,
    pairs: Matrix<V>,
}

impl<V: Vector> GroupGradient<V> {
    /// Adds `product` to `by_state`, with a weight for each step. Returns, for each step, the inner
    /// product over the states of the weighted `product` and `matrix`.
    #[inline(always)]
    fn add(
        &mut self,
        product: &Matrix<V>,
        weights: &PerStep<V::Scalar>,
        matrix: &Matrix<V>,
        n: usize,
    ) -> PerStep<V::Scalar> {
        let mut sums = [V::zero(); SPAN];
        for k in 0..n {
            let (total, product, matrix) = (&mut self.by_state[k], &product[k], &matrix[k]);
            for j in 0..SPAN / V::LANES {
                let share = product[j] * V::load(&weights[j * V::LANES..]);
                (total[j], sums[j]) = (total[j] + share, share.mul_add(matrix[j], sums[j]));
            }
        }
        let mut series = PerStep::default();
        for j in 0..SPAN / V::LANES {
            sums[j].store(&mut series[j * V::LANES..]);
        }
        series
    }
}

/// The sum of the lanes of each vector.
#[inline(always)]
pub fn sum_lanes<V: Vector>(vectors: &[V; SPAN]) -> PerStep<V::Scalar> {
    let mut sums = PerStep::default();
    for t in (0..SPAN).step_by(V::LANES) {
        V::sum_each(&vectors[t..]).store(&mut sums[t..]);
    }
    sums
}

impl<V: Vector> BackwardPass<V> {
    #[inline(always)]
    pub fn new(ssd: &Ssd) -> Self {
        let (n, head_dim) = (ssd.n(), ssd.head_dim());
        BackwardPass {
            n,
            head_dim,
            grad_y: Matrix::zeros(SPAN, head_dim),
            grad_drive: Matrix::zeros(SPAN, head_dim),
            grad_exponent: [0.0; SPAN],
            grad_b: GroupGradient {
                by_state: Matrix::zeros(n, SPAN),
                total: Matrix::zeros(SPAN, n),
            },
            grad_c: GroupGradient {
                by_state: Matrix::zeros(n, SPAN),
                total: Matrix::zeros(SPAN, n),
            },
            grad_scores: Matrix::zeros(SPAN, SPAN),
            c_by_state: Matrix::zeros(n, SPAN),
            by_channel: Matrix::zeros(head_dim, SPAN),
            product: Matrix::zeros(n, SPAN),
            pairs: Matrix::zeros(SPAN, SPAN),
        }
    }

    #[inline(always)]
    pub fn start(&mut self, group: &Group<V>, span: &Span) {
        self.c_by_state.transpose_from(&group.c, span.count, self.n);
        for sums in [&mut self.grad_b.by_state, &mut self.grad_c.by_state, &mut self.grad_scores] {
            sums.all().fill(V::zero());
        }
    }

    /// From `grad_y`, the state before the span and the gradient of the state after it, finds
    /// `grad_drive` and `grad_exponent`, and adds the head's share to the gradients of B and C.
    #[inline(always)]
    pub fn backward_head(
        &mut self,
        head: &Head<V>,
        group: &Group<V>,
        span: &Span,
        state: &Matrix<V>,
        grad_state: &Matrix<V>,
        prefetcher: &mut Prefetcher,
    ) {
        let (n, head_dim, count) = (self.n, self.head_dim, span.count);
        let size = ProductShape { rows: count, depth: n, columns: head_dim };
        self.grad_drive.multiply(
            Accumulate::Overwrite,
            (group.b.left(), Structure::Full),
            grad_state,
            size,
            prefetcher,
        );
        scale_rows(&mut self.grad_drive, &head.to_end[..count]);
        let decayed_scores = (head.decayed_scores.left().transposed(), Structure::Upper);
        self.grad_drive.multiply(
            Accumulate::Add,
            decayed_scores,
            &self.grad_y,
            ProductShape { depth: count, ..size },
            prefetcher,
        );

        let size = ProductShape { rows: n, depth: head_dim, columns: count };
        let (mut from_state, mut across) = (PerStep::default(), 0.0);
        if span.has_state {
            self.by_channel.transpose_from(&self.grad_y, count, head_dim);
            self.product.multiply(
                Accumulate::Overwrite,
                (state.left(), Structure::Full),
                &self.by_channel,
                size,
                prefetcher,
            );
            from_state = self.grad_c.add(&self.product, &head.from_start, &self.c_by_state, n);
            across = head.overall * inner_product(state, grad_state, n);
        }
        self.by_channel.transpose_from(&head.drive, count, head_dim);
        self.product.multiply(
            Accumulate::Overwrite,
            (grad_state.left(), Structure::Full),
            &self.by_channel,
            size,
            prefetcher,
        );
        let to_state = self.grad_b.add(&self.product, &head.to_end, &group.b_by_state, n);
        let grad_y = (self.grad_y.left(), Structure::Full);
        self.pairs.multiply(
            Accumulate::Overwrite,
            grad_y,
            &self.by_channel,
            ProductShape { rows: count, ..size },
            prefetcher,
        );

        // A step's decay scales every contribution from an earlier step to that step or a later
        // one. Summing those contributions directly takes quadratically many terms. But the usual
        // difference of running sums would cancel to noise when the state decays quickly.
        let (mut from_step, mut passing) = ([V::zero(); SPAN], [V::zero(); SPAN]);
        for j in 0..SPAN / V::LANES {
            from_step[j] = V::load(&to_state[j * V::LANES..]);
        }
        for t in (0..count).rev() {
            let (pairs, decay_matrix, decayed_scores) =
                (&self.pairs[t], &head.decay_matrix[t], &head.decayed_scores[t]);
            let grad_scores = &mut self.grad_scores[t];
            for j in 0..SPAN / V::LANES {
                grad_scores[j] = pairs[j].mul_add(decay_matrix[j], grad_scores[j]);
                from_step[j] = pairs[j].mul_add(decayed_scores[j], from_step[j]);
                let earlier =
                    steps_at::<V>(j).if_below(V::constant(t as f64), from_step[j], V::zero());
                passing[t] = passing[t] + earlier;
            }
        }
        let passing = sum_lanes(&passing);
        for t in (0..count).rev() {
            across += from_state[t].to_f64();
            self.grad_exponent[t] = across + passing[t].to_f64();
        }
    }

    /// Takes the gradient of the state back to the start of the span. This overwrites `grad_y`.
    #[inline(always)]
    pub fn propagate_grad_state(
        &mut self,
        head: &Head<V>,
        group: &Group<V>,
        span: &Span,
        grad_state: &mut Matrix<V>,
        prefetcher: &mut Prefetcher,
    ) {
        if !span.has_state {
            return grad_state.all().fill(V::zero());
        }
        scale_rows(&mut self.grad_y, &head.from_start[..span.count]);
        let size = ProductShape { rows: self.n, depth: span.count, columns: self.head_dim };
        let c = (group.c.left().transposed(), Structure::Full);
        grad_state.multiply(head.decayed(), c, &self.grad_y, size, prefetcher);
    }

    /// Completes the gradients of B and C, after the last head.
    #[inline(always)]
    pub fn finish(&mut self, group: &Group<V>, span: &Span) {
        let size = ProductShape { rows: span.count, depth: span.count, columns: self.n };
        let scores = self.grad_scores.left();
        for (gradient, left, other) in [
            (&mut self.grad_b, (scores.transposed(), Structure::Upper), &group.c),
            (&mut self.grad_c, (scores, Structure::Lower), &group.b),
        ] {
            gradient.total.transpose_from(&gradient.by_state, self.n, span.count);
            gradient.total.multiply(Accumulate::Add, left, other, size, &mut Prefetcher::default());
        }
    }
}

#[inline(always)]
fn inner_product<V: Vector>(a: &Matrix<V>, b: &Matrix<V>, rows: usize) -> f64 {
    let mut total = V::zero();
    for row in 0..rows {
        let mut sum = V::zero();
        for (a, &b) in a[row].iter().zip(&b[row]) {
            sum = a.mul_add(b, sum);
        }
        total = total + sum;
    }
    total.sum()
}
