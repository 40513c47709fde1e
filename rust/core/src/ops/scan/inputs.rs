//! Gathers a block's inputs into vectors, which both passes do before the recurrence.

use std::f64::consts::LOG2_E;
use std::ops::Range;

use super::Scan;
use super::panel_io::{PanelReader, UNROLLED_STEPS};
use crate::array::{Prefetcher, Share, TileStream, View, pieces};
use crate::ops::common::{PerTile, Run, Tile, TileBuffer};
use crate::runtime::plan::{Block, CHUNK, PANEL_TILES, Panel};
use crate::simd::{Real, Vector, math};

/// The time of one step's softplus, where a state update or the gate takes 1.
pub const SOFTPLUS_COST: usize = 2;

/// The inputs of one block, at the current chunk and panel. Each `Vec<TileBuffer>` has a buffer for
/// each tile of the panel.
pub struct Inputs<'a, V: Vector> {
    scan: &'a Scan<'a>,
    block: &'a Block,
    /// `A log2(e)`, so that the decay is a power of two.
    pub a: PerTile<V>,
    /// The largest magnitude in `a`, for each tile.
    largest_a: Vec<V>,
    pub d: PerTile<V>,
    bias: PerTile<V>,
    /// The block's group of B and of C, as `(batch, length, n)`.
    groups: [View<'a>; 2],
    group_prefetcher: Prefetcher<TileStream<'a>>,

    pub panel: Panel,
    /// The index of the panel's first tile among the block's tiles.
    pub first: usize,
    pub runs: Vec<Run>,
    /// Indexed by state, then step, as is `c`.
    pub b: Vec<Tile<V::Scalar>>,
    pub c: Vec<Tile<V::Scalar>>,
    spare: Vec<V>,

    pub dt: Vec<TileBuffer<V>>,
    largest_dt: [V; PANEL_TILES],
    /// The term that drives the state, and that B multiplies: `dt u`, or `u` without `scale_input`.
    pub drive: Vec<TileBuffer<V>>,
    /// `u` and `slope`, the derivative of the softplus, are kept only for the backward pass.
    pub u: Vec<TileBuffer<V>>,
    pub slope: Vec<TileBuffer<V>>,
}

impl<'a, V: Vector> Inputs<'a, V> {
    #[inline(always)]
    pub fn new(scan: &'a Scan, block: &'a Block, is_backward: bool) -> Self {
        let (n, dim) = (scan.n(), scan.u.shape()[2]);
        let mut a = PerTile::load(Some(scan.a), block, n);
        a.scale(LOG2_E);
        let mut largest_a = vec![V::zero(); block.channels.len().div_ceil(V::LANES)];
        for (tile, largest) in largest_a.iter_mut().enumerate() {
            for &rate in &a[tile] {
                *largest = math::larger(*largest, rate);
            }
        }
        let group = |all: View<'a>| all.at(2, block.channels.start / (dim / all.shape()[2]));
        let groups = [scan.b, scan.c].map(group);
        // With few states, many steps of B or C share a cache line, and need no prefetching.
        let is_far = |group: &&View| 2 * n > V::LANES && group.shape()[1] > 1;
        let tiles = block.channels.len().div_ceil(V::LANES).next_power_of_two().min(PANEL_TILES);
        let tiles = if scan.is_time_contiguous() { 1 } else { tiles };
        let kept = if is_backward { tiles } else { 0 };
        Inputs {
            scan,
            block,
            a,
            largest_a,
            d: PerTile::load(scan.d, block, 1),
            bias: PerTile::load(scan.delta_bias, block, 1),
            groups,
            group_prefetcher: Prefetcher::new(
                (groups.iter().filter(is_far))
                    .map(|&group| TileStream::new(group, V::LANES, 1))
                    .collect::<Vec<_>>(),
            ),
            panel: Panel::default(),
            first: 0,
            runs: Vec::new(),
            b: vec![[V::Scalar::default(); CHUNK]; n],
            c: vec![[V::Scalar::default(); CHUNK]; n],
            spare: vec![V::zero(); n],
            dt: TileBuffer::zeros(tiles),
            largest_dt: [V::zero(); PANEL_TILES],
            drive: TileBuffer::zeros(tiles),
            u: TileBuffer::zeros(kept),
            slope: TileBuffer::zeros(kept),
        }
    }

    /// The tiles in a full panel.
    #[inline(always)]
    pub fn tiles(&self) -> usize {
        self.dt.len()
    }

    /// The channels of each panel.
    #[inline(always)]
    pub fn panels(&self) -> impl Iterator<Item = Range<usize>> + use<V> {
        pieces(self.block.channels.clone(), self.tiles() * V::LANES)
    }

    /// The first step of each [`UNROLLED_STEPS`] steps of the chunk.
    #[inline(always)]
    pub fn unrolled_steps(&self) -> impl Iterator<Item = usize> + use<V> {
        (0..self.panel.steps.len().min(CHUNK).div_ceil(UNROLLED_STEPS))
            .map(|group| group * UNROLLED_STEPS)
    }

    /// The number of state updates in a chunk.
    #[inline(always)]
    pub fn chunk_work(&self) -> usize {
        CHUNK * self.block.channels.len() * self.b.len()
    }

