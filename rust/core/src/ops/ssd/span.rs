//! What the heads of a block share: which steps they take together, and those steps' B and C.

use std::ops::Range;

use super::{Block, SPAN, Ssd};
use crate::array::{Accumulate, Matrix, Output, Prefetcher, ProductShape, Structure, View};
use crate::ops::common::Run;
use crate::simd::Vector;

/// Up to [`SPAN`] consecutive steps of a sequence, which resets divide into spans.
#[derive(Default)]
pub struct Window {
    steps: Range<usize>,
    runs: Vec<Run>,
    has_state: bool,
}

/// The unmasked steps of a window from one reset to the next. They are loaded as adjacent rows of a
/// matrix.
#[derive(Clone, Copy)]
pub struct Span<'a> {
    origin: usize,
    runs: &'a [Run],
    pub count: usize,
    /// False if the span starts from a zero state.
    pub has_state: bool,
}

impl Window {
    pub fn seek(&mut self, ssd: &Ssd, block: &Block, steps: Range<usize>) {
        ssd.masks.runs(block.sequence * ssd.length() + steps.start, steps.len(), &mut self.runs);
        self.has_state = steps.start > 0 || ssd.initial_state.is_some();
        self.steps = steps;
    }

    pub fn spans(&self) -> impl DoubleEndedIterator<Item = Span<'_>> {
        self.runs.chunk_by(|_, next| !next.reset).map(|runs| Span {
            origin: self.steps.start,
            runs,
            count: runs.iter().map(|run| run.steps.len()).sum(),
            has_state: self.has_state && !runs[0].reset,
        })
    }

    /// Writes zeros to the block's part of a `(batch, length, heads, ..)` array on masked steps.
    pub fn clear_masked(&self, block: &Block, array: Output) {
        let (mut next, count) = (0, self.steps.len());
        for run in
            self.runs.iter().map(|run| run.steps.clone()).chain(std::iter::once(count..count))
        {
            for step in next..run.start {
                let heads = array.at(0, block.sequence).at(0, self.steps.start + step);
                let zeros = vec![0f32; heads.view().shape()[1]];
                block.heads.clone().for_each(|head| heads.set_row(head, &zeros));
            }
            next = run.end;
        }
    }
}

impl Span<'_> {
    /// Each row's step in the sequence.
    pub fn steps(&self) -> impl Iterator<Item = usize> {
        self.runs.iter().flat_map(|run| run.steps.clone()).map(|step| self.origin + step)
    }

    /// Loads the span's steps of a `(length, columns)` array.
    #[inline(always)]
    pub fn load<V: Vector>(&self, from: View, to: &mut Matrix<V>) {
        let mut row = 0;
        for Run { steps, .. } in self.runs {
            from.load_rows(self.origin + steps.start, to, row..row + steps.len());
            row += steps.len();
        }
    }

    #[inline(always)]
    pub fn store<V: Vector>(&self, from: &Matrix<V>, to: Output) {
        let mut row = 0;
        for Run { steps, .. } in self.runs {
            to.store_rows(self.origin + steps.start, from, row..row + steps.len());
            row += steps.len();
        }
    }

    /// Aims the prefetcher at what follows `head` in these `(batch, length, heads, head_dim)`
    /// arrays: the block's next head, or else its first head at step `next`.
    pub fn aim(
        &self,
        prefetcher: &mut Prefetcher,
        arrays: &[Option<View>],
        block: &Block,
        head: usize,
        next: usize,
    ) {
        let (head, step) = match head + 1 < block.heads.end {
            true => (head + 1, self.origin),
            false => (block.heads.start, next),
        };
        prefetcher.clear();
        for array in arrays.iter().flatten() {
            prefetcher.add(array.at(2, head).at(0, block.sequence), step..step + SPAN);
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
