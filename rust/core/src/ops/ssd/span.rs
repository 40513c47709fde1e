//! What the heads of a block share: which steps they take together, and those steps' B and C.

use std::ops::Range;

use super::{Block, SPAN, Ssd};
use crate::array::{Accumulate, Matrix, Output, Prefetcher, ProductShape, Structure, View};
use crate::ops::common::{Span, Window};
use crate::simd::Vector;

impl Block {
    pub fn seek(&self, ssd: &Ssd, window: &mut Window, steps: Range<usize>) {
        window.seek(&ssd.masks, self.sequence * ssd.length(), steps, ssd.initial_state.is_some());
    }

    /// Writes zeros to the block's part of a `(batch, length, heads, ..)` array on masked steps.
    pub fn clear_masked(&self, window: &Window, array: Output) {
        for head in self.heads.clone() {
            window.clear_masked(array.at(2, head).at(0, self.sequence));
        }
    }

    /// Aims the prefetcher at what follows `head` in these `(batch, length, heads, head_dim)`
    /// arrays: the block's next head, or else its first head at step `next`.
    pub fn aim(
        &self,
        prefetcher: &mut Prefetcher,
        arrays: &[Option<View>],
        span: &Span,
        head: usize,
        next: usize,
    ) {
        let (head, step) = match head + 1 < self.heads.end {
            true => (head + 1, span.origin),
            false => (self.heads.start, next),
        };
        prefetcher.clear();
        for array in arrays.iter().flatten() {
            prefetcher.add(array.at(2, head).at(0, self.sequence), step..step + SPAN);
        }
    }
}

/// A group's B and C over a span.
pub struct Group<V> {
    /// `(steps, n)`, as is `c`.
    pub b: Matrix<V>,
    pub c: Matrix<V>,
    /// `(n, steps)`.
    pub b_by_state: Matrix<V>,
    /// `C[t] · B[s]`, in row `t` and column `s`.
    pub scores: Matrix<V>,
}

impl<V: Vector> Group<V> {
    #[inline(always)]
    pub fn new(n: usize) -> Self {
        Group {
            b: Matrix::zeros(SPAN, n),
            c: Matrix::zeros(SPAN, n),
            b_by_state: Matrix::zeros(n, SPAN),
            scores: Matrix::zeros(SPAN, SPAN),
        }
    }

    /// Loads only B, which is enough for advancing a state.
    #[inline(always)]
    pub fn load_b(&mut self, ssd: &Ssd, block: &Block, span: &Span) {
        span.load(ssd.b.at(2, block.group).at(0, block.sequence), &mut self.b);
    }

    #[inline(always)]
    pub fn load(&mut self, ssd: &Ssd, block: &Block, span: &Span) {
        self.load_b(ssd, block, span);
        span.load(ssd.c.at(2, block.group).at(0, block.sequence), &mut self.c);
        self.b_by_state.transpose_from(&self.b, span.count, ssd.n());
        let size = ProductShape { rows: span.count, depth: ssd.n(), columns: span.count };
        let c = (self.c.left(), Structure::Full);
        self.scores.multiply(
            Accumulate::Overwrite,
            c,
            &self.b_by_state,
            size,
            &mut Prefetcher::default(),
        );
    }
}
