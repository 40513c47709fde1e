//! The backward pass of the delta rule. It takes the windows from last to first, and recomputes
//! their states from checkpoints.
//!
//! A task takes one key head of one sequence, and that key head's heads one after another. So no
//! gradient is a sum over tasks.

use std::ops::Range;

use super::backward_span::BackwardPass;
use super::decays::Growth;
use super::span::{HeadSpan, Scratch};
use super::{DeltaRule, FLUSH_EVERY, Head, SPAN, WINDOW_SIZES, sum_lanes};
use crate::array::{Matrix, Output, View, pieces};
use crate::ops::common::{Checkpoints, GradientSums, Span, Window};
use crate::runtime::error::Result;
use crate::runtime::memory;
use crate::runtime::pages::map_pages;
use crate::runtime::pool::{Cancellation, Workers};
use crate::simd::{Real, Vector, VectorKernel, math};

/// The arrays of a backward pass, besides the operator's inputs.
#[derive(Clone, Copy)]
pub struct Backward<'a> {
    pub checkpoints: Checkpoints<View<'a>>,
    pub grad_y: View<'a>,
    pub grad_final_state: Option<View<'a>>,
    pub grad: Gradients<'a>,
}

/// The gradients to write. Each has the name and the shape of an input in [`DeltaRule`].
#[derive(Clone, Copy)]
pub struct Gradients<'a> {
    pub q: Output<'a>,
    pub k: Output<'a>,
    pub v: Output<'a>,
    pub g: Option<Output<'a>>,
    pub beta: Option<Output<'a>>,
    pub initial_state: Option<Output<'a>>,
}

pub fn backward(workers: &Workers, rule: &DeltaRule, arrays: &Backward) -> Result<()> {
    assert!(arrays.checkpoints.interval.is_multiple_of(SPAN));
    let ([batch, _, key_heads, _], grad) = (rule.q.shape(), arrays.grad);
    map_pages(workers, grad.g.into_iter().chain([grad.q, grad.k, grad.v]))?;
    workers.for_each(batch * key_heads, rule.work().saturating_mul(3), |index, cancellation| {
        let (sequence, key_head) = (index / key_heads, index % key_heads);
        workers.isa.run_for(rule.q.dtype(), Task { rule, arrays, sequence, key_head, cancellation })
    })
}

struct Task<'a> {
    rule: &'a DeltaRule<'a>,
    arrays: &'a Backward<'a>,
    sequence: usize,
    key_head: usize,
    cancellation: &'a Cancellation<'a>,
}

/// A task's working memory.
struct Memory<V: Vector> {
    window: Window,
    window_size: usize,
    scratch: Scratch<V>,
    pass: BackwardPass<V>,
    /// For each window of an interval: the state before it, and its last span, solved.
    states: Vec<Matrix<V>>,
    spans: Vec<HeadSpan<V>>,
    grad_state: Matrix<V>,
    /// `(steps, key_dim)`.
    earlier: Matrix<V>,
}

