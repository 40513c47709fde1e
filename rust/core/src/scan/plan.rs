//! How a `(batch, length, dim)` array is cut into blocks, chunks, runs and strips.

use std::ops::Range;

use crate::array::{Output, STRIP, View};
use crate::simd::{MAX_LANES, Vector};

/// The steps in a chunk, and so between two checkpoints.
pub const CHUNK: usize = STRIP;

/// Cuts `range` into pieces of at most `size`.
#[inline(always)]
pub fn pieces(
    range: Range<usize>,
    size: usize,
) -> impl DoubleEndedIterator<Item = Range<usize>> + ExactSizeIterator {
    let end = range.end;
    range.step_by(size).map(move |start| start..end.min(start + size))
}

/// One task: some channels of one sequence, all in the same group.
#[derive(Clone)]
pub struct Block {
    pub sequence: usize,
    pub channels: Range<usize>,
}

pub struct Blocks {
    batch: usize,
    channels: Vec<Range<usize>>,
}

impl Blocks {
    /// Wider blocks share each page and each copy of B and C among more strips.
    const WIDEST: usize = 256;

    /// Makes at least `wanted` blocks if it can do so without leaving lanes empty.
    pub fn new(u: &View, per_group: usize, wanted: usize) -> Self {
        let [batch, _, dim, _] = u.shape();
        let width = (batch * dim / wanted).clamp(MAX_LANES, Self::WIDEST);
        let per_group = per_group.max(1);
        let even = per_group.div_ceil(per_group.div_ceil(width));
        let groups = pieces(0..dim, per_group);
        let channels = groups.flat_map(|group| pieces(group, even.next_multiple_of(MAX_LANES)));
        Blocks { batch, channels: channels.collect() }
    }

    pub fn len(&self) -> usize {
        self.batch * self.channels.len()
    }

    pub fn get(&self, index: usize) -> Block {
        Block {
            sequence: index / self.channels.len(),
            channels: self.channels[index % self.channels.len()].clone(),
        }
    }
}

/// Which steps count and which start afresh: `(batch, length)` in C order, non-zero for true.
#[derive(Clone, Copy, Default)]
pub struct Steps<'a> {
    pub mask: Option<&'a [u8]>,
    pub reset: Option<&'a [u8]>,
}

/// Consecutive unmasked steps, counted from the start of their chunk. Only the first can reset.
#[derive(Clone)]
pub struct Run {
    pub steps: Range<usize>,
    pub reset: bool,
}

impl Steps<'_> {
    /// Finds the runs among the `count` steps from flat index `first` on.
    pub(crate) fn runs(&self, first: usize, count: usize, runs: &mut Vec<Run>) {
        runs.clear();
        for t in 0..count {
            if self.mask.is_some_and(|mask| mask[first + t] == 0) {
                continue;
            }
            let reset = self.reset.is_some_and(|reset| reset[first + t] != 0);
            match runs.last_mut() {
                Some(run) if run.steps.end == t && !reset => run.steps.end += 1,
                _ => runs.push(Run { steps: t..t + 1, reset }),
            }
        }
    }
}

/// Zeroes the steps that no run covers.
#[inline(always)]
pub fn clear_masked<V: Vector>(runs: &[Run], strip: &mut [V]) {
    let mut next = 0;
    for run in runs {
        strip[next..run.steps.start].fill(V::zero());
        next = run.steps.end;
    }
    strip[next..].fill(V::zero());
}

/// `count` vectors for each strip of a block: parameters, states or their gradients.
pub struct PerStrip<V> {
    vectors: Vec<V>,
    count: usize,
}

impl<V: Vector> PerStrip<V> {
    /// Reads the block's rows of a `(dim, count)` matrix, or zeros if there is none.
    #[inline(always)]
    pub fn load(matrix: Option<View>, block: &Block, count: usize) -> Self {
        let strips = pieces(block.channels.clone(), V::LANES);
        let mut all = PerStrip { vectors: vec![V::zero(); strips.len() * count], count };
        if let Some(matrix) = matrix.map(View::transposed) {
            for (strip, channels) in strips.enumerate() {
                matrix.load(0, &channels, &mut all[strip]);
            }
        }
        all
    }

    /// Writes the block's rows of a `(dim, count)` matrix.
    #[inline(always)]
    pub fn store(&self, matrix: Output, block: &Block) {
        for (strip, channels) in pieces(block.channels.clone(), V::LANES).enumerate() {
            matrix.transposed().store(0, &channels, &self[strip]);
        }
    }

    #[inline(always)]
    pub fn scale(&mut self, factor: f64) {
        for vector in &mut self.vectors {
            *vector = *vector * V::constant(factor);
        }
    }
}

impl<V> std::ops::Index<usize> for PerStrip<V> {
    type Output = [V];
    #[inline(always)]
    fn index(&self, strip: usize) -> &[V] {
        &self.vectors[strip * self.count..][..self.count]
    }
}

impl<V> std::ops::IndexMut<usize> for PerStrip<V> {
    #[inline(always)]
    fn index_mut(&mut self, strip: usize) -> &mut [V] {
        &mut self.vectors[strip * self.count..][..self.count]
    }
}
