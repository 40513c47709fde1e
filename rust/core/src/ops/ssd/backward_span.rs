//! The gradients of one span, head by head.

use super::head::{Head, Series, scale_rows, steps_at};
use super::span::{Group, Span};
use super::{SPAN, Ssd};
use crate::array::{Matrix, Old, Part, Prefetcher, Size};
use crate::simd::{Real, Vector};

/// The gradient of B or of C, summed over the heads of a block.
pub struct Shared<V> {
    /// `(n, steps)`: the part that comes through the states at the span's ends.
    by_state: Matrix<V>,
    /// `(steps, n)`: all of it, after [`Retrace::finish`].
    pub total: Matrix<V>,
}

pub struct Retrace<V: Vector> {
    n: usize,
    head_dim: usize,
    /// `(steps, head_dim)`: of y before the gate, which the caller fills, and of the drive.
    pub grad_y: Matrix<V>,
    pub grad_drive: Matrix<V>,
    /// Of each step's `dt A`.
    pub grad_exponent: [f64; SPAN],
    pub grad_b: Shared<V>,
    pub grad_c: Shared<V>,
    grad_overlaps: Matrix<V>,
    c_by_state: Matrix<V>,
    /// `(head_dim, steps)`: the transpose of `grad_y` or of the drive.
    by_channel: Matrix<V>,
    /// `(n, steps)` and `(steps, steps)`.
    product: Matrix<V>,
    pairs: Matrix<V>,
}

impl<V: Vector> Shared<V> {
    /// Adds `product`, with a weight for each step. Gives each step's sum of that times `matrix`.
    #[inline(always)]
    fn add(
        &mut self,
        product: &Matrix<V>,
        weights: &Series<V::Scalar>,
        matrix: &Matrix<V>,
        n: usize,
    ) -> Series<V::Scalar> {
        let mut sums = [V::zero(); SPAN];
        for k in 0..n {
            let (total, product, matrix) = (&mut self.by_state[k], &product[k], &matrix[k]);
            for j in 0..SPAN / V::LANES {
                let share = product[j] * V::load(&weights[j * V::LANES..]);
                (total[j], sums[j]) = (total[j] + share, share.mul_add(matrix[j], sums[j]));
            }
        }
        let mut series = Series::default();
        for j in 0..SPAN / V::LANES {
            sums[j].store(&mut series[j * V::LANES..]);
        }
        series
    }
}

/// The sum of the lanes of each vector.
#[inline(always)]
pub fn sum_lanes<V: Vector>(vectors: &[V; SPAN]) -> Series<V::Scalar> {
    let mut sums = Series::default();
    for t in (0..SPAN).step_by(V::LANES) {
        V::sum_each(&vectors[t..]).store(&mut sums[t..]);
    }
    sums
}

impl<V: Vector> Retrace<V> {
    #[inline(always)]
    pub fn new(ssd: &Ssd) -> Self {
        let (n, head_dim) = (ssd.n(), ssd.head_dim());
        Retrace {
            n,
            head_dim,
            grad_y: Matrix::zeros(SPAN, head_dim),
            grad_drive: Matrix::zeros(SPAN, head_dim),
            grad_exponent: [0.0; SPAN],
            grad_b: Shared { by_state: Matrix::zeros(n, SPAN), total: Matrix::zeros(SPAN, n) },
            grad_c: Shared { by_state: Matrix::zeros(n, SPAN), total: Matrix::zeros(SPAN, n) },
            grad_overlaps: Matrix::zeros(SPAN, SPAN),
            c_by_state: Matrix::zeros(n, SPAN),
            by_channel: Matrix::zeros(head_dim, SPAN),
            product: Matrix::zeros(n, SPAN),
            pairs: Matrix::zeros(SPAN, SPAN),
        }
    }

    #[inline(always)]
    pub fn start(&mut self, group: &Group<V>, span: &Span) {
        self.c_by_state.transpose_from(&group.c, span.count, self.n);
        for sums in [&mut self.grad_b.by_state, &mut self.grad_c.by_state, &mut self.grad_overlaps]
        {
            sums.all().fill(V::zero());
        }
    }

