//! The selective scan.
//!
//! Channels sit in the vector lanes. A task takes one sequence and a block of channels, and walks
//! time in chunks of 64 steps. Within a chunk it copies one vector of channels (a strip) to
//! the stack, so the recurrence itself never sees a dtype, a stride or a distant cache line.

mod backward;
mod forward;
mod inputs;

pub use backward::{Backward, backward};
pub use forward::{Forward, forward};

use crate::array::View;
use crate::plan::Steps;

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

    /// Runs of this many channels share both their group of B and their group of C.
    fn channels_per_group(&self) -> usize {
        let dim = self.u.shape()[2];
        let (mut a, mut b) = (dim / self.b.shape()[2], dim / self.c.shape()[2]);
        while b > 0 {
            (a, b) = (b, a % b);
        }
        a
    }
}
