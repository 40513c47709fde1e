//! The gated delta rule: `S ← diag(exp g) S`, then `S ← S + k ⊗ β (v − Sᵀk)`, and `y = Sᵀq`.
//!
//! Step by step, each value of the state would be loaded twice and stored once for every step. Over
//! a span of steps, one matrix product reads the state with all the span's keys and queries, and
//! another adds the span's updates to it. What the steps give each other within the span is a small
//! triangular system, which is solved by substitution.
//!
//! A decay for each head is computed as a decay for each channel. Its own products for the scores
//! within a span would cost about as much, since they could not skip the triangle's empty half.

mod backward;
mod backward_span;
mod decays;
mod forward;
mod scores;
mod span;
mod step;

use std::ops::Range;

pub use backward::{Backward, Gradients, backward};
pub use decays::{GENTLE_GROWTH, MAX_GROWTH};
pub use forward::{Forward, forward};
pub use step::{Step, step};

use crate::array::{Matrix, Prefetcher, View};
use crate::ops::common::{SequenceMasks, Window};
use crate::simd::Vector;

/// The most steps in a span. The work within a span grows with the square of its length.
pub const SPAN: usize = 16;
/// A task takes windows of the first size. If it met more than [`GENTLE_GROWTH`], it starts again.
const WINDOW_SIZES: [usize; 2] = [SPAN, 1];
/// Steps between two flushes of nearly denormal states.
const FLUSH_EVERY: usize = 16 * SPAN;
/// What is added to a sum of squares before q or k is divided by its root.
const EPSILON: f64 = 1e-6;

/// One value for each step of a span.
type PerStep<T> = [T; SPAN];

/// The arguments that the forward and backward passes share.
#[derive(Clone, Copy)]
pub struct DeltaRule<'a> {
    /// `(batch, length, key_heads, key_dim)`, as is `k`. The arithmetic is in `f64` if `q` is
    /// float64.
    pub q: View<'a>,
    pub k: View<'a>,
    /// `(batch, length, heads, value_dim)`.
    pub v: View<'a>,
    /// `(batch, length, heads, 1 or key_dim)`.
    pub g: Option<View<'a>>,
    /// `(batch, length, heads)`.
    pub beta: Option<View<'a>>,
    /// `(batch, heads, key_dim, value_dim)`.
    pub initial_state: Option<View<'a>>,
    pub scale: f64,
    pub normalize_qk: bool,
    pub masks: SequenceMasks<'a>,
}

/// The inputs of one head of one sequence. Each array has lost those two axes.
struct Head<'a> {
    rule: &'a DeltaRule<'a>,
    sequence: usize,
    q: View<'a>,
    k: View<'a>,
    v: View<'a>,
    g: Option<View<'a>>,
    beta: Option<View<'a>>,
    initial_state: Option<View<'a>>,
}

impl<'a> DeltaRule<'a> {
    fn length(&self) -> usize {
        self.q.shape()[1]
    }

    fn key_dim(&self) -> usize {
        self.q.shape()[3]
    }

    /// How many heads share each key head.
    fn group_size(&self) -> usize {
        self.v.shape()[2] / self.q.shape()[2].max(1)
    }

    /// The work in state updates of Mamba-1's scan, each of which costs about three of these.
    fn work(&self) -> usize {
        let [batch, length, heads, value_dim] = self.v.shape();
        (batch * length.max(1) * heads * value_dim).saturating_mul(self.key_dim()) / 3
    }

    /// The inputs of these `columns` of a head's values. Each column has a recurrence of its own.
    fn head(&'a self, sequence: usize, head: usize, columns: Range<usize>) -> Head<'a> {
        let series = |array: View<'a>, head| array.at(2, head).at(0, sequence);
        let key_head = head / self.group_size();
        Head {
            rule: self,
            sequence,
            q: series(self.q, key_head),
            k: series(self.k, key_head),
            v: series(self.v, head).part(1, columns.clone()),
            g: self.g.map(|g| series(g, head)),
            beta: self.beta.map(|beta| series(beta, head)),
            initial_state: self
                .initial_state
                .map(|state| state.at(0, sequence).at(0, head).part(1, columns)),
        }
    }

    /// The row of the checkpoints that holds the state before `step`.
    fn checkpoint(&self, sequence: usize, step: usize, interval: usize) -> usize {
        sequence * ((self.length() - 1) / interval) + step / interval - 1
    }
}

impl Head<'_> {
    fn key_dim(&self) -> usize {
        self.rule.key_dim()
    }

    fn value_dim(&self) -> usize {
        self.v.shape()[1]
    }

    fn seek(&self, window: &mut Window, steps: Range<usize>) {
        let first = self.sequence * self.rule.length();
        window.seek(&self.rule.masks, first, steps, self.initial_state.is_some());
    }

    /// Queues the inputs of the window that starts at `step`.
    fn prefetch(&self, prefetcher: &mut Prefetcher, step: usize) {
        for array in [self.beta, self.g, Some(self.v), Some(self.q), Some(self.k)].iter().flatten()
        {
            prefetcher.add(*array, step..step + SPAN);
        }
    }

    /// Sets `state` to a `(key_dim, value_dim)` array, or to zeros.
    #[inline(always)]
    fn load_state<V: Vector>(&self, from: Option<View>, state: &mut Matrix<V>) {
        state.all().fill(V::zero());
        if let Some(from) = from {
            from.load_rows(0, state, 0..self.key_dim());
        }
    }
}

/// The sum of the lanes of each step's vector.
#[inline(always)]
fn sum_lanes<V: Vector>(vectors: &PerStep<V>, count: usize) -> PerStep<V::Scalar> {
    let mut sums = PerStep::default();
    for t in (0..count.min(SPAN)).step_by(V::LANES) {
        V::sum_each(&vectors[t..]).store(&mut sums[t..]);
    }
    sums
}

/// The lanes of this vector add up to the dot product.
#[inline(always)]
fn dot<V: Vector>(a: &[V], b: &[V]) -> V {
    let mut sum = V::zero();
    for (&a, &b) in a.iter().zip(b) {
        sum = a.mul_add(b, sum);
    }
    sum
}

/// `W` vectors of a row, from `first` on.
#[inline(always)]
fn some<V: Vector, const W: usize>(row: &[V], first: usize) -> [V; W] {
    *row[first..].first_chunk().expect("the row is too short")
}
