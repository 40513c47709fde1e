//! The selective scan.
//!
//! Channels sit in the vector lanes. A task takes one sequence and a block of channels, and walks
//! time in chunks of 64 steps. Within a chunk it copies one vector of channels (a strip) to
//! the stack, so the recurrence itself never sees a dtype, a stride or a distant cache line.

mod backward;
mod forward;
mod inputs;
mod step;

pub use backward::{Backward, backward};
pub use forward::{Forward, forward};
pub use step::{Step, step};

use crate::array::View;
use crate::plan::Steps;

/// The state after each `interval` of steps, from which the backward pass recomputes.
#[derive(Clone, Copy)]
pub struct Checkpoints<Array> {
    /// `(batch, intervals, n, dim)`. The last interval need not have one.
    pub states: Array,
    /// A multiple of [`crate::CHUNK`].
    pub interval: usize,
}

/// The arguments that the forward and backward passes share.
#[derive(Clone, Copy)]
pub struct Scan<'a> {
    /// `(batch, length, dim)`, as are `delta` and `z`. Arithmetic is in `f64` if this is.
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
    pub steps: Steps<'a>,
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

    fn channels_per_group(&self) -> usize {
        channels_per_group(self.u.shape()[2], self.b.shape()[2], self.c.shape()[2])
    }
}

/// Runs of this many channels share both their group of B and their group of C.
fn channels_per_group(dim: usize, groups_of_b: usize, groups_of_c: usize) -> usize {
    let (mut a, mut b) = (dim / groups_of_b, dim / groups_of_c);
    while b > 0 {
        (a, b) = (b, a % b);
    }
    a
}
