//! How a `(batch, length, dim)` array is cut into blocks, chunks, runs, bands and strips.

use std::ops::Range;

use crate::array::{Lookahead, Output, STRIP, View, pieces};
use crate::simd::{MAX_LANES, Real, Vector};

/// The steps in a chunk.
pub const CHUNK: usize = STRIP;
/// Wider blocks share each page and each copy of B and C among more strips.
pub const WIDEST_BLOCK: usize = 256;
/// The most strips in a [`Band`].
pub const BAND: usize = 4;
const BAND_WIDTH: usize = BAND * MAX_LANES;
/// Short sequences share a block, and so its buffers and parameters, up to this many steps.
const STEPS_PER_BLOCK: usize = 8 * CHUNK;
/// They do not if that would leave fewer blocks than this.
const FEWEST_BLOCKS: usize = 16;

/// One value for each step of a chunk.
pub type Strip<V> = [V; CHUNK];

/// One task: some channels, all in the same group, of one sequence or of several short ones.
#[derive(Clone)]
pub struct Block {
    pub sequences: Range<usize>,
    pub channels: Range<usize>,
}

impl Block {
    /// The sequence and the step of the chunk after `steps`, going forward or else back.
    #[inline(always)]
    pub fn next_chunk(
        sequence: usize,
        steps: &Range<usize>,
        length: usize,
        forward: bool,
    ) -> (usize, usize) {
        match forward {
            true if steps.end < length => (sequence, steps.end),
            true => (sequence + 1, 0),
            false if steps.start > 0 => (sequence, steps.start - CHUNK),
            false => (sequence + 1, (length - 1) / CHUNK * CHUNK),
        }
    }

    /// Aims at the band after this one, which may be the first of the `next` chunk.
    #[inline(always)]
    pub fn aim(&self, ahead: &mut [Lookahead], band: &Band, next: (usize, usize)) {
        let ((sequence, step), channel) = match band.channels.end < self.channels.end {
            true => ((band.sequence, band.steps.start), band.channels.end),
            false => (next, self.channels.start),
        };
        for array in ahead {
            array.aim(sequence, step, channel, band.steps.len());
        }
    }
}

/// A few adjacent strips of one chunk.
///
/// Widths are often multiples of 256, which puts all the rows of one strip in the same few sets and
/// banks of the cache. Going across a band before going down it spreads them out.
#[derive(Clone, Default)]
pub struct Band {
    pub sequence: usize,
    pub steps: Range<usize>,
    pub channels: Range<usize>,
}

impl Band {
    /// The channels of each strip.
    #[inline(always)]
    pub fn strips<V: Vector>(&self) -> impl ExactSizeIterator<Item = Range<usize>> + use<V> {
        pieces(self.channels.clone(), V::LANES)
    }

    /// The number of strips.
    #[inline(always)]
    pub fn width<V: Vector>(&self) -> usize {
        (self.channels.end - self.channels.start).div_ceil(V::LANES)
    }
}

/// A strip with a gap after it. Without the gap, the same step of every strip would have the same
/// low bits in its address, and the processor would take a load for one that must wait on a store.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Buffer<V>(Strip<V>, V);

impl<V: Vector> Buffer<V> {
    #[inline(always)]
    pub fn zeros(count: usize) -> Vec<Self> {
        vec![Buffer([V::zero(); CHUNK], V::zero()); count]
    }

    /// `first` is a multiple of `R`, as in [`Buffer::set`].
    #[inline(always)]
    pub fn get<const R: usize>(&self, first: usize) -> [V; R] {
        self.0.as_chunks().0[first / R]
    }

    #[inline(always)]
    pub fn set<const R: usize>(&mut self, first: usize, values: [V; R]) {
        self.0.as_chunks_mut().0[first / R] = values;
    }
}

impl<V> std::ops::Deref for Buffer<V> {
    type Target = Strip<V>;
    #[inline(always)]
    fn deref(&self) -> &Strip<V> {
        &self.0
    }
}

impl<V> std::ops::DerefMut for Buffer<V> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut Strip<V> {
        &mut self.0
    }
}

pub struct Blocks {
    sequences: Vec<Range<usize>>,
    channels: Vec<Range<usize>>,
    /// The channels of the last sequences.
    last: Vec<Range<usize>>,
}

impl Blocks {
    /// For work in which a channel's result does not depend on its block.
    ///
    /// Wide blocks use memory best. The last ones are narrow, so that the threads finish together.
    pub fn for_threads(u: &View, per_group: usize, widest: usize, threads: usize) -> Self {
        let [batch, _, dim, _] = u.shape();
        let narrowest = (batch * dim / threads).min(BAND_WIDTH);
        let mut blocks = Self::new(u, per_group, narrowest..widest, 3 * threads - 2);
        if threads > 1 {
            let wide = blocks.last.split_off(blocks.last.len().saturating_sub(threads));
            blocks.last.extend(wide.into_iter().flat_map(|wide| pieces(wide, BAND_WIDTH)));
        }
        blocks
    }

    /// For work that sums over blocks. These ignore the threads, and so do the sums' bits.
    pub fn for_sums(u: &View, per_group: usize, widest: usize) -> Self {
        Self::new(u, per_group, 0..widest, FEWEST_BLOCKS)
    }

    /// Makes at least `wanted` blocks if it can do so without leaving lanes empty.
    fn new(u: &View, per_group: usize, widths: Range<usize>, wanted: usize) -> Self {
        let [batch, length, dim, _] = u.shape();
        // An empty array can have any number of channels or sequences, too many to list.
        let (batch, dim) = if batch == 0 || dim == 0 { (0, 0) } else { (batch, dim) };
        let width = (batch * dim / wanted).max(widths.start).min(widths.end);
        let (width, per_group) = (width.clamp(MAX_LANES, WIDEST_BLOCK), per_group.max(1));
        let even = per_group.div_ceil(per_group.div_ceil(width));
        let even = even.next_multiple_of(if even > BAND_WIDTH { BAND_WIDTH } else { MAX_LANES });
        let groups = pieces(0..dim, per_group);
        let channels: Vec<_> = groups.flat_map(|group| pieces(group, even)).collect();
        let together = (batch * channels.len() / wanted.max(FEWEST_BLOCKS))
            .min(STEPS_PER_BLOCK / length.max(1));
        Blocks {
            sequences: pieces(0..batch, together.max(1)).collect(),
            last: channels.clone(),
            channels,
        }
    }

    pub fn len(&self) -> usize {
        self.sequences.len().saturating_sub(1) * self.channels.len() + self.last.len()
    }

    /// Blocks of the same sequences are consecutive, in the order of their channels.
    pub fn get(&self, index: usize) -> Block {
        let row = (index / self.channels.len()).min(self.sequences.len() - 1);
        let channels = if row + 1 == self.sequences.len() { &self.last } else { &self.channels };
        let channels = channels[index - row * self.channels.len()].clone();
        Block { sequences: self.sequences[row].clone(), channels }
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
        if self.mask.is_none() && self.reset.is_none() {
            return runs.push(Run { steps: 0..count, reset: false });
        }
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
        let whole = Block { sequences: 0..1, channels: 0..block.channels.len() };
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
        let mut sums = Sums { values: vec![T::default(); rows * columns], shape: [rows, columns] };
        sums.output().prefer_huge_pages();
        sums
    }

    pub fn view(&self) -> View<'_> {
        View::new(&self.values, &self.shape)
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
