//! The convolution's forward pass.

use super::Conv;
use super::padded_input::PaddedInput;
use crate::array::{Output, Prefetcher, Share, TileStream, pieces};
use crate::ops::common::{PerTile, clear_masked};
use crate::runtime::error::Result;
use crate::runtime::pages::map_pages;
use crate::runtime::plan::{Block, Blocks, CHUNK, Panel, WIDEST_BLOCK};
use crate::runtime::pool::{Cancellation, Workers};
use crate::simd::{Real, Vector, VectorKernel, math};

pub fn forward(workers: &Workers, conv: &Conv, y: &Output, final_state: &Output) -> Result<()> {
    map_pages(workers, [*y])?;
    let threads = workers.threads_for(conv.work());
    let blocks = Blocks::for_threads(&conv.x, conv.x.shape()[2], WIDEST_BLOCK, threads);
    workers.for_each(blocks.len(), conv.work(), |index, cancellation| {
        let task = Task { conv, y, final_state, block: blocks.get(index), cancellation };
        workers.isa.run_for(conv.x.dtype(), task)
    })
}

struct Task<'a> {
    conv: &'a Conv<'a>,
    y: &'a Output<'a>,
    final_state: &'a Output<'a>,
    block: Block,
    cancellation: &'a Cancellation<'a>,
}

impl VectorKernel for Task<'_> {
    type Output<T: Real> = Result<()>;

    #[inline(always)]
    fn run<V: Vector>(&self) -> Result<()> {
        let Task { conv, y, final_state, block, cancellation } = self;
        let (mut padded, mut values) = (PaddedInput::<V>::new(conv, block), [V::zero(); CHUNK]);
        let (mut state, length) = (PerTile::load(None, block, conv.history()), conv.x.shape()[1]);
        let mut prefetcher =
            Prefetcher::new([conv.x, y.view()].map(|view| TileStream::new(view, V::LANES, 1)));
        for sequence in block.sequences.clone() {
            padded.start(sequence, &mut state);
            for steps in pieces(0..length, CHUNK) {
                cancellation.check()?;
                padded.plan(&steps);
                let next = Block::next_chunk(sequence, &steps, conv.x.shape()[1], true);
                for (tile, channels) in pieces(block.channels.clone(), V::LANES).enumerate() {
                    let panel =
                        Panel { sequence, steps: steps.clone(), channels: channels.clone() };
                    block.aim(&mut prefetcher, &panel, next);
                    let values = &mut values[..steps.len()];
                    padded.load(&state[tile], steps.start, &channels, values);
                    state[tile].copy_from_slice(padded.latest());
                    padded.convolve(tile, values, Share::new(prefetcher.streams(), 0));
                    if conv.silu {
                        let (groups, rest) = values.as_chunks_mut::<4>();
                        for group in groups {
                            *group = math::silu_all(group).0;
                        }
                        for value in rest {
                            *value = math::silu(*value).0;
                        }
                    }
                    clear_masked(&padded.runs, values);
                    y.at(0, sequence).store(steps.start, &channels, values);
                }
            }
            state.store(final_state.at(0, sequence), block);
        }
        Ok(())
    }
}
