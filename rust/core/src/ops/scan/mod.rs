//! The selective scan of Mamba-1.
//!
//! Channels sit in the vector lanes. A task takes a block of channels, and walks through each
//! sequence in chunks of 64 steps. Within a chunk, the task copies each vector of channels (a tile)
//! to a buffer, so the recurrence itself never deals with a dtype, a stride or a distant cache
//! line.

mod backward;
mod backward_panel;
mod forward;
mod inputs;
mod panel_io;
mod step;
mod totals;

pub use backward::{Backward, Gradients, backward};
pub use forward::{Forward, forward};
pub use step::{Step, step};

use std::ops::Range;

use crate::array::View;
use crate::ops::common::SequenceMasks;
use crate::runtime::plan::{Blocks, WIDEST_BLOCK};
use crate::simd::MAX_LANES;

/// The arguments that the forward and backward passes share.
#[derive(Clone, Copy)]
pub struct Scan<'a> {
    /// `(batch, length, dim)`, as are `delta` and `z`. The arithmetic is in `f64` if `u` is
    /// float64.
    pub u: View<'a>,
    pub delta: View<'a>,
    pub z: Option<View<'a>>,
    /// `(dim, n)`.
    pub a: View<'a>,
    /// `(batch, length, groups, n)`, as is `c`.
    pub b: View<'a>,
    pub c: View<'a>,
    /// `(dim)`, as is `delta_bias`.
    pub d: Option<View<'a>>,
    pub delta_bias: Option<View<'a>>,
    /// `(batch, dim, n)`.
    pub initial_state: Option<View<'a>>,
    pub delta_softplus: bool,
    pub scale_input: bool,
    pub masks: SequenceMasks<'a>,
}

impl Scan<'_> {
    fn n(&self) -> usize {
        self.a.shape()[1]
    }

    /// The number of state updates.
    fn work(&self) -> usize {
        let [batch, length, dim, _] = self.u.shape();
        (batch * length.max(1) * dim).saturating_mul(self.n().max(1))
    }

    fn is_time_contiguous(&self) -> bool {
        self.u.is_dense_along(1) && !self.u.is_dense_along(2)
    }

    /// The range of blocks that each task takes. Where time is the contiguous axis, consecutive
    /// blocks write adjacent memory. A task of several blocks then has huge pages of its own, and
    /// fills each page while it is still in cache from being cleared.
    fn tasks(&self, blocks: &Blocks, threads: usize) -> Vec<Range<usize>> {
        let most =
            if self.is_time_contiguous() { WIDEST_BLOCK / self.widest_block().max(1) } else { 1 };
        let (mut tasks, mut next) = (Vec::new(), 0);
        while next < blocks.len() {
            let count = ((blocks.len() - next) / (2 * threads)).min(most).max(1);
            tasks.push(next..next + count);
            next += count;
        }
        tasks
    }

    /// The most channels in a block. Where time is the contiguous axis, each channel is a separate
    /// stream for the hardware prefetcher to follow. A block then has just enough channels to repay
    /// its copy of B and C.
    fn widest_block(&self) -> usize {
        if self.is_time_contiguous() { MAX_LANES * self.n() } else { WIDEST_BLOCK }
    }

    fn channels_per_group(&self) -> usize {
        channels_per_group(self.u.shape()[2], self.b.shape()[2], self.c.shape()[2])
    }
}

/// The most consecutive channels that always share both their group of B and their group of C: the
/// greatest common divisor of the two group sizes.
fn channels_per_group(dim: usize, groups_of_b: usize, groups_of_c: usize) -> usize {
    let (mut a, mut b) = (dim / groups_of_b, dim / groups_of_c);
    while b > 0 {
        (a, b) = (b, a % b);
    }
    a
}
