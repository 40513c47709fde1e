//! The scan's backward pass. It takes the chunks from last to first, and recomputes each chunk's
//! states from the state before the chunk.

use super::Scan;
use super::backward_panel::BackwardPass;
use super::forward::advance_all;
use super::inputs::{Inputs, SOFTPLUS_COST};
use super::totals::{PartialSums, PerStep, Totals};
use crate::array::{Output, Prefetcher, TileStream, View, pieces};
use crate::ops::common::{Checkpoints, PerTile, TileBuffer};
use crate::runtime::error::Result;
use crate::runtime::pages::map_pages;
use crate::runtime::plan::{Block, Blocks, CHUNK, Panel};
use crate::runtime::pool::{Cancellation, Workers};
use crate::simd::{Real, Vector, VectorKernel, with_precision};

/// The arrays of a backward pass, besides the operator's inputs.
#[derive(Clone, Copy)]
pub struct Backward<'a> {
    pub checkpoints: Checkpoints<View<'a>>,
    pub grad_y: View<'a>,
    pub grad_final_state: Option<View<'a>>,
    pub grad: Gradients<'a>,
}

/// The gradients to write. Each has the name and the shape of an input in [`Scan`].
#[derive(Clone, Copy)]
pub struct Gradients<'a> {
    pub u: Output<'a>,
    pub delta: Output<'a>,
    pub a: Output<'a>,
    pub b: Output<'a>,
    pub c: Output<'a>,
    pub d: Option<Output<'a>>,
    pub z: Option<Output<'a>>,
    pub delta_bias: Option<Output<'a>>,
    pub initial_state: Option<Output<'a>>,
}

pub fn backward(workers: &Workers, scan: &Scan, arrays: &Backward) -> Result<()> {
    assert!(arrays.checkpoints.interval.is_multiple_of(CHUNK));
    let large = arrays.grad.z.into_iter().chain([arrays.grad.u, arrays.grad.delta]);
    large.clone().for_each(|array| array.prefer_huge_pages());
    let large = large.filter(|_| !scan.is_time_contiguous());
    map_pages(workers, large.chain([arrays.grad.b, arrays.grad.c]))?;
    with_precision!(scan.u.dtype(), T => backward_as::<T>(workers, scan, arrays))
}

fn backward_as<T: Real>(workers: &Workers, scan: &Scan, arrays: &Backward) -> Result<()> {
    let blocks = Blocks::for_sums(&scan.u, scan.channels_per_group(), scan.widest_block());
    let mut totals = Totals::<T>::new(scan, arrays);
    let work = scan.work().saturating_mul(3);
    let tasks = scan.tasks(&blocks, workers.threads_for(work));
    workers.reduce(
        tasks.len(),
        work,
        |index, cancellation| {
            let task = |index| Task { scan, arrays, block: blocks.get(index), cancellation };
            let each = tasks[index].clone().map(task);
            each.map(|task| workers.isa.run_as::<T, _>(task)).collect::<Result<Vec<_>>>()
        },
        |index, parts| {
            for (index, part) in tasks[index].clone().zip(parts) {
                totals.add(blocks.get(index), part);
            }
        },
    )?;
    totals.write(workers)
}

struct Task<'a> {
    scan: &'a Scan<'a>,
    arrays: &'a Backward<'a>,
    block: Block,
    cancellation: &'a Cancellation<'a>,
}

