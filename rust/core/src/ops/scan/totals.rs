//! The gradients that are sums over blocks. The blocks' shares are added in block order, so that
//! the bits do not depend on the thread count.

use std::ops::Range;

use super::{Backward, Scan};
use crate::array::{Output, pieces};
use crate::ops::common::GradientSums;
use crate::runtime::error::Result;
use crate::runtime::plan::{Block, CHUNK};
use crate::runtime::pool::Workers;
use crate::simd::{Real, Vector, VectorKernel};

/// The steps that one task writes.
const STEPS_PER_TASK: usize = 64 * CHUNK;

/// A gradient of B or C for some sequences, laid out in the order in which a block computes it.
pub struct PerStep<T> {
    /// `(sequences · chunks · n, steps of a chunk)`.
    sums: GradientSums<T>,
    chunks: usize,
    n: usize,
}

impl<T: Real> PerStep<T> {
    pub fn zeros(sequences: usize, length: usize, n: usize) -> Self {
        let chunks = length.div_ceil(CHUNK);
        PerStep { sums: GradientSums::zeros(sequences * chunks * n, length.min(CHUNK)), chunks, n }
    }

    fn first_row(&self, sequence: usize, step: usize) -> usize {
        (sequence * self.chunks + step / CHUNK) * self.n
    }

    /// One chunk of the gradient, as `(n, steps)`.
    #[inline(always)]
    pub fn chunk_mut(&mut self, sequence: usize, steps: &Range<usize>) -> Output<'_> {
        let first = self.first_row(sequence, steps.start);
        self.sums.output().part(0, first..first + self.n).part(1, 0..steps.len())
    }
}

/// One block's share of the gradients that are sums.
pub struct PartialSums<T> {
    /// The gradients of A, D and delta_bias.
    pub per_channel: [GradientSums<T>; 3],
    /// The gradients of B and C, or `None` if the block covers the whole group and has written the
    /// gradient itself.
    pub per_step: [Option<PerStep<T>>; 2],
}

/// The running sums of the blocks' [`PartialSums`].
pub struct Totals<'a, T> {
    arrays: &'a Backward<'a>,
    per_channel: [GradientSums<T>; 3],
    /// For B and for C: each running sum, with the `(sequences, length, n)` output that it will be
    /// written to.
    per_step: [Vec<(PerStep<T>, Output<'a>)>; 2],
}

impl<'a, T: Real> Totals<'a, T> {
    pub fn new(scan: &Scan, arrays: &'a Backward) -> Self {
        let per_channel =
            [scan.n(), 1, 1].map(|count| GradientSums::zeros(scan.u.shape()[2], count));
        Totals { arrays, per_channel, per_step: [Vec::new(), Vec::new()] }
    }

    pub fn add(&mut self, Block { sequences, channels }: Block, part: PartialSums<T>) {
        for (total, part) in self.per_channel.iter_mut().zip(&part.per_channel) {
            total.add(channels.start, part);
        }
        let outputs = [self.arrays.grad.b, self.arrays.grad.c];
        for ((totals, output), part) in self.per_step.iter_mut().zip(outputs).zip(part.per_step) {
            let Some(part) = part else { continue };
            let per_group = self.arrays.grad_y.shape()[2] / output.view().shape()[2];
            match totals.last_mut() {
                Some((total, _)) if channels.start % per_group != 0 => {
                    total.sums.add(0, &part.sums)
                }
                _ => {
                    let group = output.at(2, channels.start / per_group);
                    totals.push((part, group.part(0, sequences.clone())));
                }
            }
        }
    }

    pub fn write(self, workers: &Workers) -> Result<()> {
        let Backward { grad, grad_y, .. } = *self.arrays;
        for (total, output) in self.per_channel.iter().zip([Some(grad.a), grad.d, grad.delta_bias])
        {
            output.inspect(|output| total.write(output));
        }
        let ([batch, length, dim, _], n) = (grad_y.shape(), grad.a.view().shape()[1]);
        // With no channels there are no blocks, so nothing else writes these gradients.
        for output in [grad.b, grad.c].iter().filter(|_| dim == 0) {
            for (sequence, step) in (0..batch).flat_map(|i| (0..length).map(move |t| (i, t))) {
                let (output, zeros) = (output.at(0, sequence).at(0, step), vec![0.0; n]);
                (0..output.view().shape()[0]).for_each(|group| output.set_row(group, &zeros));
            }
        }
        let mut copies = Vec::new();
        for (total, output) in self.per_step.iter().flatten() {
            copies.extend(
                pieces(0..length, STEPS_PER_TASK).map(|steps| CopyTask(total, output, steps)),
            );
        }
        workers.for_each(copies.len(), batch * length * n * 4, |index, _| {
            workers.isa.run_as::<T, _>(&copies[index]);
            Ok(())
        })
    }
}

/// A task that copies some steps of a finished sum to its `(sequences, length, n)` output.
struct CopyTask<'a, T>(&'a PerStep<T>, &'a Output<'a>, Range<usize>);

impl<S: Real> VectorKernel for &CopyTask<'_, S> {
    type Output<T: Real> = ();

    #[inline(always)]
    fn run<V: Vector>(&self) {
        let CopyTask(total, to, steps) = self;
        let (from, mut tile) = (total.sums.view(), vec![V::zero(); total.n]);
        for sequence in 0..to.view().shape()[0] {
            for some in pieces(steps.clone(), V::LANES) {
                let within = some.start % CHUNK..some.start % CHUNK + some.len();
                from.load(total.first_row(sequence, some.start), &within, &mut tile);
                to.at(0, sequence).transposed().store(0, &some, &tile);
            }
        }
    }
}
