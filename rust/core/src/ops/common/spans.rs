//! The steps that a kernel of matrix products takes together.

use std::ops::Range;

use super::{Run, SequenceMasks};
use crate::array::{Matrix, Output, View};
use crate::simd::Vector;

/// Consecutive steps of a sequence, which resets divide into spans.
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
    /// The first step of the span's window.
    pub origin: usize,
    runs: &'a [Run],
    pub count: usize,
    /// False if the span starts from a zero state.
    pub has_state: bool,
}

impl Window {
    /// `first` is `sequence * length`, the index in the masks of the sequence's first step.
    pub fn seek(
        &mut self,
        masks: &SequenceMasks,
        first: usize,
        steps: Range<usize>,
        has_initial_state: bool,
    ) {
        masks.runs(first + steps.start, steps.len(), &mut self.runs);
        self.has_state = steps.start > 0 || has_initial_state;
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

    /// Writes zeros to a `(length, columns)` array on masked steps.
    pub fn clear_masked(&self, array: Output) {
        let (mut next, count) = (0, self.steps.len());
        for run in
            self.runs.iter().map(|run| run.steps.clone()).chain(std::iter::once(count..count))
        {
            if next < run.start {
                let zeros = vec![0f32; array.view().shape()[1]];
                (next..run.start).for_each(|step| array.set_row(self.steps.start + step, &zeros));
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
}
