//! Mamba-2's scan (SSD), in which all the states of a head have the same decay.
//!
//! Step by step, each state update would take three operations. Over a span of steps, two are
//! enough: one matrix product computes y from the state before the span, and another adds the
//! span's inputs to that state. A small triangular product adds what each step contributes to y
//! within the span.
//!
//! A task takes one sequence and some heads of one group. A head's channels sit in the vector
//! lanes.

mod backward;
mod backward_span;
mod forward;
mod head;
mod span;
mod step;

use std::ops::Range;

pub use backward::{Backward, Gradients, backward};
pub use forward::{Forward, forward};
pub use step::step;

use crate::array::{View, pieces};
use crate::ops::common::SequenceMasks;

/// The most steps in a span. Longer spans would spend more of their time on the triangular product.
pub const SPAN: usize = 32;
/// The most channels in a task. With 128 states each, that many fit in the second-level cache.
const WIDEST_BLOCK: usize = 384;

/// The arguments that the forward and backward passes share.
#[derive(Clone, Copy)]
pub struct Ssd<'a> {
    /// `(batch, length, heads, head_dim)`, as is `z`. The arithmetic is in `f64` if `x` is float64.
    pub x: View<'a>,
    pub z: Option<View<'a>>,
    /// `(batch, length, heads)`.
    pub dt: View<'a>,
    /// `(heads)`, as is `dt_bias`.
    pub a: View<'a>,
    pub dt_bias: Option<View<'a>>,
    /// `(batch, length, groups, n)`, as is `c`.
    pub b: View<'a>,
    pub c: View<'a>,
    /// `(heads, head_dim)`.
    pub d: Option<View<'a>>,
    /// `(batch, heads, head_dim, n)`.
    pub initial_state: Option<View<'a>>,
    pub dt_softplus: bool,
    pub dt_min: f64,
    pub dt_max: f64,
    pub masks: SequenceMasks<'a>,
}

/// One task: some heads of one sequence and one group.
struct Block {
    sequence: usize,
    group: usize,
    heads: Range<usize>,
}

impl Ssd<'_> {
    fn n(&self) -> usize {
        self.b.shape()[3]
    }

    fn length(&self) -> usize {
        self.x.shape()[1]
    }

    fn head_dim(&self) -> usize {
        self.x.shape()[3]
    }

    /// The work in state updates of Mamba-1's scan, each of which costs about four of this scan's.
    fn work(&self) -> usize {
        let [batch, length, heads, head_dim] = self.x.shape();
        (batch * length.max(1) * heads * head_dim).saturating_mul(self.n()) / 4
    }

    /// At least `wanted` blocks, if there are that many heads.
    fn blocks(&self, wanted: usize) -> Vec<Block> {
        let ([batch, _, heads, head_dim], groups) = (self.x.shape(), self.b.shape()[2]);
        let per_group = (heads / groups).max(1);
        let most = (batch * heads / wanted).min(WIDEST_BLOCK / head_dim.max(1)).max(1);
        let even = per_group.div_ceil(per_group.div_ceil(most));
        let of_sequence = |sequence| {
            let all = pieces(0..heads, per_group).flat_map(move |group| pieces(group, even));
            all.map(move |heads| Block { sequence, group: heads.start / per_group, heads })
        };
        (0..if heads == 0 { 0 } else { batch }).flat_map(of_sequence).collect()
    }

    /// The row of the checkpoints that holds the state before `step`.
    fn checkpoint(&self, block: &Block, step: usize, interval: usize) -> usize {
        block.sequence * ((self.length() - 1) / interval) + step / interval - 1
    }
}
