//! The RMS norm, with Mamba-2's gate.
//!
//! In plain torch the norm takes a dozen passes over memory. Here one group of one row stays in
//! cache throughout.

mod backward;
mod forward;

use std::ops::Range;

pub use backward::{Backward, Gradients, backward};
pub use forward::forward;

use crate::array::View;
use crate::simd::Vector;

/// The rows in a task. The number is fixed, so that the bits of the weight's gradient do not depend
/// on the thread count.
const BLOCK: usize = 32;
/// The cost of one value, where a state update of the scan costs 1.
const COST: usize = 4;

#[derive(Clone, Copy)]
pub struct Norm<'a> {
    /// `(rows, groups, size)`, as is `z`. The arithmetic is in `f64` if `x` is float64.
    pub x: View<'a>,
    pub z: Option<View<'a>>,
    /// `(groups, size)`.
    pub weight: View<'a>,
    pub eps: f64,
    pub norm_before_gate: bool,
}

impl Norm<'_> {
    fn tasks(&self) -> usize {
        let [rows, groups, ..] = self.x.shape();
        rows.div_ceil(BLOCK) * groups
    }

    /// A task's group and rows.
    fn task(&self, index: usize) -> (usize, Range<usize>) {
        let [rows, groups, ..] = self.x.shape();
        let first = index / groups * BLOCK;
        (index % groups, first..rows.min(first + BLOCK))
    }

    fn size(&self) -> usize {
        self.x.shape()[2]
    }

    fn work(&self) -> usize {
        self.x.shape().iter().product::<usize>().saturating_mul(COST)
    }

    /// A buffer for one group of one row, padded to a multiple of [`UNROLL`] vectors.
    #[inline(always)]
    fn zeros<V: Vector>(&self) -> Vec<V> {
        vec![V::zero(); self.size().div_ceil(V::LANES).next_multiple_of(UNROLL)]
    }

    /// One over the root mean square.
    #[inline(always)]
    fn scale<V: Vector>(&self, values: &[V]) -> f64 {
        1.0 / (inner_product(values, values) / self.size() as f64 + self.eps).sqrt()
    }
}

/// Vectors processed side by side, so that their exps and additions overlap in the pipeline.
const UNROLL: usize = 4;

#[inline(always)]
fn inner_product<V: Vector>(a: &[V], b: &[V]) -> f64 {
    let mut sums = [V::zero(); UNROLL];
    for (a, b) in a.as_chunks::<UNROLL>().0.iter().zip(b.as_chunks::<UNROLL>().0) {
        for i in 0..UNROLL {
            sums[i] = a[i].mul_add(b[i], sums[i]);
        }
    }
    ((sums[0] + sums[1]) + (sums[2] + sums[3])).sum()
}
