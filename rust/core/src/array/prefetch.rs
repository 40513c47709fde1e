//! Prefetching for tiles.

use std::ops::Range;

use super::{TILE_ROWS, View};
use crate::simd::prefetch;

/// The cache lines of a few adjacent tiles that will be needed soon.
///
/// Their rows are a page or more apart, which defeats the hardware prefetcher. A kernel therefore
/// asks for one line per step of each tile that it works on, and memory works while it computes.
pub struct Lookahead<'a> {
    /// `(batch, length, dim)`.
    view: View<'a>,
    origin: *const u8,
    /// From the lines that are asked for during one tile to those for the next.
    shift: isize,
    tiles: usize,
    lanes: usize,
    offsets: [isize; TILE_ROWS],
}

impl<'a> Lookahead<'a> {
    /// Lines that are adjacent in memory are asked for one after another.
    pub fn new(view: View<'a>, lanes: usize, tiles: usize) -> Self {
        let [_, down, across, _] = view.strides;
        // Of two lines that a vector straddles, the first came with the vector before.
        let last = ((lanes - 1) * view.dtype.size()) as isize;
        let offsets = std::array::from_fn(|i| {
            let (step, channel) = match view.is_dense_along(1) {
                true => (i % (TILE_ROWS / lanes) * lanes, i / (TILE_ROWS / lanes)),
                false => (i / tiles, i % tiles * lanes),
            };
            step as isize * down + channel as isize * across + last
        });
        Lookahead { view, origin: view.data, shift: 0, tiles, lanes, offsets }
    }

    /// Aims at `steps` steps from this step and channel on, which need not exist.
    #[inline(always)]
    pub fn aim(&mut self, sequence: usize, step: usize, channel: usize, steps: usize) {
        let [_, down, across, _] = self.view.strides;
        self.origin = self.view.address(sequence, step).wrapping_offset(channel as isize * across);
        self.shift = match self.view.is_dense_along(1) {
            true => self.lanes as isize * across,
            false => (steps >> self.tiles.ilog2()) as isize * down,
        };
    }

    #[inline(always)]
    fn lines(&self, tile: usize) -> Lines<'_> {
        Lines(self.origin.wrapping_offset(tile as isize * self.shift), &self.offsets)
    }
}

#[derive(Clone, Copy)]
struct Lines<'a>(*const u8, &'a [isize; TILE_ROWS]);

impl Lines<'_> {
    #[inline(always)]
    fn fetch<const STEPS: usize>(self, first: usize) {
        for i in 0..STEPS {
            prefetch(self.0.wrapping_offset(self.1[first + i]));
        }
    }
}

/// Deals lookaheads out among a tile's loops, in proportion to the time that each takes. Asked
/// for in a burst, lines would fill the processor's queue and stall it.
#[derive(Clone, Copy)]
pub struct Pace<'a> {
    left: &'a [Lookahead<'a>],
    count: usize,
    total: usize,
    credit: usize,
}

impl<'a> Pace<'a> {
    /// `total` is the sum of the costs that will be given to [`Pace::share`].
    #[inline(always)]
    pub fn new(all: &'a [Lookahead<'a>], total: usize) -> Self {
        Pace { left: all, count: all.len(), total, credit: total / 2 }
    }

    /// Those that a loop of this cost is to fetch.
    #[inline(always)]
    pub fn share(&mut self, cost: usize) -> &'a [Lookahead<'a>] {
        let mut taken = 0;
        self.credit += cost * self.count;
        while self.credit >= self.total && taken < self.left.len() {
            (self.credit, taken) = (self.credit - self.total, taken + 1);
        }
        let (share, left) = self.left.split_at(taken);
        self.left = left;
        share
    }
}

/// What one loop fetches during one tile. Most have one array, which then stays in registers.
#[derive(Clone, Copy)]
pub struct Share<'a> {
    first: Option<Lines<'a>>,
    rest: &'a [Lookahead<'a>],
    tile: usize,
}

impl<'a> Share<'a> {
    #[inline(always)]
    pub fn new(arrays: &'a [Lookahead<'a>], tile: usize) -> Self {
        let first = arrays.first().map(|array| array.lines(tile));
        Share { first, rest: arrays.get(1..).unwrap_or(&[]), tile }
    }

    /// Asks for the lines that are due at steps `first..first + STEPS`.
    #[inline(always)]
    pub fn fetch<const STEPS: usize>(self, first: usize) {
        self.fetch_first::<STEPS>(first);
        for array in self.rest {
            array.lines(self.tile).fetch::<STEPS>(first);
        }
    }

    /// For a loop that has no room for more. It is to call [`Share::fetch_rest`] now and then.
    #[inline(always)]
    pub fn fetch_first<const STEPS: usize>(self, first: usize) {
        if let Some(lines) = self.first {
            lines.fetch::<STEPS>(first);
        }
    }

    #[inline(always)]
    pub fn fetch_rest(self, steps: &Range<usize>) {
        for array in self.rest {
            steps.clone().for_each(|t| array.lines(self.tile).fetch::<1>(t));
        }
    }
}