    /// From `grad_y`, the state before the span and the gradient of the state after it, finds
    /// `grad_drive` and `grad_exponent`, and adds the head's share to the gradients of B and C.
    #[inline(always)]
    pub fn through(
        &mut self,
        head: &Head<V>,
        group: &Group<V>,
        span: &Span,
        state: &Matrix<V>,
        grad_state: &Matrix<V>,
        prefetcher: &mut Prefetcher,
    ) {
        let (n, head_dim, count) = (self.n, self.head_dim, span.count);
        let size = Size { rows: count, depth: n, columns: head_dim };
        self.grad_drive.multiply(
            Old::Dropped,
            (group.b.left(), Part::Whole),
            grad_state,
            size,
            prefetcher,
        );
        scale_rows(&mut self.grad_drive, &head.to_end[..count]);
        let mixing = (head.mixing.left().transposed(), Part::Upper);
        self.grad_drive.multiply(
            Old::Kept,
            mixing,
            &self.grad_y,
            Size { depth: count, ..size },
            prefetcher,
        );

        let size = Size { rows: n, depth: head_dim, columns: count };
        let (mut from_state, mut across) = (Series::default(), 0.0);
        if span.has_state {
            self.by_channel.transpose_from(&self.grad_y, count, head_dim);
            self.product.multiply(
                Old::Dropped,
                (state.left(), Part::Whole),
                &self.by_channel,
                size,
                prefetcher,
            );
            from_state = self.grad_c.add(&self.product, &head.from_start, &self.c_by_state, n);
            across = head.overall * inner_product(state, grad_state, n);
        }
        self.by_channel.transpose_from(&head.drive, count, head_dim);
        self.product.multiply(
            Old::Dropped,
            (grad_state.left(), Part::Whole),
            &self.by_channel,
            size,
            prefetcher,
        );
        let to_state = self.grad_b.add(&self.product, &head.to_end, &group.b_by_state, n);
        let grad_y = (self.grad_y.left(), Part::Whole);
        self.pairs.multiply(
            Old::Dropped,
            grad_y,
            &self.by_channel,
            Size { rows: count, ..size },
            prefetcher,
        );

        // A step's decay scales all that passes from before it to it or beyond. Adding that up takes
        // a square of terms, where the usual difference of running sums would cancel to noise when
        // the memory is short.
        let (mut from_step, mut passing) = ([V::zero(); SPAN], [V::zero(); SPAN]);
        for j in 0..SPAN / V::LANES {
            from_step[j] = V::load(&to_state[j * V::LANES..]);
        }
        for t in (0..count).rev() {
            let (pairs, between, mixing) = (&self.pairs[t], &head.between[t], &head.mixing[t]);
            let grad_overlaps = &mut self.grad_overlaps[t];
            for j in 0..SPAN / V::LANES {
                grad_overlaps[j] = pairs[j].mul_add(between[j], grad_overlaps[j]);
                from_step[j] = pairs[j].mul_add(mixing[j], from_step[j]);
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

    /// Takes the gradient of the state to the start of the span, which uses up `grad_y`.
    #[inline(always)]
    pub fn retreat(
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
        let size = Size { rows: self.n, depth: span.count, columns: self.head_dim };
        let c = (group.c.left().transposed(), Part::Whole);
        grad_state.multiply(head.decayed(), c, &self.grad_y, size, prefetcher);
    }

    /// Completes the gradients of B and C, after the last head.
    #[inline(always)]
    pub fn finish(&mut self, group: &Group<V>, span: &Span) {
        let size = Size { rows: span.count, depth: span.count, columns: self.n };
        let overlaps = self.grad_overlaps.left();
        for (shared, left, other) in [
            (&mut self.grad_b, (overlaps.transposed(), Part::Upper), &group.c),
            (&mut self.grad_c, (overlaps, Part::Lower), &group.b),
        ] {
            shared.total.transpose_from(&shared.by_state, self.n, span.count);
            shared.total.multiply(Old::Kept, left, other, size, &mut Prefetcher::default());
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
