//! Padding and resets, and the runs of steps between them.

use std::ops::Range;

use crate::simd::Vector;

/// `mask` is true for real steps and false for padding. `reset` is true for steps that start from a
/// zero state. Both are `(batch, length)` in C order, with non-zero for true.
#[derive(Clone, Copy, Default)]
pub struct SequenceMasks<'a> {
    pub mask: Option<&'a [u8]>,
    pub reset: Option<&'a [u8]>,
}

/// Consecutive unmasked steps, counted from the start of their chunk. Only a run's first step can
/// be a reset.
#[derive(Clone)]
pub struct Run {
    pub steps: Range<usize>,
    pub reset: bool,
}

impl SequenceMasks<'_> {
    pub(crate) fn is_unmasked(&self, index: usize) -> bool {
        self.mask.is_none_or(|mask| mask[index] != 0)
    }

    pub(crate) fn is_reset(&self, index: usize) -> bool {
        self.reset.is_some_and(|reset| reset[index] != 0)
    }

    /// Fills `runs` with the runs among `count` steps. `first` is `sequence * length + step`.
    pub(crate) fn runs(&self, first: usize, count: usize, runs: &mut Vec<Run>) {
        runs.clear();
        if self.mask.is_none() && self.reset.is_none() {
            return runs.push(Run { steps: 0..count, reset: false });
        }
        for t in (0..count).filter(|t| self.is_unmasked(first + t)) {
            let reset = self.is_reset(first + t);
            match runs.last_mut() {
                Some(run) if run.steps.end == t && !reset => run.steps.end += 1,
                _ => runs.push(Run { steps: t..t + 1, reset }),
            }
        }
    }
}

/// Zeroes the steps that no run covers.
#[inline(always)]
pub fn clear_masked<V: Vector>(runs: &[Run], tile: &mut [V]) {
    let mut next = 0;
    for run in runs {
        tile[next..run.steps.start].fill(V::zero());
        next = run.steps.end;
    }
    tile[next..].fill(V::zero());
}
