//! The scan's forward pass.

use super::Scan;
use super::inputs::{Inputs, SOFTPLUS_COST};
use super::panel_io::{PanelReader, PanelWriter, UNROLLED_STEPS};
use crate::array::{Output, Schedule, Share, TileStream, pieces};
use crate::ops::common::{Checkpoints, PerTile, TileBuffer};
use crate::runtime::error::Result;
use crate::runtime::pages::map_pages;
use crate::runtime::plan::{Block, Blocks, CHUNK, Panel};
use crate::runtime::pool::{Cancellation, Workers};
use crate::simd::{Real, Vector, VectorKernel, math, outlined};

/// States updated side by side, so that their exps overlap in the pipeline and they share each
/// step's loads.
const UNROLL: usize = 4;
/// Steps between two flushes of nearly denormal states.
pub(super) const FLUSH_EVERY: usize = 16;

/// The arrays of a forward pass, besides its inputs.
#[derive(Clone, Copy)]
pub struct Forward<'a> {
    /// `(batch, dim, n)`.
    pub final_state: Output<'a>,
    /// `(batch, length, dim)`.
    pub y: Output<'a>,
    /// `(batch, intervals, n, dim)`, with an interval that is a multiple of [`CHUNK`]. The last
    /// interval need not have a checkpoint.
    pub checkpoints: Option<Checkpoints<Output<'a>>>,
}

pub fn forward(workers: &Workers, scan: &Scan, arrays: &Forward) -> Result<()> {
    let y = Some(arrays.y).filter(|_| !scan.is_time_contiguous());
    map_pages(workers, arrays.checkpoints.map(|saved| saved.states).into_iter().chain(y))?;
    arrays.y.prefer_huge_pages();
    let threads = workers.threads_for(scan.work());
    let blocks =
        Blocks::for_threads(&scan.u, scan.channels_per_group(), scan.widest_block(), threads);
    let tasks = scan.tasks(&blocks, threads);
    workers.for_each(tasks.len(), scan.work(), |index, cancellation| {
        tasks[index].clone().try_for_each(|index| {
            let task = Task { scan, arrays, block: blocks.get(index), cancellation };
            workers.isa.run_for(scan.u.dtype(), task)
        })
    })
}

struct Task<'a> {
    scan: &'a Scan<'a>,
    arrays: &'a Forward<'a>,
    block: Block,
    cancellation: &'a Cancellation<'a>,
}

impl VectorKernel for Task<'_> {
    type Output<T: Real> = Result<()>;

    #[inline(always)]
    fn run<V: Vector>(&self) -> Result<()> {
        let Task { scan, arrays, block, cancellation } = self;
        let (n, length) = (scan.n(), scan.u.shape()[1]);
        let mut inputs = Inputs::<V>::new(scan, block, false);
        let mut states = PerTile::<V>::load(None, block, n);
        let mut prefetcher = inputs.prefetcher(&[Some(arrays.y.view())]);
        let (mut y, mut spare) =
            (TileBuffer::zeros(inputs.tiles()), TileBuffer::zeros(inputs.tiles()));
        let cost = SOFTPLUS_COST + n + usize::from(scan.z.is_some());

        for sequence in block.sequences.clone() {
            states.reload(scan.initial_state.map(|state| state.at(0, sequence)), block);
            for steps in pieces(0..length, CHUNK) {
                cancellation.check_before(inputs.chunk_work())?;
                let next = Block::next_chunk(sequence, &steps, length, true);
                inputs.load_chunk(sequence, steps.clone(), next);
                for channels in inputs.panels() {
                    block.aim(
                        &mut prefetcher,
                        &Panel { channels: channels.clone(), ..inputs.panel.clone() },
                        next,
                    );
                    let mut schedule = prefetcher.schedule(cost);
                    inputs.load_panel::<false>(channels, &mut y, schedule.share(SOFTPLUS_COST));
                    advance_all(&inputs, &mut states, &mut y, &mut spare[0], &mut schedule);
                    self.finish(&inputs, &mut y, &mut spare, schedule.share(1));
                }
                if let Some(Checkpoints { states: saved, interval }) = arrays.checkpoints
                    && (steps.end % interval == 0 || steps.end == length)
                    && steps.start / interval < saved.view().shape()[1]
                {
                    let checkpoint = saved.at(0, sequence).at(0, steps.start / interval);
                    states.store(checkpoint.transposed(), block);
                }
            }
            states.store(arrays.final_state.at(0, sequence), block);
        }
        Ok(())
    }
}

