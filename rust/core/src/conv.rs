//! The causal depthwise convolution, with the scan's masks and resets.
//!
//! The inputs that a chunk can see are laid out on a tape: the history before it, then its unmasked
//! steps, with a history of zeros ahead of each reset. On the tape the convolution is a plain one.

use std::marker::PhantomData;
use std::ops::Range;

use crate::array::{DType, Lookahead, Output, View};
use crate::error::Result;
use crate::plan::{Block, Blocks, CHUNK, PerStrip, Run, Steps, Strip, Sums, clear_masked, pieces};
use crate::pool::{Stop, Workers};
use crate::simd::{Kernel, Real, Simd, Vector, math};

/// The arguments that the forward and backward passes share.
#[derive(Clone, Copy)]
pub struct Conv<'a> {
    /// `(batch, length, dim)`. Arithmetic is in `f64` if this is.
    pub x: View<'a>,
    /// `(dim, width)`, with the last tap on the newest step.
    pub weight: View<'a>,
    /// `(dim)`.
    pub bias: Option<View<'a>>,
    /// `(batch, dim, width - 1)`: earlier inputs, oldest first.
    pub initial_state: Option<View<'a>>,
    pub silu: bool,
    pub steps: Steps<'a>,
}

/// The gradients of a backward pass. Each has the shape of what it is named after.
#[derive(Clone, Copy)]
pub struct Backward<'a> {
    pub y: View<'a>,
    pub final_state: Option<View<'a>>,
    pub x: Output<'a>,
    pub weight: Output<'a>,
    pub bias: Option<Output<'a>>,
    pub initial_state: Option<Output<'a>>,
}

impl Conv<'_> {
    fn history(&self) -> usize {
        self.weight.shape()[1] - 1
    }

    fn work(&self) -> usize {
        let [batch, length, dim, _] = self.x.shape();
        (batch * length.max(1) * dim).saturating_mul(self.weight.shape()[1])
    }
}

pub fn forward(workers: &Workers, conv: &Conv, y: &Output, final_state: &Output) -> Result<()> {
    y.prefer_huge_pages();
    let blocks = Blocks::for_threads(&conv.x, conv.x.shape()[2], workers.threads_for(conv.work()));
    workers.for_each(blocks.len(), conv.work(), |index, stop| {
        let task = Task { conv, block: blocks.get(index), stop };
        match conv.x.dtype() {
            DType::F64 => workers.isa.run((task, [y, final_state], PhantomData::<f64>)),
            _ => workers.isa.run((task, [y, final_state], PhantomData::<f32>)),
        }
    })
}

pub fn backward(workers: &Workers, conv: &Conv, grads: &Backward) -> Result<()> {
    grads.x.prefer_huge_pages();
    match conv.x.dtype() {
        DType::F64 => backward_as::<f64>(workers, conv, grads),
        _ => backward_as::<f32>(workers, conv, grads),
    }
}

fn backward_as<T: Real>(workers: &Workers, conv: &Conv, grads: &Backward) -> Result<()> {
    let [dim, width, ..] = conv.weight.shape();
    let blocks = Blocks::for_sums(&conv.x, dim);
    let mut totals = [width, 1].map(|count| Sums::<T>::zeros(dim, count));
    workers.reduce(
        blocks.len(),
        conv.work().saturating_mul(2),
        |index, stop| {
            let task = Task { conv, block: blocks.get(index), stop };
            workers.isa.run((task, grads, PhantomData::<T>))
        },
        |index, parts| {
            for (total, part) in totals.iter_mut().zip(&parts) {
                total.add(blocks.get(index).channels.start, part);
            }
        },
    )?;
    totals[0].write(&grads.weight);
    grads.bias.inspect(|bias| totals[1].write(bias));
    Ok(())
}

struct Task<'a> {
    conv: &'a Conv<'a>,
    block: Block,
    stop: &'a Stop<'a>,
}

impl<T: Real> Kernel for (Task<'_>, [&Output<'_>; 2], PhantomData<T>) {
    type Output = Result<()>;

    #[inline(always)]
    fn run<S: Simd>(self) -> Result<()> {
        self.0.forward::<T::Vector<S>>(self.1)
    }
}

impl<T: Real> Kernel for (Task<'_>, &Backward<'_>, PhantomData<T>) {
    type Output = Result<[Sums<T>; 2]>;

    #[inline(always)]
    fn run<S: Simd>(self) -> Self::Output {
        self.0.backward::<T::Vector<S>>(self.1)
    }
}

