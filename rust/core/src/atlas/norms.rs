//! The length of each row, by which outliers are found.

use crate::array::{DType, Output, View};
use crate::error::Result;
use crate::pool::Workers;
use crate::simd::{Kernel, Simd, Vector};

/// Rows read side by side, so that their sums do not wait for each other.
const TOGETHER: usize = 4;
/// Elements in a task.
const TASK: usize = 1 << 20;

/// Fills `out`, which is `(rows)`, with the Euclidean norms of `x`, `(sequences, length, dims)`.
pub fn norms(workers: &Workers, x: &View, out: &Output) -> Result<()> {
    let [sequences, length, dims, _] = x.shape();
    let (rows, size) = (sequences * length, TASK.div_ceil(dims.max(1)));
    workers.for_each(rows.div_ceil(size), rows * dims, |index, _| {
        let rows: Vec<usize> = (index * size..rows.min((index + 1) * size)).collect();
        workers.isa.run(Task { x, out, rows: &rows });
        Ok(())
    })
}

struct Task<'a> {
    x: &'a View<'a>,
    out: &'a Output<'a>,
    rows: &'a [usize],
}

impl Kernel for Task<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self) {
        match self.x.dtype() {
            DType::F32 => self.sum::<S::F64>(DType::F32),
            DType::BF16 => self.sum::<S::F64>(DType::BF16),
            other => self.sum::<S::F64>(other),
        }
    }
}

impl Task<'_> {
    #[inline(always)]
    fn sum<V: Vector<Scalar = f64>>(&self, dtype: DType) {
        let (x, whole) = (self.x, self.x.whole_vectors::<V>());
        let all = x.shape()[2].div_ceil(V::LANES);
        for (turn, some) in self.rows.chunks(TOGETHER).enumerate() {
            let later = self.rows.get((turn + 1) * TOGETHER..).unwrap_or_default();
            let [rows, ahead] = [x.rows::<TOGETHER>(some, some[0]), x.rows(later, some[0])];
            let mut sums = [V::zero(); TOGETHER];
            for v in 0..whole {
                ahead.prefetch(v * V::LANES, dtype);
                add_squares(&mut sums, rows.read(v * V::LANES, Some(dtype)));
            }
            for v in whole..all {
                add_squares(&mut sums, rows.read(v * V::LANES, None));
            }
            for (&row, sum) in some.iter().zip(sums) {
                self.out.set_row(row, &[sum.lanes()[..V::LANES].iter().sum::<f64>().sqrt()]);
            }
        }
    }
}

#[inline(always)]
fn add_squares<V: Vector>(sums: &mut [V; TOGETHER], values: [V; TOGETHER]) {
    for r in 0..TOGETHER {
        sums[r] = values[r].mul_add(values[r], sums[r]);
    }
}
