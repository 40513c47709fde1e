//! The convolution's backward pass, which takes the chunks from last to first.

use super::Conv;
use super::padded_input::{HistorySource, PaddedInput};
use crate::array::{Output, Prefetcher, Share, TileStream, View, pieces};
use crate::ops::common::{GradientSums, PerTile, Tile, clear_masked};
use crate::runtime::error::Result;
use crate::runtime::pages::map_pages;
use crate::runtime::plan::{Block, Blocks, CHUNK, Panel, WIDEST_BLOCK};
use crate::runtime::pool::{Cancellation, Workers};
use crate::simd::{Real, Vector, VectorKernel, math, with_precision};

/// The arrays of a backward pass, besides the operator's inputs.
#[derive(Clone, Copy)]
pub struct Backward<'a> {
    pub grad_y: View<'a>,
    pub grad_final_state: Option<View<'a>>,
    pub grad: Gradients<'a>,
}

/// The gradients to write. Each has the name and the shape of an input in [`Conv`].
#[derive(Clone, Copy)]
pub struct Gradients<'a> {
    pub x: Output<'a>,
    pub weight: Output<'a>,
    pub bias: Option<Output<'a>>,
    pub initial_state: Option<Output<'a>>,
}

pub fn backward(workers: &Workers, conv: &Conv, arrays: &Backward) -> Result<()> {
    map_pages(workers, [arrays.grad.x])?;
    with_precision!(conv.x.dtype(), T => backward_as::<T>(workers, conv, arrays))
}

fn backward_as<T: Real>(workers: &Workers, conv: &Conv, arrays: &Backward) -> Result<()> {
    let [dim, width, ..] = conv.weight.shape();
    let blocks = Blocks::for_sums(&conv.x, dim, WIDEST_BLOCK);
    let mut totals = [width, 1].map(|count| GradientSums::<T>::zeros(dim, count));
    workers.reduce(
        blocks.len(),
        conv.work().saturating_mul(2),
        |index, cancellation| {
            let task = Task { conv, arrays, block: blocks.get(index), cancellation };
            workers.isa.run_as::<T, _>(task)
        },
        |index, parts| {
            for (total, part) in totals.iter_mut().zip(&parts) {
                total.add(blocks.get(index).channels.start, part);
            }
        },
    )?;
    totals[0].write(&arrays.grad.weight);
    arrays.grad.bias.inspect(|bias| totals[1].write(bias));
    Ok(())
}

struct Task<'a> {
    conv: &'a Conv<'a>,
    arrays: &'a Backward<'a>,
    block: Block,
    cancellation: &'a Cancellation<'a>,
}

impl VectorKernel for Task<'_> {
    type Output<T: Real> = Result<[GradientSums<T>; 2]>;

    /// Returns the block's share of the gradients of the weight and the bias.
    #[inline(always)]
    fn run<V: Vector>(&self) -> Result<[GradientSums<V::Scalar>; 2]> {
        let Task { conv, arrays, block, cancellation } = self;
        let (mut padded, history) = (PaddedInput::<V>::new(conv, block), conv.history());
        let (mut initial, mut before) =
            (PerTile::load(None, block, history), vec![V::zero(); history]);
        let mut grad_state = PerTile::<V>::load(None, block, history);
        let mut grad_weight = PerTile::<V>::load(None, block, history + 1);
        let mut grad_bias = PerTile::<V>::load(None, block, 1);
        let [mut values, mut grad_y]: [Tile<V>; 2] = [[V::zero(); CHUNK]; 2];
        let mut prefetcher = Prefetcher::new(
            [conv.x, arrays.grad_y, arrays.grad.x.view()]
                .map(|view| TileStream::new(view, V::LANES, 1)),
        );
        let mut grad_padded = Vec::new();

        for sequence in block.sequences.clone() {
            padded.start(sequence, &mut initial);
            grad_state.reload(arrays.grad_final_state.map(|state| state.at(0, sequence)), block);
            let (y, x) = (arrays.grad_y.at(0, sequence), arrays.grad.x.at(0, sequence));
            for steps in pieces(0..conv.x.shape()[1], CHUNK).rev() {
                cancellation.check()?;
                padded.plan(&steps);
                let next = Block::next_chunk(sequence, &steps, conv.x.shape()[1], false);
                let sources = padded.sources(steps.start);
                for (tile, channels) in pieces(block.channels.clone(), V::LANES).enumerate() {
                    let panel =
                        Panel { sequence, steps: steps.clone(), channels: channels.clone() };
                    block.aim(&mut prefetcher, &panel, next);
                    for (slot, source) in before.chunks_mut(1).zip(&sources) {
                        match *source {
                            HistorySource::Zero => slot[0] = V::zero(),
                            HistorySource::Initial(index) => slot[0] = initial[tile][index],
                            HistorySource::Step(t) => padded.x.load(t, &channels, slot),
                        }
                    }
                    let (values, grad_y) = (&mut values[..steps.len()], &mut grad_y[..steps.len()]);
                    padded.load(&before, steps.start, &channels, values);
                    y.load(steps.start, &channels, grad_y);
                    padded.convolve(tile, values, Share::new(prefetcher.streams(), 0));
                    if conv.silu {
                        for (grad_y, value) in grad_y.iter_mut().zip(&*values) {
                            *grad_y = *grad_y * math::silu(*value).1;
                        }
                    }

                    grad_padded.clear();
                    grad_padded.resize(padded.values.len() - history, V::zero());
                    grad_padded.extend_from_slice(&grad_state[tile]);
                    for (run, &start) in padded.runs.iter().zip(&padded.starts) {
                        let grad_y = &grad_y[run.steps.clone()];
                        for (tap, &weight) in padded.weight[tile].iter().enumerate() {
                            let window = start - history + tap..;
                            let seen =
                                padded.values[window.clone()].iter().zip(&mut grad_padded[window]);
                            let mut sum = V::zero();
                            for (&grad_y, (&value, grad_value)) in grad_y.iter().zip(seen) {
                                sum = grad_y.mul_add(value, sum);
                                *grad_value = grad_y.mul_add(weight, *grad_value);
                            }
                            grad_weight[tile][tap] = grad_weight[tile][tap] + sum;
                        }
                        let mut sum = V::zero();
                        for &grad_y in grad_y {
                            sum = sum + grad_y;
                        }
                        grad_bias[tile][0] = grad_bias[tile][0] + sum;
                    }
                    grad_state[tile].copy_from_slice(&grad_padded[..history]);
                    for (run, &start) in padded.runs.iter().zip(&padded.starts) {
                        values[run.steps.clone()]
                            .copy_from_slice(&grad_padded[start..][..run.steps.len()]);
                    }
                    clear_masked(&padded.runs, values);
                    x.store(steps.start, &channels, values);
                }
            }
            if let Some(initial) = arrays.grad.initial_state {
                grad_state.store(initial.at(0, sequence), block);
            }
        }
        Ok([grad_weight.sums(block), grad_bias.sums(block)])
    }
}