    /// A prefetcher for u, delta, z and the `others`, which are `(batch, length, dim)` too.
    pub fn prefetcher(&self, others: &[Option<View<'a>>]) -> Prefetcher<TileStream<'a>> {
        let own = [Some(self.scan.u), Some(self.scan.delta), self.scan.z];
        let views = own.iter().chain(others).flatten();
        let streams = views.map(|&view| TileStream::new(view, V::LANES, self.tiles()));
        Prefetcher::new(streams.collect::<Vec<_>>())
    }

    /// Loads a chunk's runs, B and C. `next` is the sequence and the first step of the chunk to
    /// prefetch.
    #[inline(always)]
    pub fn load_chunk(&mut self, sequence: usize, steps: Range<usize>, next: (usize, usize)) {
        let length = self.scan.u.shape()[1];
        self.scan.masks.runs(sequence * length + steps.start, steps.len(), &mut self.runs);
        for (from, to) in self.groups.iter().zip([&mut self.b, &mut self.c]) {
            let from = from.at(0, sequence).transposed();
            if let Some(whole) = from.in_place::<V>(&(0..to.len()), &steps, 1) {
                for (k, to) in to.iter_mut().enumerate() {
                    for piece in 0..steps.len() / V::LANES {
                        whole.read::<1>(k, piece)[0].store(&mut to[piece * V::LANES..]);
                    }
                }
                continue;
            }
            for some in pieces(steps.clone(), V::LANES) {
                from.load(0, &some, &mut self.spare);
                for k in 0..to.len() {
                    self.spare[k].store(&mut to[k][some.start - steps.start..]);
                }
            }
        }
        self.group_prefetcher.aim(next.0, next.1, 0, 0);
        self.panel = Panel { sequence, steps, channels: 0..0 };
    }

    /// Loads a panel of the current chunk, and initialises `y` with the skip term `D u`.
    #[inline(always)]
    pub fn load_panel<const BACKWARD: bool>(
        &mut self,
        channels: Range<usize>,
        y: &mut [TileBuffer<V>],
        ahead: &[TileStream],
    ) {
        let Scan { delta_softplus, scale_input, d: given_d, .. } = *self.scan;
        self.first = (channels.start - self.block.channels.start) / V::LANES;
        self.panel.channels = channels;
        let u = PanelReader::new(&self.scan.u, &self.panel, &mut self.drive);
        let delta = PanelReader::new(&self.scan.delta, &self.panel, &mut self.dt);
        let groups_ahead =
            Share::new(if self.first == 0 { self.group_prefetcher.streams() } else { &[] }, 0);
        // With few states, finding the bound for `is_moderate` would cost more than it saves.
        let is_bounded = self.b.len() >= UNROLLED_STEPS;
        self.largest_dt = [V::constant(if is_bounded { 0.0 } else { f64::INFINITY }); PANEL_TILES];
        for t in self.unrolled_steps() {
            groups_ahead.fetch::<UNROLLED_STEPS>(t);
            for tile in 0..self.panel.width::<V>() {
                Share::new(ahead, tile).fetch::<UNROLLED_STEPS>(t);
                let (bias, d) = (self.bias[self.first + tile][0], self.d[self.first + tile][0]);
                let (mut dt, u) =
                    (delta.read(tile, t, &self.dt[tile]), u.read(tile, t, &self.drive[tile]));
                for i in 0..UNROLLED_STEPS {
                    dt[i] = dt[i] + bias;
                }
                if delta_softplus {
                    let slopes;
                    (dt, slopes) = math::softplus_all(dt);
                    if BACKWARD {
                        self.slope[tile].set(t, slopes);
                    }
                }
                let (mut drive, mut skip) = (u, [V::zero(); UNROLLED_STEPS]);
                for i in (0..UNROLLED_STEPS).filter(|_| scale_input) {
                    drive[i] = dt[i] * u[i];
                }
                for i in (0..UNROLLED_STEPS).filter(|_| given_d.is_some()) {
                    skip[i] = d * u[i];
                }
                for i in (0..UNROLLED_STEPS).filter(|_| is_bounded) {
                    self.largest_dt[tile] = math::larger(self.largest_dt[tile], dt[i]);
                }
                self.dt[tile].set(t, dt);
                self.drive[tile].set(t, drive);
                y[tile].set(t, skip);
                if BACKWARD {
                    self.u[tile].set(t, u);
                }
            }
        }
    }

    /// Whether every `dt a` in this tile of the panel is within [`math::MODERATE`] of 0, or NaN, so
    /// that exp needs no guard against overflow.
    #[inline(always)]
    pub fn is_moderate(&self, tile: usize) -> bool {
        let largest = self.largest_dt[tile] * self.largest_a[self.first + tile];
        let excess = largest.if_below(V::constant(math::MODERATE), V::zero(), V::constant(1.0));
        excess.lanes().iter().fold(true, |all, lane| all & (lane.to_f64() == 0.0))
    }

    /// Computes the decay of state `k` at each step. This is for a state that is processed alone:
    /// its exps cannot overlap with other states', so they overlap across steps instead.
    #[inline(always)]
    pub fn decays(&self, tile: usize, k: usize, decays: &mut TileBuffer<V>, ahead: Share) {
        let (a, dt) = (self.a[self.first + tile][k], &self.dt[tile]);
        for t in self.unrolled_steps() {
            ahead.fetch::<UNROLLED_STEPS>(t);
            decays.set(t, math::decays(a, &dt.get::<UNROLLED_STEPS>(t)));
        }
    }
}