impl Task<'_> {
    #[inline(always)]
    fn forward<V: Vector>(&self, [y, final_state]: [&Output; 2]) -> Result<()> {
        let Task { conv, block, stop } = self;
        let (mut tape, mut values) = (Tape::<V>::new(conv, block), [V::zero(); CHUNK]);
        let mut state = tape.initial_state();
        let y = y.at(0, block.sequence);
        let mut ahead = [tape.x, y.view()].map(|view| Lookahead::new(view, V::LANES));
        for steps in pieces(0..conv.x.shape()[1], CHUNK) {
            stop.check()?;
            tape.plan(&steps);
            for (strip, channels) in pieces(block.channels.clone(), V::LANES).enumerate() {
                block.aim(&mut ahead, &channels, steps.start, steps.end);
                let values = &mut values[..steps.len()];
                tape.load(&state[strip], steps.start, &channels, values);
                state[strip].copy_from_slice(tape.latest());
                tape.convolve(strip, values, &ahead);
                if conv.silu {
                    for value in values.iter_mut() {
                        *value = math::silu(*value).0;
                    }
                }
                clear_masked(&tape.runs, values);
                y.store(steps.start, &channels, values);
            }
        }
        state.store(final_state.at(0, block.sequence), block);
        Ok(())
    }

    /// Gives the block's share of the gradients of the weight and the bias.
    #[inline(always)]
    fn backward<V: Vector>(&self, grads: &Backward) -> Result<[Sums<V::Scalar>; 2]> {
        let Task { conv, block, stop } = self;
        let (mut tape, history) = (Tape::<V>::new(conv, block), conv.history());
        let (initial, mut before) = (tape.initial_state(), vec![V::zero(); history]);
        let last = grads.final_state.map(|state| state.at(0, block.sequence));
        let mut of_state = PerStrip::<V>::load(last, block, history);
        let mut of_weight = PerStrip::<V>::load(None, block, history + 1);
        let mut of_bias = PerStrip::<V>::load(None, block, 1);
        let [mut values, mut of_y]: [Strip<V>; 2] = [[V::zero(); CHUNK]; 2];
        let (y, x) = (grads.y.at(0, block.sequence), grads.x.at(0, block.sequence));
        let mut ahead = [tape.x, y, x.view()].map(|view| Lookahead::new(view, V::LANES));
        let mut of_tape = Vec::new();

        for steps in pieces(0..conv.x.shape()[1], CHUNK).rev() {
            stop.check()?;
            tape.plan(&steps);
            let sources = tape.sources(steps.start);
            for (strip, channels) in pieces(block.channels.clone(), V::LANES).enumerate() {
                block.aim(&mut ahead, &channels, steps.start, steps.start.saturating_sub(CHUNK));
                for (slot, source) in before.chunks_mut(1).zip(&sources) {
                    match *source {
                        Source::Zero => slot[0] = V::zero(),
                        Source::Initial(index) => slot[0] = initial[strip][index],
                        Source::Step(t) => tape.x.load(t, &channels, slot),
                    }
                }
                let (values, of_y) = (&mut values[..steps.len()], &mut of_y[..steps.len()]);
                tape.load(&before, steps.start, &channels, values);
                y.load(steps.start, &channels, of_y);
                tape.convolve(strip, values, &ahead);
                if conv.silu {
                    for (of_y, value) in of_y.iter_mut().zip(&*values) {
                        *of_y = *of_y * math::silu(*value).1;
                    }
                }

                of_tape.clear();
                of_tape.resize(tape.values.len() - history, V::zero());
                of_tape.extend_from_slice(&of_state[strip]);
                for (run, &start) in tape.runs.iter().zip(&tape.starts) {
                    let of_y = &of_y[run.steps.clone()];
                    for (tap, &weight) in tape.weight[strip].iter().enumerate() {
                        let window = start - history + tap..;
                        let seen = tape.values[window.clone()].iter().zip(&mut of_tape[window]);
                        let mut sum = V::zero();
                        for (&of_y, (&value, of_value)) in of_y.iter().zip(seen) {
                            sum = of_y.mul_add(value, sum);
                            *of_value = of_y.mul_add(weight, *of_value);
                        }
                        of_weight[strip][tap] = of_weight[strip][tap] + sum;
                    }
                    let mut sum = V::zero();
                    for &of_y in of_y {
                        sum = sum + of_y;
                    }
                    of_bias[strip][0] = of_bias[strip][0] + sum;
                }
                of_state[strip].copy_from_slice(&of_tape[..history]);
                for (run, &start) in tape.runs.iter().zip(&tape.starts) {
                    values[run.steps.clone()].copy_from_slice(&of_tape[start..][..run.steps.len()]);
                }
                clear_masked(&tape.runs, values);
                x.store(steps.start, &channels, values);
            }
        }
        if let Some(initial) = grads.initial_state {
            of_state.store(initial.at(0, block.sequence), block);
        }
        Ok([of_weight.sums(block), of_bias.sums(block)])
    }
}

