//! The backward pass of Mamba-2's scan. It takes the windows from last to first, and recomputes
//! their states from checkpoints.

use std::ops::Range;

use super::backward_span::{BackwardPass, sum_lanes};
use super::forward::FLUSH_EVERY;
use super::head::{Head, load_states};
use super::span::Group;
use super::{Block, SPAN, Ssd};
use crate::array::{Matrix, Output, Prefetcher, View, pieces};
use crate::ops::common::{Checkpoints, GradientSums, Span, Window};
use crate::runtime::error::Result;
use crate::runtime::pages::map_pages;
use crate::runtime::pool::{Cancellation, Workers};
use crate::simd::{Real, Vector, VectorKernel, math, with_precision};

/// The number of blocks to aim for. It is fixed, so that the bits of the sums over blocks do not
/// depend on the thread count.
const BLOCKS: usize = 8;

/// The arrays of a backward pass, besides the operator's inputs.
#[derive(Clone, Copy)]
pub struct Backward<'a> {
    pub checkpoints: Checkpoints<View<'a>>,
    pub grad_y: View<'a>,
    pub grad_final_state: Option<View<'a>>,
    pub grad: Gradients<'a>,
}

/// The gradients to write. Each has the name and the shape of an input in [`Ssd`].
#[derive(Clone, Copy)]
pub struct Gradients<'a> {
    pub x: Output<'a>,
    pub dt: Output<'a>,
    pub a: Output<'a>,
    pub b: Output<'a>,
    pub c: Output<'a>,
    pub d: Option<Output<'a>>,
    pub z: Option<Output<'a>>,
    pub dt_bias: Option<Output<'a>>,
    pub initial_state: Option<Output<'a>>,
}

pub fn backward(workers: &Workers, ssd: &Ssd, arrays: &Backward) -> Result<()> {
    assert!(arrays.checkpoints.interval.is_multiple_of(SPAN));
    map_pages(workers, arrays.grad.z.into_iter().chain([arrays.grad.x]))?;
    with_precision!(ssd.x.dtype(), T => backward_as::<T>(workers, ssd, arrays))
}

fn backward_as<T: Real>(workers: &Workers, ssd: &Ssd, arrays: &Backward) -> Result<()> {
    let ([batch, length, heads, head_dim], [_, _, groups, n]) = (ssd.x.shape(), ssd.b.shape());
    let blocks = ssd.blocks(BLOCKS);
    let mut per_head = [1, head_dim, 1].map(|count| GradientSums::<f64>::zeros(heads, count));
    let mut per_step = vec![None::<[GradientSums<T>; 2]>; batch * groups];
    workers.reduce(
        blocks.len(),
        ssd.work().saturating_mul(3),
        |index, cancellation| {
            workers.isa.run_as::<T, _>(Task { ssd, arrays, block: &blocks[index], cancellation })
        },
        |index, part: PartialSums<T>| {
            let Block { sequence, group, heads } = &blocks[index];
            for (total, part) in per_head.iter_mut().zip(&part.per_head) {
                total.add(heads.start, part);
            }
            match &mut per_step[sequence * groups + group] {
                Some(totals) => {
                    totals.iter_mut().zip(&part.per_step).for_each(|(a, b)| a.add(0, b))
                }
                first => *first = Some(part.per_step),
            }
        },
    )?;
    for (total, output) in
        per_head.iter().zip([Some(arrays.grad.a), arrays.grad.d, arrays.grad.dt_bias])
    {
        output.inspect(|output| total.write(output));
    }
    for (index, totals) in per_step.into_iter().enumerate() {
        let totals = totals.unwrap_or_else(|| [(); 2].map(|()| GradientSums::zeros(length, n)));
        for (total, output) in totals.iter().zip([arrays.grad.b, arrays.grad.c]) {
            total.write(&output.at(2, index % groups).at(0, index / groups));
        }
    }
    Ok(())
}

/// One block's share of the gradients that are sums.
struct PartialSums<T> {
    /// The gradients of A, D and dt_bias.
    per_head: [GradientSums<f64>; 3],
    /// The gradients of B and C, as `(length, n)`.
    per_step: [GradientSums<T>; 2],
}

struct Task<'a> {
    ssd: &'a Ssd<'a>,
    arrays: &'a Backward<'a>,
    block: &'a Block,
    cancellation: &'a Cancellation<'a>,
}

