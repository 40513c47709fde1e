//! The forward pass of the delta rule. A task takes one head of one sequence, or some of its
//! columns if there are fewer heads than threads.

use std::ops::Range;

use super::decays::Growth;
use super::span::{HeadSpan, Scratch};
use super::{DeltaRule, FLUSH_EVERY, WINDOW_SIZES};
use crate::array::{Matrix, Output, pieces};
use crate::ops::common::{Checkpoints, Window};
use crate::runtime::error::Result;
use crate::runtime::pages::map_pages;
use crate::runtime::pool::{Cancellation, Workers};
use crate::simd::{Real, Vector, VectorKernel, math};

/// Each task repeats the work on the keys, so it takes a multiple of this many columns.
const FEWEST_COLUMNS: usize = 32;

/// The arrays of a forward pass, besides its inputs.
#[derive(Clone, Copy)]
pub struct Forward<'a> {
    /// `(batch, length, heads, value_dim)`.
    pub y: Output<'a>,
    /// `(batch, heads, key_dim, value_dim)`.
    pub final_state: Output<'a>,
    /// `(batch · intervals, heads, key_dim, value_dim)`, with an interval that is a multiple of
    /// [`super::SPAN`]. The last interval has no checkpoint.
    pub checkpoints: Option<Checkpoints<Output<'a>>>,
}

pub fn forward(workers: &Workers, rule: &DeltaRule, arrays: &Forward) -> Result<()> {
    let [batch, _, heads, value_dim] = rule.v.shape();
    if batch * heads * value_dim == 0 {
        return Ok(());
    }
    map_pages(workers, arrays.checkpoints.map(|saved| saved.states).into_iter().chain([arrays.y]))?;
    let wanted = (workers.threads_for(rule.work()) / (batch * heads)).max(1);
    let width = value_dim.div_ceil(wanted).next_multiple_of(FEWEST_COLUMNS);
    let parts: Vec<_> = pieces(0..value_dim, width).collect();
    workers.for_each(batch * heads * parts.len(), rule.work(), |index, cancellation| {
        let (whole, columns) = (index / parts.len(), &parts[index % parts.len()]);
        let (sequence, head) = (whole / heads, whole % heads);
        let task = Task { rule, arrays, sequence, head, columns, cancellation };
        workers.isa.run_for(rule.q.dtype(), task)
    })
}

struct Task<'a> {
    rule: &'a DeltaRule<'a>,
    arrays: &'a Forward<'a>,
    sequence: usize,
    head: usize,
    columns: &'a Range<usize>,
    cancellation: &'a Cancellation<'a>,
}

impl<'a> Task<'a> {
    /// The task's part of row `row` of an array of states.
    fn state_in(&self, states: Output<'a>, row: usize) -> Output<'a> {
        states.at(0, row).at(0, self.head).part(1, self.columns.clone())
    }
}

impl VectorKernel for Task<'_> {
    type Output<T: Real> = Result<()>;

    #[inline(always)]
    fn run<V: Vector>(&self) -> Result<()> {
        for size in WINDOW_SIZES {
            if self.in_windows::<V>(size)?.was_gentle() {
                break;
            }
        }
        Ok(())
    }
}

impl Task<'_> {
    #[inline(always)]
    fn in_windows<V: Vector>(&self, size: usize) -> Result<Growth<V>> {
        let Task { rule, arrays, sequence, columns, cancellation, .. } = *self;
        let head = rule.head(sequence, self.head, columns.clone());
        let y = arrays.y.at(2, self.head).at(0, sequence).part(1, columns.clone());
        let (length, key_dim, value_dim) = (rule.length(), head.key_dim(), head.value_dim());
        let mut state = Matrix::<V>::zeros(key_dim, value_dim);
        head.load_state(head.initial_state, &mut state);
        let (mut current, mut window) = (HeadSpan::new(key_dim, value_dim), Window::default());
        let mut scratch = Scratch::new(key_dim, value_dim);

        for steps in pieces(0..length, size) {
            cancellation.check_before(size * key_dim * value_dim)?;
            head.seek(&mut window, steps.clone());
            window.clear_masked(y);
            scratch.prefetcher.clear();
            head.prefetch(&mut scratch.prefetcher, steps.end);
            scratch.prefetcher.add(y.view(), steps.clone());
            for span in window.spans() {
                current.load(&head, &span, &mut scratch)?;
                current.solve::<true>(&head, &span, &state, &mut scratch);
                span.store(&current.values, y);
                current.advance(&head, &span, &mut state, &mut scratch.prefetcher);
            }
            if steps.end % FLUSH_EVERY == 0 || steps.end == length {
                math::flush_all(state.all());
            }
            if let Some(Checkpoints { states, interval }) = arrays.checkpoints
                && steps.end % interval == 0
                && steps.end < length
            {
                let row = rule.checkpoint(sequence, steps.end, interval);
                self.state_in(states, row).store_rows(0, &state, 0..key_dim);
            }
        }
        self.state_in(arrays.final_state, sequence).store_rows(0, &state, 0..key_dim);
        Ok(scratch.growth)
    }
}
