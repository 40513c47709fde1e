//! The forward pass of Mamba-2's scan.

use super::head::{Head, load_states};
use super::span::Group;
use super::{Block, SPAN, Ssd};
use crate::array::{Matrix, Output, Prefetcher, pieces};
use crate::ops::common::{Checkpoints, Window};
use crate::runtime::error::Result;
use crate::runtime::pages::map_pages;
use crate::runtime::pool::{Cancellation, Workers};
use crate::simd::{Real, Vector, VectorKernel, math};

/// Steps between two flushes of nearly denormal states.
pub(super) const FLUSH_EVERY: usize = 8 * SPAN;

/// The arrays of a forward pass, besides its inputs.
#[derive(Clone, Copy)]
pub struct Forward<'a> {
    /// `(batch, length, heads, head_dim)`.
    pub y: Output<'a>,
    /// `(batch, heads, head_dim, n)`.
    pub final_state: Output<'a>,
    /// `(batch · intervals, heads, n, head_dim)`, with an interval that is a multiple of [`SPAN`].
    /// The last interval has no checkpoint.
    pub checkpoints: Option<Checkpoints<Output<'a>>>,
}

pub fn forward(workers: &Workers, ssd: &Ssd, arrays: &Forward) -> Result<()> {
    map_pages(workers, arrays.checkpoints.map(|saved| saved.states).into_iter().chain([arrays.y]))?;
    let threads = workers.threads_for(ssd.work());
    let blocks = ssd.blocks(if threads == 1 { 1 } else { 2 * threads });
    workers.for_each(blocks.len(), ssd.work(), |index, cancellation| {
        let task = Task { ssd, arrays, block: &blocks[index], cancellation };
        workers.isa.run_for(ssd.x.dtype(), task)
    })
}

struct Task<'a> {
    ssd: &'a Ssd<'a>,
    arrays: &'a Forward<'a>,
    block: &'a Block,
    cancellation: &'a Cancellation<'a>,
}

impl VectorKernel for Task<'_> {
    type Output<T: Real> = Result<()>;

    #[inline(always)]
    fn run<V: Vector>(&self) -> Result<()> {
        let Task { ssd, arrays, block, cancellation } = *self;
        let (n, length) = (ssd.n(), ssd.length());
        let mut states = load_states::<V>(ssd, block, ssd.initial_state);
        let (mut group, mut head) = (Group::new(n), Head::new(ssd));
        let (mut window, mut prefetcher) = (Window::default(), Prefetcher::default());
        let mut y = Matrix::<V>::zeros(SPAN, ssd.head_dim());
        let mut z = y.clone();
        let series = [Some(arrays.y.view()), ssd.z, Some(ssd.x)];

        for steps in pieces(0..length, SPAN) {
            cancellation.check()?;
            block.seek(ssd, &mut window, steps.clone());
            block.clear_masked(&window, arrays.y);
            for span in window.spans() {
                group.load(ssd, block, &span);
                for (state, h) in states.iter_mut().zip(block.heads.clone()) {
                    block.aim(&mut prefetcher, &series, &span, h, steps.end);
                    head.load(ssd, block, &span, h);
                    head.decay_scores(&group, &span);
                    head.output(ssd, &group, &span, state, &mut y, &mut prefetcher);
                    if let Some(from) = ssd.z {
                        span.load(from.at(2, h).at(0, block.sequence), &mut z);
                        let groups = y.all().as_chunks_mut::<4>().0.iter_mut();
                        for (y, z) in groups.zip(z.all().as_chunks().0) {
                            math::gate_all(y, z);
                        }
                    }
                    span.store(&y, arrays.y.at(2, h).at(0, block.sequence));
                    head.advance(&group, &span, state, &mut prefetcher);
                }
            }
            for (state, h) in states.iter_mut().zip(block.heads.clone()) {
                if steps.end % FLUSH_EVERY == 0 || steps.end == length {
                    math::flush_all(state.all());
                }
                if let Some(Checkpoints { states: saved, interval }) = arrays.checkpoints
                    && steps.end % interval == 0
                    && steps.end < length
                {
                    let row = ssd.checkpoint(block, steps.end, interval);
                    saved.at(0, row).at(0, h).store_rows(0, state, 0..n);
                }
            }
        }
        for (state, h) in states.iter().zip(block.heads.clone()) {
            arrays.final_state.at(0, block.sequence).at(0, h).transposed().store_rows(
                0,
                state,
                0..n,
            );
        }
        Ok(())
    }
}
