//! The causal depthwise convolution, with the scan's masks and resets.

mod backward;
mod forward;
mod padded_input;
mod step;

pub use backward::{Backward, Gradients, backward};
pub use forward::forward;
pub use step::{Step, step};

use crate::array::View;
use crate::ops::common::SequenceMasks;

/// The arguments that the forward and backward passes share.
#[derive(Clone, Copy)]
pub struct Conv<'a> {
    /// `(batch, length, dim)`. The arithmetic is in `f64` if `x` is float64.
    pub x: View<'a>,
    /// `(dim, width)`, with the last tap on the newest step.
    pub weight: View<'a>,
    /// `(dim)`.
    pub bias: Option<View<'a>>,
    /// `(batch, dim, width - 1)`: earlier inputs, oldest first.
    pub initial_state: Option<View<'a>>,
    pub silu: bool,
    pub masks: SequenceMasks<'a>,
}

impl Conv<'_> {
    /// How many earlier inputs each step sees.
    fn history(&self) -> usize {
        self.weight.shape()[1] - 1
    }

    fn work(&self) -> usize {
        let [batch, length, dim, _] = self.x.shape();
        (batch * length.max(1) * dim).saturating_mul(self.weight.shape()[1])
    }
}