/// Where one head's gradients go. Each array has lost the axes of sequences and heads.
struct Targets<'a> {
    grad_y: View<'a>,
    /// The gradients of q and k, and those that the key head's earlier heads gave.
    qk: [Output<'a>; 2],
    earlier_qk: Option<[View<'a>; 2]>,
    v: Output<'a>,
    g: Option<Output<'a>>,
    beta: Option<Output<'a>>,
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
        let Task { rule, arrays, sequence, key_head, .. } = *self;
        let (length, key_dim, value_dim) = (rule.length(), rule.key_dim(), rule.v.shape()[3]);
        let (grad, group) = (arrays.grad, rule.group_size());
        let windows = arrays.checkpoints.interval.min(length).div_ceil(size);
        if size == 1 {
            memory::require(windows * (key_dim + 8 * SPAN) * (value_dim + 8 * SPAN))?;
        }
        let mut memory = Memory::<V> {
            window: Window::default(),
            window_size: size,
            scratch: Scratch::new(key_dim, value_dim),
            pass: BackwardPass::new(key_dim, value_dim),
            states: vec![Matrix::zeros(key_dim, value_dim); windows],
            spans: Vec::with_capacity(windows),
            grad_state: Matrix::zeros(key_dim, value_dim),
            earlier: Matrix::zeros(SPAN, key_dim),
        };
        for _ in 0..windows {
            memory.spans.push(HeadSpan::new(key_dim, value_dim));
        }
        // The sums of all heads but the last stay here, so that they are rounded only once.
        let rows = if group > 1 { length } else { 0 };
        let mut sums = [(); 2].map(|()| GradientSums::<V::Scalar>::zeros(rows, key_dim));
        let sums = sums.each_mut().map(GradientSums::output);

        for member in 0..group {
            let h = key_head * group + member;
            let targets = Targets {
                grad_y: arrays.grad_y.at(2, h).at(0, sequence),
                qk: match member + 1 == group {
                    true => [grad.q, grad.k].map(|array| self.series(array, key_head)),
                    false => sums,
                },
                earlier_qk: (member > 0).then(|| sums.map(|sums| sums.view())),
                v: self.series(grad.v, h),
                g: grad.g.map(|array| self.series(array, h)),
                beta: grad.beta.map(|array| self.series(array, h)),
            };
            self.backward_head(h, &targets, &mut memory)?;
        }
        Ok(memory.scratch.growth)
    }

    fn series<'a>(&self, array: Output<'a>, head: usize) -> Output<'a> {
        array.at(2, head).at(0, self.sequence)
    }

    #[inline(always)]
    fn backward_head<V: Vector>(
        &self,
        h: usize,
        targets: &Targets,
        memory: &mut Memory<V>,
    ) -> Result<()> {
        let Task { rule, arrays, sequence, .. } = *self;
        let head = rule.head(sequence, h, 0..rule.v.shape()[3]);
        let Checkpoints { states: saved, interval } = arrays.checkpoints;
        let last = arrays.grad_final_state.map(|states| states.at(0, sequence).at(0, h));
        head.load_state(last, &mut memory.grad_state);
        for whole in pieces(0..rule.length(), interval).rev() {
            let first = match whole.start {
                0 => head.initial_state,
                step => Some(saved.at(0, rule.checkpoint(sequence, step, interval)).at(0, h)),
            };
            head.load_state(first, &mut memory.states[0]);
            self.recompute(&head, whole.clone(), memory)?;
            for (index, steps) in pieces(whole.clone(), memory.window_size).enumerate().rev() {
                let prefetcher = &mut memory.scratch.prefetcher;
                prefetcher.clear();
                if index == 0 {
                    head.prefetch(prefetcher, whole.start.saturating_sub(interval));
                }
                let before = steps.start.saturating_sub(SPAN);
                prefetcher.add(targets.grad_y, before..steps.start);
                for array in targets.written() {
                    prefetcher.add(array.view(), steps.clone());
                }
                backward_window(&head, index, steps.clone(), targets, memory)?;
                if steps.start % FLUSH_EVERY == 0 {
                    math::flush_all(memory.grad_state.all());
                }
            }
        }
        if let Some(initial) = arrays.grad.initial_state {
            initial.at(0, sequence).at(0, h).store_rows(0, &memory.grad_state, 0..head.key_dim());
        }
        Ok(())
    }

    /// Fills `states` and `spans` by running forward through the interval `whole`.
    #[inline(always)]
    fn recompute<V: Vector>(
        &self,
        head: &Head,
        whole: Range<usize>,
        memory: &mut Memory<V>,
    ) -> Result<()> {
        let Memory { window, window_size, scratch, states, spans, .. } = memory;
        for (index, steps) in pieces(whole.clone(), *window_size).enumerate() {
            self.cancellation.check_before(3 * SPAN * head.key_dim() * head.value_dim())?;
            head.seek(window, steps.clone());
            scratch.prefetcher.clear();
            // Every span after a window's first starts with a reset, so only the last span affects
            // the next state.
            let (span, has_next) = (window.spans().next_back(), steps.end < whole.end);
            if has_next {
                head.prefetch(&mut scratch.prefetcher, steps.end);
            }
            if let Some(span) = &span {
                find_errors(head, span, &mut spans[index], &states[index], scratch)?;
            }
            if has_next {
                let (before, after) = states.split_at_mut(index + 1);
                after[0].all().copy_from_slice(before[index].all());
                if let Some(span) = &span {
                    spans[index].advance(head, span, &mut after[0], &mut scratch.prefetcher);
                }
            }
        }
        Ok(())
    }
}

#[inline(always)]
fn find_errors<V: Vector>(
    head: &Head,
    span: &Span,
    current: &mut HeadSpan<V>,
    state: &Matrix<V>,
    scratch: &mut Scratch<V>,
) -> Result<()> {
    // The spans do not come in order, and the forward pass has checked the longer runs.
    scratch.growth.clear();
    current.load(head, span, scratch)?;
    current.solve::<false>(head, span, state, scratch);
    Ok(())
}

/// Takes the gradient of the state back through window `index` of the interval.
#[inline(always)]
fn backward_window<V: Vector>(
    head: &Head,
    index: usize,
    steps: Range<usize>,
    targets: &Targets,
    memory: &mut Memory<V>,
) -> Result<()> {
    let Memory { window, scratch, pass, states, spans, grad_state, earlier, .. } = memory;
    let (current, state) = (&mut spans[index], &states[index]);
    head.seek(window, steps);
    for array in targets.written() {
        window.clear_masked(array);
    }
    for (from_last, span) in window.spans().rev().enumerate() {
        if from_last > 0 {
            find_errors(head, &span, current, state, scratch)?;
        }
        span.load(targets.grad_y, &mut pass.grad_y);
        pass.run((head, &span), current, state, grad_state, &mut scratch.prefetcher);
        targets.write(&span, pass, earlier);
    }
    Ok(())
}

impl<'a> Targets<'a> {
    fn written(&self) -> impl Iterator<Item = Output<'a>> {
        self.qk.into_iter().chain([self.v]).chain(self.g).chain(self.beta)
    }

    #[inline(always)]
    fn write<V: Vector>(&self, span: &Span, pass: &mut BackwardPass<V>, earlier: &mut Matrix<V>) {
        let keys = &mut pass.grad_keys;
        for (i, grad) in [&mut keys.q, &mut keys.k].into_iter().enumerate() {
            if let Some(sums) = self.earlier_qk {
                span.load(sums[i], earlier);
                for (grad, earlier) in grad.all().iter_mut().zip(earlier.all()) {
                    *grad = *grad + *earlier;
                }
            }
            span.store(grad, self.qk[i]);
        }
        span.store(&pass.grad_v, self.v);
        if let Some(beta) = self.beta {
            write_each(span, &pass.grad_beta, beta);
        }
        match self.g {
            Some(g) if g.view().shape()[1] == 1 => {
                let mut sums = [V::zero(); SPAN];
                for t in 0..span.count {
                    for &vector in &keys.g[t] {
                        sums[t] = sums[t] + vector;
                    }
                }
                write_each(span, &sum_lanes(&sums, span.count), g);
            }
            Some(g) => span.store(&keys.g, g),
            None => {}
        }
    }
}

/// Writes one value for each step.
fn write_each<T: Real>(span: &Span, values: &[T], to: Output) {
    for (step, &value) in span.steps().zip(values) {
        to.set_row(step, &[value]);
    }
}
