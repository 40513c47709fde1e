//! A linear layer for a batch of a few rows, whose time is that of reading the weight from memory.
//!
//! A task reads four distant parts of the weight side by side. The processor's prefetcher then has
//! four long streams to follow. Adjacent rows with software prefetching take 1.7 times as long.

use std::ops::Range;

use crate::array::{Output, Rows, View, pieces};
use crate::runtime::error::Result;
use crate::runtime::pool::Workers;
use crate::simd::{DType, MAX_LANES, Real, Vector, VectorKernel};

/// The parts of the weight that a task reads side by side.
const STREAMS: usize = 4;
/// The most weights that one task reads.
const PER_TASK: usize = 1 << 20;
/// The cost of reading one weight, where an operation on registers costs 1.
const COST: usize = 8;

#[derive(Clone, Copy)]
pub struct Linear<'a> {
    /// `(outputs, inputs)`.
    pub weight: View<'a>,
    /// `(outputs)`.
    pub bias: Option<View<'a>>,
}

impl Linear<'_> {
    /// Whether the layer has these sizes and this dtype, and the weight's rows are contiguous.
    pub(crate) fn maps(&self, inputs: usize, outputs: usize, dtype: DType) -> bool {
        (self.weight.shape(), self.weight.dtype()) == ([outputs, inputs, 1, 1], dtype)
            && (inputs == 1 || self.weight.is_dense_along(1))
            && self
                .bias
                .is_none_or(|bias| (bias.shape(), bias.dtype()) == ([outputs, 1, 1, 1], dtype))
    }

    /// Computes `y`, which is `(batch, outputs)`, from `x`, which is `(batch, inputs)`.
    pub(crate) fn apply(&self, workers: &Workers, x: View, y: Output) -> Result<()> {
        let [outputs, inputs, ..] = self.weight.shape();
        let work = outputs * inputs * COST;
        let tasks =
            (outputs * inputs).div_ceil(PER_TASK).next_multiple_of(workers.threads_for(work));
        let size = outputs.div_ceil(tasks).next_multiple_of(MAX_LANES);
        workers.for_each(outputs.div_ceil(size), work, |index, _| {
            let task =
                Task { linear: self, x, y, rows: index * size..outputs.min((index + 1) * size) };
            workers.isa.run_for(x.dtype(), task);
            Ok(())
        })
    }
}

struct Task<'a> {
    linear: &'a Linear<'a>,
    x: View<'a>,
    y: Output<'a>,
    rows: Range<usize>,
}

impl VectorKernel for Task<'_> {
    type Output<T: Real> = ();

    #[inline(always)]
    fn run<V: Vector>(&self) {
        let Task { linear: Linear { weight, bias }, x, y, rows } = self;
        let ([batch, inputs, ..], weight) = (x.shape(), weight.with_axis(0));
        let (vectors, last) = (inputs.div_ceil(V::LANES), rows.end - 1);
        let mut values = vec![V::zero(); batch * vectors];
        for (i, row) in values.chunks_mut(vectors).enumerate() {
            x.load_row(i, row);
        }
        // For each sequence, stream and row, products that are still to be summed over the lanes.
        let mut lanes = vec![[[V::zero(); MAX_LANES]; STREAMS]; batch];
        let per_stream = rows.len().div_ceil(STREAMS);
        for some in pieces(0..per_stream, V::LANES) {
            let starts: [usize; STREAMS] = std::array::from_fn(|i| rows.start + i * per_stream);
            for row in some.clone() {
                let weights = WeightRows {
                    rows: weight.rows(&starts.map(|start| last.min(start + row)), last),
                    whole: weight.whole_vectors::<V>(),
                    lane: row - some.start,
                };
                for (values, lanes) in values
                    .chunks(V::REGISTER_BLOCK * vectors)
                    .zip(lanes.chunks_mut(V::REGISTER_BLOCK))
                {
                    match lanes.len() {
                        1 => weights.multiply::<V, 1>(values, lanes, weight.dtype()),
                        2 => weights.multiply::<V, 2>(values, lanes, weight.dtype()),
                        3 => weights.multiply::<V, 3>(values, lanes, weight.dtype()),
                        _ => weights.multiply::<V, 4>(values, lanes, weight.dtype()),
                    }
                }
            }
            for (stream, start) in starts.into_iter().enumerate() {
                let outputs = start + some.start..rows.end.min(start + some.end);
                for (i, lanes) in lanes.iter().enumerate().filter(|_| !outputs.is_empty()) {
                    let mut sum = V::sum_each(&lanes[stream]);
                    if let Some(bias) = bias {
                        sum = sum + bias.transposed().vector(0, &outputs);
                    }
                    y.store(i, &outputs, &[sum]);
                }
            }
        }
    }
}

/// One row of each stream.
struct WeightRows<'a> {
    rows: Rows<'a, STREAMS>,
    whole: usize,
    /// The index of these rows among each stream's `lanes`.
    lane: usize,
}

impl WeightRows<'_> {
    /// Multiplies the rows by the inputs of `S` sequences.
    #[inline(always)]
    fn multiply<V: Vector, const S: usize>(
        &self,
        values: &[V],
        lanes: &mut [[[V; MAX_LANES]; STREAMS]],
        dtype: DType,
    ) {
        let (mut sums, count) = ([[V::zero(); STREAMS]; S], values.len() / S);
        // Each dtype gets a loop of its own.
        match dtype {
            DType::F16 => self.add(0..self.whole, Some(DType::F16), values, &mut sums),
            DType::BF16 => self.add(0..self.whole, Some(DType::BF16), values, &mut sums),
            _ => self.add(0..self.whole, Some(V::Scalar::DTYPE), values, &mut sums),
        }
        self.add(self.whole..count, None, values, &mut sums);
        for s in 0..S {
            for i in 0..STREAMS {
                lanes[s][i][self.lane] = sums[s][i];
            }
        }
    }

    #[inline(always)]
    fn add<V: Vector, const S: usize>(
        &self,
        vectors: Range<usize>,
        whole: Option<DType>,
        values: &[V],
        sums: &mut [[V; STREAMS]; S],
    ) {
        let mut rows = [&values[..0]; S];
        for s in 0..S {
            rows[s] = &values[s * (values.len() / S)..][..vectors.end];
        }
        for j in vectors {
            let found = self.rows.read::<V>(j * V::LANES, whole);
            for s in 0..S {
                for i in 0..STREAMS {
                    sums[s][i] = found[i].mul_add(rows[s][j], sums[s][i]);
                }
            }
        }
    }
}