/// Where one value of the history before a chunk comes from.
#[derive(Clone, Copy)]
enum Source {
    Zero,
    Initial(usize),
    Step(usize),
}

/// One strip of one chunk, laid out for the convolution.
struct Tape<'a, V> {
    conv: &'a Conv<'a>,
    block: &'a Block,
    /// The block's sequence.
    x: View<'a>,
    weight: PerStrip<V>,
    bias: PerStrip<V>,
    runs: Vec<Run>,
    /// Where each run lies in `values`.
    starts: Vec<usize>,
    values: Vec<V>,
}

impl<'a, V: Vector> Tape<'a, V> {
    #[inline(always)]
    fn new(conv: &'a Conv, block: &'a Block) -> Self {
        Tape {
            conv,
            block,
            x: conv.x.at(0, block.sequence),
            weight: PerStrip::load(Some(conv.weight), block, conv.history() + 1),
            bias: PerStrip::load(conv.bias, block, 1),
            runs: Vec::new(),
            starts: Vec::new(),
            values: Vec::new(),
        }
    }

    #[inline(always)]
    fn initial_state(&self) -> PerStrip<V> {
        let state = self.conv.initial_state.map(|state| state.at(0, self.block.sequence));
        PerStrip::load(state, self.block, self.conv.history())
    }

    /// Lays out a chunk. The zeros that this leaves ahead of resets are never overwritten.
    #[inline(always)]
    fn plan(&mut self, steps: &Range<usize>) {
        let first = self.block.sequence * self.x.shape()[0] + steps.start;
        self.conv.steps.runs(first, steps.len(), &mut self.runs);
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

    /// The history before the planned chunk, which starts at `step`.
    fn sources(&self, step: usize) -> Vec<Source> {
        let (steps, first) = (self.conv.steps, self.block.sequence * self.x.shape()[0]);
        let (mut sources, mut missing) =
            (vec![Source::Zero; self.conv.history()], self.conv.history());
        // A chunk of padding reads no history. Not searching for it keeps long padding linear.
        if self.runs.is_empty() {
            return sources;
        }
        for t in (0..step).rev().filter(|t| steps.counts(first + t)).take(missing) {
            missing -= 1;
            sources[missing] = Source::Step(t);
            if steps.resets(first + t) {
                return sources;
            }
        }
        let found = sources.len() - missing;
        (0..missing).for_each(|slot| sources[slot] = Source::Initial(slot + found));
        sources
    }

    /// Fills the tape, using `spare`, which has room for the chunk.
    #[inline(always)]
    fn load(&mut self, history: &[V], step: usize, channels: &Range<usize>, spare: &mut [V]) {
        self.values[..history.len()].copy_from_slice(history);
        self.x.load(step, channels, spare);
        for (run, &start) in self.runs.iter().zip(&self.starts) {
            self.values[start..][..run.steps.len()].copy_from_slice(&spare[run.steps.clone()]);
        }
    }

    /// The history after the chunk.
    #[inline(always)]
    fn latest(&self) -> &[V] {
        &self.values[self.values.len() - self.conv.history()..]
    }

    /// Writes each unmasked step's result, before the activation.
    #[inline(always)]
    fn convolve(&self, strip: usize, results: &mut [V], ahead: &[Lookahead]) {
        let (weight, bias) = (&self.weight[strip], self.bias[strip][0]);
        for (run, &start) in self.runs.iter().zip(&self.starts) {
            let windows = self.values[start + 1 - weight.len()..].windows(weight.len());
            for (t, window) in run.steps.clone().zip(windows) {
                for array in ahead {
                    array.fetch(t);
                }
                let mut sum = bias;
                for (&weight, &value) in weight.iter().zip(window) {
                    sum = weight.mul_add(value, sum);
                }
                results[t] = sum;
            }
        }
    }
}
