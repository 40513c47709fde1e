//! The gradients of one head over one span. `span.rs` defines the terms.

use super::scores::KeyGradients;
use super::span::HeadSpan;
use super::{Head, PerStep, SPAN, dot, some, sum_lanes};
use crate::array::{Accumulate, Matrix, Prefetcher, ProductShape, Structure};
use crate::ops::common::Span;
use crate::simd::{MAX_LANES, Vector, outlined};

pub struct BackwardPass<V: Vector> {
    /// `(steps, value_dim)`, as is `grad_v`. The caller loads it.
    pub grad_y: Matrix<V>,
    pub grad_v: Matrix<V>,
    pub grad_beta: PerStep<V::Scalar>,
    pub grad_keys: KeyGradients<V>,
    /// The gradients of what the keys, and then the queries, read from the state.
    grad_reads: Matrix<V>,
    /// `(value_dim, steps)`, for `grad_reads` and for the updates. A product that sums over a
    /// state's columns has the state on its left, so that only these small matrices are transposed.
    reads_by_column: Matrix<V>,
    updates_by_column: Matrix<V>,
    /// `(key_dim, steps)`: the result of such a product.
    by_channel: Matrix<V>,
    grad_scores: Matrix<V>,
}

impl<V: Vector> BackwardPass<V> {
    #[inline(always)]
    pub fn new(key_dim: usize, value_dim: usize) -> Self {
        BackwardPass {
            grad_y: Matrix::zeros(SPAN, value_dim),
            grad_v: Matrix::zeros(SPAN, value_dim),
            grad_beta: Default::default(),
            grad_keys: KeyGradients::new(key_dim),
            grad_reads: Matrix::zeros(2 * SPAN, value_dim),
            reads_by_column: Matrix::zeros(value_dim, 2 * SPAN),
            updates_by_column: Matrix::zeros(value_dim, SPAN),
            by_channel: Matrix::zeros(key_dim, 2 * SPAN),
            grad_scores: Matrix::zeros(2 * SPAN, SPAN),
        }
    }

    /// Finds the gradients of the span's inputs, and takes `grad_state` back to the span's start.
    /// `current` must hold the errors, and `state` is the state before the span.
    #[inline(always)]
    pub fn run(
        &mut self,
        (head, span): (&Head, &Span),
        current: &HeadSpan<V>,
        state: &Matrix<V>,
        grad_state: &mut Matrix<V>,
        prefetcher: &mut Prefetcher,
    ) {
        let (key_dim, value_dim) = (head.key_dim(), head.value_dim());
        let (keys, count, set) = (&current.keys, span.count, Accumulate::Overwrite);
        let size = ProductShape { rows: count, depth: key_dim, columns: value_dim };
        let writers = (keys.writers.left(), Structure::Full);
        self.grad_v.multiply(set, writers, grad_state, size, prefetcher);
        self.solve(head, current, count);

        self.updates_by_column.transpose_from(&current.updates, count, value_dim);
        self.find_grad_scores(count, value_dim, prefetcher);
        let size = ProductShape { rows: key_dim, depth: value_dim, columns: count };
        let left = (grad_state.left(), Structure::Full);
        self.by_channel.multiply(set, left, &self.updates_by_column, size, prefetcher);
        self.grad_keys.writers.transpose_from(&self.by_channel, key_dim, count);

        if span.has_state {
            self.reads_by_column.transpose_from(&self.grad_reads, 2 * count, value_dim);
            let (left, size) =
                ((state.left(), Structure::Full), ProductShape { columns: 2 * count, ..size });
            self.by_channel.multiply(set, left, &self.reads_by_column, size, prefetcher);
            self.grad_keys.readers.transpose_from(&self.by_channel, key_dim, 2 * count);
            self.find_grad_overall(state, grad_state, key_dim);
            let size = ProductShape { rows: key_dim, depth: 2 * count, columns: value_dim };
            let readers = (keys.readers.left().transposed(), Structure::Full);
            grad_state.multiply(keys.decays.overall(), readers, &self.grad_reads, size, prefetcher);
        } else {
            self.grad_keys.readers.all().fill(V::zero());
            self.grad_keys.overall.fill(V::zero());
            grad_state.all().fill(V::zero());
        }
        self.grad_keys.propagate(keys, count);
        if head.rule.normalize_qk {
            through_normalization(&mut self.grad_keys.q, &keys.q, &keys.factors[0][..count]);
            through_normalization(&mut self.grad_keys.k, &keys.k, &keys.factors[1][..count]);
        }
    }