impl Task<'_> {
    /// Multiplies a panel of y by `silu(z)`, if there is a z, and writes the panel.
    #[inline(always)]
    fn finish<V: Vector>(
        &self,
        inputs: &Inputs<V>,
        y: &mut [TileBuffer<V>],
        spare: &mut [TileBuffer<V>],
        ahead: &[TileStream],
    ) {
        let Inputs { panel, runs, .. } = inputs;
        let (output, mut z) = (PanelWriter::new(&self.arrays.y, panel, runs), None);
        if let Some(given) = &self.scan.z {
            z = Some(PanelReader::new(given, panel, spare));
        }
        for t in inputs.unrolled_steps().filter(|_| z.is_some() || output.is_in_place()) {
            for tile in 0..panel.width::<V>() {
                Share::new(ahead, tile).fetch::<UNROLLED_STEPS>(t);
                let mut some = y[tile].get(t);
                if let Some(z) = &z {
                    math::gate_all(&mut some, &z.read(tile, t, &spare[tile]));
                }
                output.write(tile, t, some, &mut y[tile]);
            }
        }
        output.finish(panel, runs, y);
    }
}

/// Takes a panel's states through the chunk, adding to `y`.
#[inline(always)]
pub(super) fn advance_all<V: Vector>(
    inputs: &Inputs<V>,
    states: &mut PerTile<V>,
    y: &mut [TileBuffer<V>],
    spare: &mut TileBuffer<V>,
    schedule: &mut Schedule,
) {
    outlined!(V, {
        let (before, n) = (*schedule, inputs.b.len());
        for tile in 0..inputs.panel.width::<V>() {
            let (state, y, together) =
                (&mut states[inputs.first + tile], &mut y[tile], n - n % UNROLL);
            *schedule = before;
            let is_moderate = together > 0 && inputs.is_moderate(tile);
            for k in (0..together).step_by(UNROLL) {
                let ahead = Share::new(schedule.share(UNROLL), tile);
                match is_moderate {
                    true => advance::<V, UNROLL, true>(inputs, tile, k, state, y, spare, ahead),
                    false => advance::<V, UNROLL, false>(inputs, tile, k, state, y, spare, ahead),
                }
            }
            for k in together..n {
                inputs.decays(tile, k, spare, Share::new(schedule.share(1), tile));
                advance::<V, 1, false>(inputs, tile, k, state, y, spare, Share::new(&[], tile));
            }
        }
    })
}

/// Takes states `first..first + K` of one tile of the panel through the chunk in registers, adding
/// their share to `y`. If `K` is 1, the decays are read from `given`.
#[inline(always)]
fn advance<V: Vector, const K: usize, const IS_MODERATE: bool>(
    inputs: &Inputs<V>,
    tile: usize,
    first: usize,
    state: &mut [V],
    y: &mut TileBuffer<V>,
    given: &TileBuffer<V>,
    ahead: Share,
) {
    let (b, c) = (&inputs.b[first..][..K], &inputs.c[first..][..K]);
    let (dts, drives) = (&inputs.dt[tile], &inputs.drive[tile]);
    let (mut a, mut h) = ([V::zero(); K], [V::zero(); K]);
    a.copy_from_slice(&inputs.a[inputs.first + tile][first..][..K]);
    h.copy_from_slice(&state[first..][..K]);
    for run in &inputs.runs {
        if run.reset {
            h = [V::zero(); K];
        }
        for steps in pieces(run.steps.clone(), FLUSH_EVERY) {
            ahead.fetch_rest(&steps);
            for t in steps.start..steps.end.min(CHUNK) {
                ahead.fetch_first::<1>(t);
                let (drive, mut sum) = (drives[t], y[t]);
                let decays = if K == 1 {
                    [given[t]; K]
                } else {
                    math::decays_if::<V, K, IS_MODERATE>(dts[t], &a)
                };
                for k in 0..K {
                    h[k] = decays[k].mul_add(h[k], V::splat(b[k][t]) * drive);
                    sum = V::splat(c[k][t]).mul_add(h[k], sum);
                }
                y[t] = sum;
            }
            math::flush_all(&mut h);
        }
    }
    state[first..][..K].copy_from_slice(&h);
}