/// A task's working memory.
struct Scratch<V: Vector> {
    window: Window,
    group: Group<V>,
    head: Head<V>,
    pass: BackwardPass<V>,
    prefetcher: Prefetcher,
    /// `(steps, head_dim)`, as is `z`.
    y: Matrix<V>,
    z: Matrix<V>,
}

impl VectorKernel for Task<'_> {
    type Output<T: Real> = Result<PartialSums<T>>;

    #[inline(always)]
    fn run<V: Vector>(&self) -> Result<PartialSums<V::Scalar>> {
        let Task { ssd, arrays, block, cancellation } = *self;
        let (n, length, interval) = (ssd.n(), ssd.length(), arrays.checkpoints.interval);
        let mut scratch = Scratch {
            window: Window::default(),
            group: Group::new(n),
            head: Head::new(ssd),
            pass: BackwardPass::new(ssd),
            prefetcher: Prefetcher::default(),
            y: Matrix::zeros(SPAN, ssd.head_dim()),
            z: Matrix::zeros(SPAN, ssd.head_dim()),
        };
        let mut sums = PartialSums {
            per_head: [1, ssd.head_dim(), 1]
                .map(|count| GradientSums::zeros(block.heads.len(), count)),
            per_step: [GradientSums::zeros(length, n), GradientSums::zeros(length, n)],
        };
        let mut grad_states = load_states::<V>(ssd, block, arrays.grad_final_state);
        // The states before each window of an interval.
        let mut starts = vec![grad_states.clone(); interval.min(length).div_ceil(SPAN)];

        for whole in pieces(0..length, interval).rev() {
            self.recompute_states(whole.clone(), &mut starts, &mut scratch)?;
            for (index, steps) in pieces(whole, SPAN).enumerate().rev() {
                cancellation.check()?;
                self.backward_window(
                    steps.clone(),
                    &starts[index],
                    &mut grad_states,
                    &mut sums,
                    &mut scratch,
                );
                if steps.start % FLUSH_EVERY == 0 {
                    for state in &mut grad_states {
                        math::flush_all(state.all());
                    }
                }
            }
        }
        if let Some(initial) = arrays.grad.initial_state {
            for (state, h) in grad_states.iter().zip(block.heads.clone()) {
                initial.at(0, block.sequence).at(0, h).transposed().store_rows(0, state, 0..n);
            }
        }
        Ok(sums)
    }
}

