//! How a `(batch, length, dim)` array is cut into blocks, chunks, runs and strips.

use std::ops::Range;

use crate::array::{Lookahead, Output, STRIP, View};
use crate::simd::{MAX_LANES, Real, Vector};

/// The steps in a chunk.
pub const CHUNK: usize = STRIP;
/// Wider blocks share each page and each copy of B and C among more strips.
pub const WIDEST_BLOCK: usize = 256;

/// One value for each step of a chunk.
pub type Strip<V> = [V; CHUNK];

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

impl Block {
    /// Aims at the strip after `channels`: in the chunk at `step`, or else in that at `next_step`.
    #[inline(always)]
    pub fn aim(
        &self,
        ahead: &mut [Lookahead],
        channels: &Range<usize>,
        step: usize,
        next_step: usize,
    ) {
        for array in ahead {
            match channels.end < self.channels.end {
                true => array.aim(step, channels.end),
                false => array.aim(next_step, self.channels.start),
            }
        }
    }
}

pub struct Blocks {
    batch: usize,
    channels: Vec<Range<usize>>,
}

impl Blocks {
    /// For work in which a channel's result does not depend on its block.
    pub fn for_threads(u: &View, per_group: usize, threads: usize) -> Self {
        Self::new(u, per_group, if threads == 1 { 1 } else { 4 * threads })
    }

    /// For work that sums over blocks. These depend on the shape alone, and so do the sums' bits.
    pub fn for_sums(u: &View, per_group: usize) -> Self {
        Self::new(u, per_group, 16)
    }

    /// Makes at least `wanted` blocks if it can do so without leaving lanes empty.
    fn new(u: &View, per_group: usize, wanted: usize) -> Self {
        let [batch, _, dim, _] = u.shape();
        // An empty batch can have any number of channels, too many to list.
        let dim = if batch == 0 { 0 } else { dim };
        let width = (batch * dim / wanted).clamp(MAX_LANES, WIDEST_BLOCK);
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
    pub(crate) fn counts(&self, index: usize) -> bool {
        self.mask.is_none_or(|mask| mask[index] != 0)
    }

    pub(crate) fn resets(&self, index: usize) -> bool {
        self.reset.is_some_and(|reset| reset[index] != 0)
    }

    /// Finds the runs among the `count` steps from flat index `first` on.
    pub(crate) fn runs(&self, first: usize, count: usize, runs: &mut Vec<Run>) {
        runs.clear();
        for t in (0..count).filter(|t| self.counts(first + t)) {
            let reset = self.resets(first + t);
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
#[derive(Clone)]
pub struct PerStrip<V> {
    vectors: Vec<V>,
    count: usize,
}

impl<V: Vector> PerStrip<V> {
    /// Reads the block's rows of a `(dim, count)` matrix, or zeros if there is none.
    #[inline(always)]
    pub fn load(matrix: Option<View>, block: &Block, count: usize) -> Self {
        let strips = block.channels.len().div_ceil(V::LANES);
        let mut all = PerStrip { vectors: vec![V::zero(); strips * count], count };
        if matrix.is_some() {
            all.reload(matrix, block);
        }
        all
    }

    #[inline(always)]
    pub fn reload(&mut self, matrix: Option<View>, block: &Block) {
        let Some(matrix) = matrix else { return self.vectors.fill(V::zero()) };
        for (strip, channels) in pieces(block.channels.clone(), V::LANES).enumerate() {
            matrix.transposed().load_all(&channels, &mut self[strip]);
        }
    }

    /// Writes the block's rows of a `(dim, count)` matrix.
    #[inline(always)]
    pub fn store(&self, matrix: Output, block: &Block) {
        for (strip, channels) in pieces(block.channels.clone(), V::LANES).enumerate() {
            matrix.transposed().store(0, &channels, &self[strip]);
        }
    }

    /// The block's rows as a matrix of their own.
    #[inline(always)]
    pub fn sums(&self, block: &Block) -> Sums<V::Scalar> {
        let mut sums = Sums::zeros(block.channels.len(), self.count);
        let whole = Block { sequence: 0, channels: 0..block.channels.len() };
        self.store(sums.output(), &whole);
        sums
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

/// A matrix of gradients that blocks add to in the precision of the arithmetic.
#[derive(Clone)]
pub struct Sums<T> {
    values: Vec<T>,
    shape: [usize; 2],
}

impl<T: Real> Sums<T> {
    pub fn zeros(rows: usize, columns: usize) -> Self {
        Sums { values: vec![T::default(); rows * columns], shape: [rows, columns] }
    }

    pub fn row(&mut self, row: usize) -> &mut [T] {
        &mut self.values[row * self.shape[1]..][..self.shape[1]]
    }

    pub fn output(&mut self) -> Output<'_> {
        Output::new(&mut self.values, &self.shape)
    }

    /// Adds `part` to the rows from `first` on.
    pub fn add(&mut self, first: usize, part: &Self) {
        for (total, &value) in self.values[first * self.shape[1]..].iter_mut().zip(&part.values) {
            *total = *total + value;
        }
    }

    pub fn write(&self, output: &Output) {
        for (row, values) in self.values.chunks(self.shape[1].max(1)).enumerate() {
            output.set_row(row, values);
        }
    }
}
