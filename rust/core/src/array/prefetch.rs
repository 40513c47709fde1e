//! Software prefetching of the data that a kernel will need next.
//!
//! Consecutive steps of a `(batch, length, ..)` array are often a page or more apart, which defeats
//! the hardware prefetcher. Asking for all of the next piece of work at once does not help either:
//! the burst fills the processor's queue of misses and stalls it. So a kernel aims a [`Prefetcher`]
//! at its next piece of work, and its loops ask for a few cache lines at a time as they compute.
//!
//! A prefetcher has one stream for each array, of the kind that suits the kernel's loops:
//!
//! - [`RowStream`], for loops with long iterations, such as the matrix products. Each call of
//!   [`Prefetcher::fetch`] asks for one whole row.
//! - [`TileStream`], for loops over the steps of a tile, which have no time or registers to spare
//!   for keeping a position. The step itself indexes a table of offsets, through a [`Share`].

use std::ops::Range;

use super::{TILE_ROWS, View};
use crate::simd::prefetch;

/// The bytes in a cache line.
const LINE: usize = 64;

/// The arrays that a kernel prefetches, and the place that it is aimed at in each.
pub struct Prefetcher<Stream = RowStream> {
    streams: Vec<Stream>,
}

impl<Stream> Prefetcher<Stream> {
    #[inline(always)]
    pub fn new(streams: impl Into<Vec<Stream>>) -> Self {
        Prefetcher { streams: streams.into() }
    }
}

impl<Stream> Default for Prefetcher<Stream> {
    /// A prefetcher that asks for nothing.
    #[inline(always)]
    fn default() -> Self {
        Self::new(Vec::new())
    }
}

/// The rows of one matrix that have yet to be asked for.
pub struct RowStream {
    next: *const u8,
    down: isize,
    rows: usize,
    bytes: usize,
}

impl Prefetcher<RowStream> {
    pub fn clear(&mut self) {
        self.streams.clear();
    }

    /// Queues some rows of a matrix, which need not exist. The matrix added last is fetched first.
    pub fn add(&mut self, matrix: View, rows: Range<usize>) {
        if matrix.is_dense_along(1) && !rows.is_empty() {
            let (next, bytes) =
                (matrix.address(rows.start, 0), matrix.shape[1] * matrix.dtype.size());
            self.streams.push(RowStream { next, down: matrix.strides[0], rows: rows.len(), bytes });
        }
    }

    /// Asks for the next row in the queue, if there is one.
    #[inline(always)]
    pub fn fetch(&mut self) {
        let Some(RowStream { next, down, rows, bytes }) = self.streams.last_mut() else { return };
        let first = next.wrapping_sub(next.addr() % LINE);
        for line in 0..(next.addr() % LINE + *bytes).div_ceil(LINE) {
            prefetch(first.wrapping_add(line * LINE));
        }
        (*next, *rows) = (next.wrapping_offset(*down), *rows - 1);
        if *rows == 0 {
            self.streams.pop();
        }
    }
}

impl Prefetcher<TileStream<'_>> {
    /// Aims at `steps` steps from this step and channel on, which need not exist.
    #[inline(always)]
    pub fn aim(&mut self, sequence: usize, step: usize, channel: usize, steps: usize) {
        for stream in &mut self.streams {
            stream.aim(sequence, step, channel, steps);
        }
    }

    /// Every stream, for a kernel that has only one loop over a tile.
    #[inline(always)]
    pub fn streams(&self) -> &[TileStream<'_>] {
        &self.streams
    }

    /// Divides the streams among several loops. `total` is the sum of the costs that those loops
    /// will give to [`Schedule::share`].
    #[inline(always)]
    pub fn schedule(&self, total: usize) -> Schedule<'_> {
        Schedule { left: &self.streams, count: self.streams.len(), total, credit: total / 2 }
    }
}

/// The cache lines of the next panel of one array. A kernel asks for one line at each step of each
/// tile of the current panel.
pub struct TileStream<'a> {
    /// `(batch, length, dim)`.
    view: View<'a>,
    origin: *const u8,
    /// The bytes from the lines that are asked for during one tile to the lines for the next tile.
    shift: isize,
    tiles: usize,
    lanes: usize,
    offsets: [isize; TILE_ROWS],
}

impl<'a> TileStream<'a> {
    /// `tiles` is the number of tiles in a panel. The offsets are ordered so that lines which are
    /// adjacent in memory are asked for one after another.
    pub fn new(view: View<'a>, lanes: usize, tiles: usize) -> Self {
        let [_, down, across, _] = view.strides;
        // A vector may straddle two lines. The first came with the previous vector, so ask for the
        // line of the last lane.
        let last = ((lanes - 1) * view.dtype.size()) as isize;
        let offsets = std::array::from_fn(|i| {
            let (step, channel) = match view.is_dense_along(1) {
                true => (i % (TILE_ROWS / lanes) * lanes, i / (TILE_ROWS / lanes)),
                false => (i / tiles, i % tiles * lanes),
            };
            step as isize * down + channel as isize * across + last
        });
        TileStream { view, origin: view.data, shift: 0, tiles, lanes, offsets }
    }

    #[inline(always)]
    fn aim(&mut self, sequence: usize, step: usize, channel: usize, steps: usize) {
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

/// Hands out a prefetcher's streams to the loops over a tile, in proportion to each loop's time.
#[derive(Clone, Copy)]
pub struct Schedule<'a> {
    left: &'a [TileStream<'a>],
    count: usize,
    total: usize,
    credit: usize,
}

impl<'a> Schedule<'a> {
    /// The streams that the next loop, which has this cost, is to fetch.
    #[inline(always)]
    pub fn share(&mut self, cost: usize) -> &'a [TileStream<'a>] {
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

/// The streams that one loop fetches during one tile. Most loops get a single stream, so the first
/// is held apart, where it can stay in registers.
#[derive(Clone, Copy)]
pub struct Share<'a> {
    first: Option<Lines<'a>>,
    rest: &'a [TileStream<'a>],
    tile: usize,
}

impl<'a> Share<'a> {
    #[inline(always)]
    pub fn new(streams: &'a [TileStream<'a>], tile: usize) -> Self {
        let first = streams.first().map(|stream| stream.lines(tile));
        Share { first, rest: streams.get(1..).unwrap_or(&[]), tile }
    }

    /// Asks for the lines that are due at steps `first..first + STEPS`.
    #[inline(always)]
    pub fn fetch<const STEPS: usize>(self, first: usize) {
        self.fetch_first::<STEPS>(first);
        for stream in self.rest {
            stream.lines(self.tile).fetch::<STEPS>(first);
        }
    }

    /// Fetches only the first stream, for an inner loop with no registers to spare. The enclosing
    /// loop must call [`Share::fetch_rest`] for the same steps.
    #[inline(always)]
    pub fn fetch_first<const STEPS: usize>(self, first: usize) {
        if let Some(lines) = self.first {
            lines.fetch::<STEPS>(first);
        }
    }

    #[inline(always)]
    pub fn fetch_rest(self, steps: &Range<usize>) {
        for stream in self.rest {
            steps.clone().for_each(|t| stream.lines(self.tile).fetch::<1>(t));
        }
    }
}