impl Task<'_> {
    /// Fills `starts` by running forward through the interval `whole`, from its checkpoint or from
    /// the initial state.
    #[inline(always)]
    fn recompute_states<V: Vector>(
        &self,
        whole: Range<usize>,
        starts: &mut [Vec<Matrix<V>>],
        scratch: &mut Scratch<V>,
    ) -> Result<()> {
        let Task { ssd, arrays, block, cancellation } = *self;
        let Scratch { window, group, head, prefetcher, .. } = scratch;
        if whole.start == 0 {
            starts[0] = load_states(ssd, block, ssd.initial_state);
        } else {
            let Checkpoints { states, interval } = arrays.checkpoints;
            let saved = states.at(0, ssd.checkpoint(block, whole.start, interval));
            for (state, h) in starts[0].iter_mut().zip(block.heads.clone()) {
                saved.at(0, h).load_rows(0, state, 0..ssd.n());
            }
        }
        for (index, steps) in pieces(whole.start..(whole.end - 1) / SPAN * SPAN, SPAN).enumerate() {
            cancellation.check()?;
            let (before, after) = starts.split_at_mut(index + 1);
            block.seek(ssd, window, steps.clone());
            // Every span after a window's first starts with a reset, so only the last span affects
            // the final state.
            let span = window.spans().next_back();
            if let Some(span) = &span {
                group.load_b(ssd, block, span);
            }
            for (i, h) in block.heads.clone().enumerate() {
                after[0][i].all().copy_from_slice(before[index][i].all());
                if let Some(span) = &span {
                    block.aim(prefetcher, &[Some(ssd.x)], span, h, steps.end);
                    head.load(ssd, block, span, h);
                    head.advance(group, span, &mut after[0][i], prefetcher);
                }
            }
        }
        Ok(())
    }

    /// Takes the gradients of the states back through one window.
    #[inline(always)]
    fn backward_window<V: Vector>(
        &self,
        steps: Range<usize>,
        states: &[Matrix<V>],
        grad_states: &mut [Matrix<V>],
        sums: &mut PartialSums<V::Scalar>,
        scratch: &mut Scratch<V>,
    ) {
        let Task { ssd, arrays, block, .. } = *self;
        let Scratch { window, group, head, pass, prefetcher, y, z } = scratch;
        let written =
            [Some(arrays.grad.x), arrays.grad.z].map(|array| array.map(|array| array.view()));
        let series = [written[0], written[1], ssd.z, Some(ssd.x), Some(arrays.grad_y)];
        block.seek(ssd, window, steps.clone());
        for array in [arrays.grad.x, arrays.grad.dt].into_iter().chain(arrays.grad.z) {
            block.clear_masked(window, array);
        }
        for span in window.spans().rev() {
            group.load(ssd, block, &span);
            pass.start(group, &span);
            for (i, h) in block.heads.clone().enumerate() {
                block.aim(prefetcher, &series, &span, h, steps.start.saturating_sub(SPAN));
                head.load(ssd, block, &span, h);
                head.decay_scores(group, &span);
                span.load(arrays.grad_y.at(2, h).at(0, block.sequence), &mut pass.grad_y);
                if let (Some(from), Some(to)) = (ssd.z, arrays.grad.z) {
                    head.output(ssd, group, &span, &states[i], y, prefetcher);
                    span.load(from.at(2, h).at(0, block.sequence), z);
                    for t in 0..span.count {
                        for ((z, &y), grad) in z[t].iter_mut().zip(&y[t]).zip(&mut pass.grad_y[t]) {
                            let (gate, slope) = math::silu(*z);
                            (*z, *grad) = (*grad * slope * y, *grad * gate);
                        }
                    }
                    span.store(z, to.at(2, h).at(0, block.sequence));
                }
                pass.backward_head(head, group, &span, &states[i], &grad_states[i], prefetcher);
                self.write_head_gradients(&span, h, head, pass, &mut sums.per_head);
                pass.propagate_grad_state(head, group, &span, &mut grad_states[i], prefetcher);
            }
            pass.finish(group, &span);
            for (sums, gradient) in sums.per_step.iter_mut().zip([&pass.grad_b, &pass.grad_c]) {
                span.store(&gradient.total, sums.output());
            }
        }
    }

    /// Computes and writes a head's gradients of x and dt, and adds to its gradients of A, D and
    /// dt_bias in `sums`.
    #[inline(always)]
    fn write_head_gradients<V: Vector>(
        &self,
        span: &Span,
        h: usize,
        head: &Head<V>,
        pass: &mut BackwardPass<V>,
        sums: &mut [GradientSums<f64>; 3],
    ) {
        let Task { ssd, arrays, block, .. } = *self;
        let [grad_a, grad_d, grad_bias] =
            sums.each_mut().map(|sums| sums.row(h - block.heads.start));
        let mut through_drive = [V::zero(); SPAN];
        for (j, channels) in pieces(0..ssd.head_dim(), V::LANES).enumerate() {
            let (d, mut sum) = (head.d[j], V::zero());
            for t in 0..span.count.min(SPAN) {
                let (x, grad_y, grad) =
                    (head.x[t][j], pass.grad_y[t][j], &mut pass.grad_drive[t][j]);
                through_drive[t] = grad.mul_add(x, through_drive[t]);
                *grad = *grad * V::splat(head.dt[t]);
                if ssd.d.is_some() {
                    (*grad, sum) = (d.mul_add(grad_y, *grad), x.mul_add(grad_y, sum));
                }
            }
            for (total, lane) in grad_d[channels].iter_mut().zip(sum.lanes()) {
                *total += lane.to_f64();
            }
        }
        span.store(&pass.grad_drive, arrays.grad.x.at(2, h).at(0, block.sequence));
        let (through_drive, a) = (sum_lanes(&through_drive), ssd.a.get(h, 0));
        let to = arrays.grad.dt.at(2, h).at(0, block.sequence);
        for (t, step) in span.steps().enumerate() {
            let exponent = pass.grad_exponent[t];
            let grad_dt = (exponent * a + through_drive[t].to_f64()) * head.slope[t].to_f64();
            to.set_row(step, &[grad_dt]);
            grad_a[0] += exponent * head.dt[t].to_f64();
            grad_bias[0] += grad_dt;
        }
    }
}
