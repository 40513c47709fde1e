//! The backward pass. It takes chunks last to first.

use std::marker::PhantomData;

use super::tape::{Source, Tape};
use super::{Conv, Task};
use crate::array::{DType, Lookahead, Output, View};
use crate::error::Result;
use crate::plan::{Blocks, CHUNK, PerStrip, Strip, Sums, clear_masked, pieces};
use crate::pool::Workers;
use crate::simd::{Kernel, Real, Simd, Vector, math};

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

impl<T: Real> Kernel for (Task<'_>, &Backward<'_>, PhantomData<T>) {
    type Output = Result<[Sums<T>; 2]>;

    #[inline(always)]
    fn run<S: Simd>(self) -> Self::Output {
        self.0.backward::<T::Vector<S>>(self.1)
    }
}

impl Task<'_> {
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