    /// Finds `grad_reads`, `grad_v` and `grad_beta`. `grad_v` holds at first what the updates'
    /// gradients get from the state after the span.
    #[inline(always)]
    fn solve(&mut self, head: &Head, current: &HeadSpan<V>, count: usize) {
        outlined!(V, {
            let (count, scale) = (count.min(SPAN), V::constant(head.rule.scale));
            let (width, mut sums) = (head.value_dim().div_ceil(V::LANES), [V::zero(); SPAN]);
            for first in (0..width - width % 4).step_by(4) {
                self.substitute::<4>(current, count, first, scale, &mut sums);
            }
            for first in width - width % 4..width {
                self.substitute::<1>(current, count, first, scale, &mut sums);
            }
            self.grad_beta = sum_lanes(&sums, count);
        })
    }

    /// Backward substitution on `W` vectors of each row.
    #[inline(always)]
    fn substitute<const W: usize>(
        &mut self,
        current: &HeadSpan<V>,
        count: usize,
        first: usize,
        scale: V,
        grad_beta: &mut PerStep<V>,
    ) {
        let scores = &current.keys.scores;
        let (mut by_key, mut by_query) = ([[V::zero(); W]; SPAN], [[V::zero(); W]; SPAN]);
        for t in (0..count).rev() {
            let (own, beta) = (V::splat(scores.of_queries[t][t]), V::splat(current.beta[t]));
            let mut sums: [[V; W]; 2] =
                [some(&self.grad_v[t], first), some(&self.grad_y[t], first)];
            for j in 0..W {
                by_query[t][j] = sums[1][j] * scale;
                sums[1][j] = by_query[t][j] * own;
            }
            for later in (t + 1..count).rev() {
                let (of_key, of_query) =
                    (V::splat(scores.of_keys[later][t]), V::splat(scores.of_queries[later][t]));
                for j in 0..W {
                    sums[0][j] = of_key.mul_add(by_key[later][j], sums[0][j]);
                    sums[1][j] = of_query.mul_add(by_query[later][j], sums[1][j]);
                }
            }
            let errors: [V; W] = some(&current.values[t], first);
            let grad_v = &mut self.grad_v[t][first..first + W];
            for j in 0..W {
                let grad_update = sums[0][j] + sums[1][j];
                grad_beta[t] = grad_update.mul_add(errors[j], grad_beta[t]);
                grad_v[j] = beta * grad_update;
                by_key[t][j] = V::zero() - grad_v[j];
            }
            self.grad_reads[t][first..first + W].copy_from_slice(&by_key[t]);
            self.grad_reads[count + t][first..first + W].copy_from_slice(&by_query[t]);
        }
    }

    #[inline(always)]
    fn find_grad_scores(&mut self, count: usize, value_dim: usize, prefetcher: &mut Prefetcher) {
        let size = ProductShape { rows: 2 * count, depth: value_dim, columns: count };
        let (left, right) = ((self.grad_reads.left(), Structure::Full), &self.updates_by_column);
        self.grad_scores.multiply(Accumulate::Overwrite, left, right, size, prefetcher);
        let scores = &mut self.grad_keys.scores;
        for t in 0..count {
            for j in 0..SPAN / V::LANES {
                self.grad_scores[t][j].store(&mut scores.of_keys[t][j * V::LANES..]);
                self.grad_scores[count + t][j].store(&mut scores.of_queries[t][j * V::LANES..]);
            }
        }
    }

    #[inline(always)]
    fn find_grad_overall(&mut self, state: &Matrix<V>, grad_state: &Matrix<V>, key_dim: usize) {
        outlined!(V, {
            for (j, overall) in self.grad_keys.overall.iter_mut().enumerate() {
                let mut sums = [V::zero(); MAX_LANES];
                for (i, row) in (j * V::LANES..key_dim).take(V::LANES).enumerate() {
                    sums[i] = dot(&state[row], &grad_state[row]);
                }
                *overall = V::sum_each(&sums);
            }
        })
    }
}

/// Turns the gradients of normalised rows into those of the rows as they were given.
#[inline(always)]
fn through_normalization<V: Vector>(
    grads: &mut Matrix<V>,
    rows: &Matrix<V>,
    factors: &[V::Scalar],
) {
    outlined!(V, {
        let mut dots = [V::zero(); SPAN];
        for t in 0..factors.len() {
            dots[t] = dot(&grads[t], &rows[t]);
        }
        let along = sum_lanes(&dots, factors.len());
        for (t, &factor) in factors.iter().enumerate() {
            let against = V::zero() - V::splat(along[t]);
            for (grad, &unit) in grads[t].iter_mut().zip(&rows[t]) {
                *grad = unit.mul_add(against, *grad) * V::splat(factor);
            }
        }
    })
}