impl VectorKernel for Task<'_> {
    type Output<T: Real> = Result<PartialSums<T>>;

    #[inline(always)]
    fn run<V: Vector>(&self) -> Result<PartialSums<V::Scalar>> {
        let Task { scan, arrays, block, cancellation } = self;
        let (n, [_, length, dim, _]) = (scan.n(), scan.u.shape());
        let mut inputs = Inputs::<V>::new(scan, block, true);
        let mut grad = BackwardPass::new(scan, arrays, block, inputs.tiles());
        let interval = arrays.checkpoints.interval;
        // The states before each chunk of the current checkpoint interval.
        let mut starts = vec![PerTile::load(None, block, n); interval.min(length).div_ceil(CHUNK)];
        let written = [Some(arrays.grad.u), Some(arrays.grad.delta), arrays.grad.z];
        let [u, delta, z] = written.map(|output| output.map(|output| output.view()));
        let mut prefetcher = inputs.prefetcher(&[Some(arrays.grad_y), u, delta, z]);

        // A block that covers a whole group writes the group's gradient of B or C directly. A
        // smaller block returns its share, to be summed.
        let shared = [arrays.grad.b, arrays.grad.c].map(|output| {
            let per_group = dim / output.view().shape()[2];
            (output.at(2, block.channels.start / per_group), block.channels.len() < per_group)
        });
        let part = || PerStep::zeros(block.sequences.len(), length, n);
        let mut per_step = shared.map(|(_, is_part)| is_part.then(part));

        for (index, sequence) in block.sequences.clone().enumerate() {
            grad.state.reload(arrays.grad_final_state.map(|last| last.at(0, sequence)), block);
            for steps in pieces(0..length, CHUNK).rev() {
                cancellation.check_before(inputs.chunk_work())?;
                if steps.end == length || steps.end % interval == 0 {
                    self.recompute_states(
                        sequence,
                        steps.start,
                        &mut inputs,
                        &mut starts,
                        &mut prefetcher,
                    )?;
                }
                let next = Block::next_chunk(sequence, &steps, length, false);
                inputs.load_chunk(sequence, steps.clone(), next);
                for channels in inputs.panels() {
                    block.aim(
                        &mut prefetcher,
                        &Panel { channels: channels.clone(), ..inputs.panel.clone() },
                        next,
                    );
                    let mut schedule = prefetcher.schedule(grad.cost());
                    inputs.load_panel::<true>(
                        channels,
                        &mut grad.replayed_y,
                        schedule.share(SOFTPLUS_COST),
                    );
                    grad.run(&inputs, &starts[steps.start % interval / CHUNK], schedule);
                }
                let mut parts = per_step.iter_mut();
                grad.store_sums(&shared.map(|(whole, _)| match parts.next() {
                    Some(Some(part)) => part.chunk_mut(index, &steps),
                    _ => whole.at(0, sequence).part(0, steps.clone()).transposed(),
                }));
            }
            if let Some(initial) = arrays.grad.initial_state {
                grad.state.store(initial.at(0, sequence), block);
            }
        }
        let per_channel = [grad.a.sums(block), grad.d.sums(block), grad.bias.sums(block)];
        Ok(PartialSums { per_channel, per_step })
    }
}

impl Task<'_> {
    /// Fills `starts` by running forward to the chunk at step `last`, from the checkpoint before
    /// that chunk or from the initial state.
    #[inline(always)]
    fn recompute_states<V: Vector>(
        &self,
        sequence: usize,
        last: usize,
        inputs: &mut Inputs<V>,
        starts: &mut [PerTile<V>],
        prefetcher: &mut Prefetcher<TileStream>,
    ) -> Result<()> {
        let Task { scan, arrays, block, cancellation } = self;
        let Checkpoints { states, interval } = arrays.checkpoints;
        let saved = match last / interval {
            0 => scan.initial_state.map(|state| state.at(0, sequence)),
            past => Some(states.at(0, sequence).at(0, past - 1).transposed()),
        };
        starts[0].reload(saved, block);
        for (chunk, steps) in pieces(last - last % interval..last, CHUNK).enumerate() {
            cancellation.check()?;
            let next = (sequence, steps.end);
            inputs.load_chunk(sequence, steps, next);
            let (before, after) = starts.split_at_mut(chunk + 1);
            after[0].clone_from(&before[chunk]);
            let mut buffers = TileBuffer::zeros(inputs.tiles() + 1);
            let (spare, y) = buffers.split_at_mut(1);
            for channels in inputs.panels() {
                block.aim(
                    prefetcher,
                    &Panel { channels: channels.clone(), ..inputs.panel.clone() },
                    next,
                );
                let mut schedule = prefetcher.schedule(SOFTPLUS_COST + scan.n());
                inputs.load_panel::<false>(channels, y, schedule.share(SOFTPLUS_COST));
                advance_all(inputs, &mut after[0], y, &mut spare[0], &mut schedule);
            }
        }
        Ok(())
    }
}
