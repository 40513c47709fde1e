//! Lays out a chunk's inputs so that masks and resets need no special case in the convolution.
//!
//! The layout starts with the history: the `width - 1` inputs before the chunk. The chunk's
//! unmasked steps follow, with `width - 1` zeros inserted before each reset.

use std::ops::Range;

use super::Conv;
use crate::array::{Share, View};
use crate::ops::common::{PerTile, Run};
use crate::runtime::plan::Block;
use crate::simd::Vector;

/// Where one value of the history before a chunk comes from.
#[derive(Clone, Copy)]
pub enum HistorySource {
    Zero,
    Initial(usize),
    Step(usize),
}

/// The padded input of one tile of one chunk, with the block's parameters.
pub struct PaddedInput<'a, V> {
    conv: &'a Conv<'a>,
    block: &'a Block,
    sequence: usize,
    /// `(length, dim)`: the current sequence's input.
    pub x: View<'a>,
    pub weight: PerTile<V>,
    bias: PerTile<V>,
    pub runs: Vec<Run>,
    /// The index in `values` at which each run starts.
    pub starts: Vec<usize>,
    pub values: Vec<V>,
}

impl<'a, V: Vector> PaddedInput<'a, V> {
    #[inline(always)]
    pub fn new(conv: &'a Conv, block: &'a Block) -> Self {
        PaddedInput {
            conv,
            block,
            sequence: block.sequences.start,
            x: conv.x.at(0, block.sequences.start),
            weight: PerTile::load(Some(conv.weight), block, conv.history() + 1),
            bias: PerTile::load(conv.bias, block, 1),
            runs: Vec::new(),
            starts: Vec::new(),
            values: Vec::new(),
        }
    }

    /// Moves to a new sequence, and loads its initial state into `state`.
    #[inline(always)]
    pub fn start(&mut self, sequence: usize, state: &mut PerTile<V>) {
        (self.sequence, self.x) = (sequence, self.conv.x.at(0, sequence));
        state.reload(self.conv.initial_state.map(|state| state.at(0, sequence)), self.block);
    }

    /// Lays out a chunk, for all of its tiles. [`PaddedInput::load`] never overwrites the zeros
    /// that this puts before each reset.
    #[inline(always)]
    pub fn plan(&mut self, steps: &Range<usize>) {
        let first = self.sequence * self.x.shape()[0] + steps.start;
        self.conv.masks.runs(first, steps.len(), &mut self.runs);
        self.starts.clear();
        let mut end = self.conv.history();
        for run in &self.runs {
            end += if run.reset { self.conv.history() } else { 0 };
            self.starts.push(end);
            end += run.steps.len();
        }
        self.values.clear();
        self.values.resize(end, V::zero());
    }

    /// Finds where the history of the planned chunk comes from. The chunk starts at `step`. The
    /// backward pass needs this because it visits a chunk before the earlier chunks.
    pub fn sources(&self, step: usize) -> Vec<HistorySource> {
        let (masks, first) = (self.conv.masks, self.sequence * self.x.shape()[0]);
        let (mut sources, mut missing) =
            (vec![HistorySource::Zero; self.conv.history()], self.conv.history());
        // A fully masked chunk reads no history. Skipping the search keeps the time linear in the
        // length of the padding.
        if self.runs.is_empty() {
            return sources;
        }
        for t in (0..step).rev().filter(|t| masks.is_unmasked(first + t)).take(missing) {
            missing -= 1;
            sources[missing] = HistorySource::Step(t);
            if masks.is_reset(first + t) {
                return sources;
            }
        }
        let found = sources.len() - missing;
        (0..missing).for_each(|slot| sources[slot] = HistorySource::Initial(slot + found));
        sources
    }

    /// Copies in the history and one tile of `x`. `spare` is scratch space of the chunk's length.
    #[inline(always)]
    pub fn load(&mut self, history: &[V], step: usize, channels: &Range<usize>, spare: &mut [V]) {
        self.values[..history.len()].copy_from_slice(history);
        self.x.load(step, channels, spare);
        for (run, &start) in self.runs.iter().zip(&self.starts) {
            self.values[start..][..run.steps.len()].copy_from_slice(&spare[run.steps.clone()]);
        }
    }

    /// The last `width - 1` values, which are the next chunk's history.
    #[inline(always)]
    pub fn latest(&self) -> &[V] {
        &self.values[self.values.len() - self.conv.history()..]
    }

    /// Writes each unmasked step's result, before the activation.
    #[inline(always)]
    pub fn convolve(&self, tile: usize, results: &mut [V], ahead: Share) {
        let (weight, bias) = (&self.weight[tile], self.bias[tile][0]);
        for (run, &start) in self.runs.iter().zip(&self.starts) {
            let windows = self.values[start + 1 - weight.len()..].windows(weight.len());
            for (t, window) in run.steps.clone().zip(windows) {
                ahead.fetch::<1>(t);
                let mut sum = bias;
                for (&weight, &value) in weight.iter().zip(window) {
                    sum = weight.mul_add(value, sum);
                }
                results[t] = sum;
            }
        }
    }
}
