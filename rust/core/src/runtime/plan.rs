//! How the work on a `(batch, length, dim)` array is divided.
//!
//! A *block* is the channels and sequences of one task. A task walks through time a *chunk* of
//! steps at a time. A *tile* is one chunk of one vector of channels, and a *panel* is a few
//! adjacent tiles.

use std::ops::Range;

use crate::array::{Prefetcher, TILE_ROWS, TileStream, View, pieces};
use crate::simd::{MAX_LANES, Vector};

/// The steps in a chunk.
pub const CHUNK: usize = TILE_ROWS;
/// The most channels in a block. A wider block shares each page, and each copy of B and C, among
/// more tiles.
pub const WIDEST_BLOCK: usize = 256;
/// The most tiles in a [`Panel`].
pub const PANEL_TILES: usize = 4;
const PANEL_WIDTH: usize = PANEL_TILES * MAX_LANES;
/// Short sequences share a block, with its buffers and parameters, up to this many steps in all.
const STEPS_PER_BLOCK: usize = 8 * CHUNK;
/// Sequences do not share blocks if that would leave fewer blocks than this.
const FEWEST_BLOCKS: usize = 16;

/// One task: some channels, all in the same group, of one sequence or of several short ones.
#[derive(Clone)]
pub struct Block {
    pub sequences: Range<usize>,
    pub channels: Range<usize>,
}

impl Block {
    /// The sequence and the first step of the chunk that a pass takes after `steps`. `forward` is
    /// the pass's direction in time.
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

    /// Aims the prefetcher at the panel after `panel`, which may be the first panel of the `next`
    /// chunk.
    #[inline(always)]
    pub fn aim(
        &self,
        prefetcher: &mut Prefetcher<TileStream>,
        panel: &Panel,
        next: (usize, usize),
    ) {
        let ((sequence, step), channel) = match panel.channels.end < self.channels.end {
            true => ((panel.sequence, panel.steps.start), panel.channels.end),
            false => (next, self.channels.start),
        };
        prefetcher.aim(sequence, step, channel, panel.steps.len());
    }
}

/// A few adjacent tiles of one chunk.
///
/// `dim` is often a multiple of 256, which puts all the rows of one tile in the same few sets and
/// banks of the cache. Visiting every tile of a panel before the next steps spreads the accesses
/// out.
#[derive(Clone, Default)]
pub struct Panel {
    pub sequence: usize,
    pub steps: Range<usize>,
    pub channels: Range<usize>,
}

impl Panel {
    /// The channels of each tile.
    #[inline(always)]
    pub fn tiles<V: Vector>(&self) -> impl ExactSizeIterator<Item = Range<usize>> + use<V> {
        pieces(self.channels.clone(), V::LANES)
    }

    /// The number of tiles.
    #[inline(always)]
    pub fn width<V: Vector>(&self) -> usize {
        (self.channels.end - self.channels.start).div_ceil(V::LANES)
    }
}

/// The blocks of an array: every pair of a range of sequences and a range of channels.
pub struct Blocks {
    sequences: Vec<Range<usize>>,
    channels: Vec<Range<usize>>,
    /// The channel ranges for the last range of sequences, which may be narrower than `channels`.
    last: Vec<Range<usize>>,
}

impl Blocks {
    /// Blocks for work in which a channel's result does not depend on its block, so that the split
    /// may depend on the thread count.
    ///
    /// Wide blocks use memory best. The last blocks are narrow, so that the threads finish
    /// together.
    pub fn for_threads(u: &View, per_group: usize, widest: usize, threads: usize) -> Self {
        let [batch, _, dim, _] = u.shape();
        let narrowest = (batch * dim / threads).min(PANEL_WIDTH);
        let mut blocks = Self::new(u, per_group, narrowest..widest, 3 * threads - 2);
        if threads > 1 {
            let wide = blocks.last.split_off(blocks.last.len().saturating_sub(threads));
            blocks.last.extend(wide.into_iter().flat_map(|wide| pieces(wide, PANEL_WIDTH)));
        }
        blocks
    }

    /// Blocks for work that sums over blocks. The split ignores the thread count, so the bits of
    /// the sums do not depend on it.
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
        let even = even.next_multiple_of(if even > PANEL_WIDTH { PANEL_WIDTH } else { MAX_LANES });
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
