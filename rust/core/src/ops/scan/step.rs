//! One step of decoding, which updates the state in place. The results have the same bits as the
//! forward pass gives for one step.
//!
//! A single step needs no buffers over time, so each vector of channels is loaded, updated and
//! stored at once.

use std::f64::consts::LOG2_E;
use std::ops::Range;

use super::channels_per_group;
use crate::array::{Output, View, pieces};
use crate::ops::common::{Sequence, Slots};
use crate::runtime::error::Result;
use crate::runtime::plan::WIDEST_BLOCK;
use crate::runtime::pool::Workers;
use crate::simd::{MAX_LANES, Real, Vector, VectorKernel, math};

/// Exps computed side by side, so that they overlap in the pipeline.
const UNROLL: usize = 4;
/// The cost of a state update here, where the forward pass's, whose state stays in a register,
/// costs 1.
const COST: usize = 4;

/// The arguments of a decoding step. Channel `d` of head `h` is channel `h · dim + d` of the scan.
#[derive(Clone, Copy)]
pub struct Step<'a> {
    /// `(slots, heads, dim, n)`.
    pub state: Output<'a>,
    /// The array to read the old state from, if that is not `state` itself.
    pub before: Option<View<'a>>,
    /// `(batch, heads, dim)`, as are `dt`, `z` and y. The arithmetic is in `f64` if `x` is float64.
    pub x: View<'a>,
    pub dt: View<'a>,
    pub z: Option<View<'a>>,
    /// `(heads, dim, n)`.
    pub a: View<'a>,
    /// Whether `a` holds `log(-A)`.
    pub a_is_log: bool,
    /// `(batch, groups, n)`, as is `c`.
    pub b: View<'a>,
    pub c: View<'a>,
    /// `(heads, dim)`, as is `dt_bias`.
    pub d: Option<View<'a>>,
    pub dt_bias: Option<View<'a>>,
    pub dt_softplus: bool,
    pub scale_input: bool,
    pub state_batch_indices: Option<&'a [i64]>,
}

/// The parts of a step that Mamba-2's step shares. Each method works on one vector of a head's
/// channels, and `index` is the sequence's index in the batch.
impl Step<'_> {
    /// Returns x, and dt after its bias and softplus.
    #[inline(always)]
    pub(crate) fn inputs<V: Vector>(
        &self,
        index: usize,
        head: usize,
        channels: &Range<usize>,
    ) -> (V, V) {
        let mut dt = [self.dt.at(0, index).vector::<V>(head, channels)];
        if let Some(bias) = self.dt_bias {
            dt[0] = dt[0] + bias.vector(head, channels);
        }
        if self.dt_softplus {
            dt = math::softplus_all(dt).0;
        }
        (self.x.at(0, index).vector(head, channels), dt[0])
    }

    #[inline(always)]
    pub(crate) fn skip<V: Vector>(&self, head: usize, channels: &Range<usize>, x: V) -> V {
        match self.d {
            Some(d) => d.vector::<V>(head, channels) * x,
            None => V::zero(),
        }
    }

    #[inline(always)]
    pub(crate) fn gated<V: Vector>(
        &self,
        index: usize,
        head: usize,
        channels: &Range<usize>,
        y: V,
    ) -> V {
        let mut y = [y];
        if let Some(z) = self.z {
            math::gate_all(&mut y, &[z.at(0, index).vector(head, channels)]);
        }
        y[0]
    }
}

/// Some channels of one head, which share their group of B and their group of C.
struct Part {
    head: usize,
    channels: Range<usize>,
}

pub fn step(workers: &Workers, step: &Step, y: &Output) -> Result<()> {
    let ([batch, heads, dim, _], [slots, _, _, n]) = (step.x.shape(), step.state.view().shape());
    if batch == 0 || heads == 0 || dim == 0 {
        return Ok(());
    }
    let slots = Slots::new("state_batch_indices", step.state_batch_indices, batch, slots)?;
    let per_group = channels_per_group(heads * dim, step.b.shape()[1], step.c.shape()[1]);
    let mut parts = Vec::new();
    for head in 0..heads {
        let mut start = 0;
        while start < dim {
            let left_in_group = per_group - (head * dim + start) % per_group;
            let end = dim.min(start + left_in_group.min(WIDEST_BLOCK));
            parts.push(Part { head, channels: start..end });
            start = end;
        }
    }
    slots.for_each(workers, &parts, heads * dim * n * COST, |sequence, part| {
        let task = Task { step, y, sequence, part };
        workers.isa.run_for(step.x.dtype(), task)
    })
}

struct Task<'a> {
    step: &'a Step<'a>,
    y: &'a Output<'a>,
    sequence: Sequence,
    part: &'a Part,
}

impl VectorKernel for Task<'_> {
    type Output<T: Real> = ();

    #[inline(always)]
    fn run<V: Vector>(&self) {
        let Task { step, y, sequence: Sequence { index, slot, writes }, part } = *self;
        let (head, y) = (part.head, y.at(0, index));
        let Some(slot) = slot else {
            for channels in pieces(part.channels.clone(), V::LANES) {
                y.store(head, &channels, &[V::zero()]);
            }
            return;
        };
        let (state, rates) = (step.state.at(0, slot).at(0, head), step.a.at(0, head));
        let (state, rates) = (state.transposed(), rates.transposed());
        let before = step.before.unwrap_or(step.state.view()).at(0, slot).at(0, head).transposed();
        let (b, c) = (self.group::<V>(step.b), self.group::<V>(step.c));
        let n = state.view().shape()[0];
        let (mut h, mut decays) = (vec![V::zero(); n], vec![V::zero(); n.next_multiple_of(UNROLL)]);
        // Mamba-2 has one A for all the states of a channel, and so needs only one exp.
        let distinct = if rates.repeats_along(0) { 1 } else { n };

        for channels in pieces(part.channels.clone(), V::LANES) {
            let (x, dt) = step.inputs::<V>(index, head, &channels);
            rates.load(0, &channels, &mut decays[..distinct]);
            for some in &mut decays.as_chunks_mut::<UNROLL>().0[..distinct.div_ceil(UNROLL)] {
                for rate in some.iter_mut() {
                    *rate = *rate * V::constant(LOG2_E);
                }
                if step.a_is_log {
                    *some = math::exp2_all(*some);
                    for rate in some.iter_mut() {
                        *rate = *rate * V::constant(-LOG2_E);
                    }
                }
                *some = math::decays(dt, some);
            }
            let (drive, mut sum) =
                (if step.scale_input { dt * x } else { x }, step.skip(head, &channels, x));
            before.load(0, &channels, &mut h);
            for k in 0..n {
                h[k] = decays[k.min(distinct - 1)].mul_add(h[k], V::splat(b[k]) * drive);
                sum = V::splat(c[k]).mul_add(h[k], sum);
            }
            y.store(head, &channels, &[step.gated(index, head, &channels, sum)]);
            if writes {
                math::flush_all(&mut h);
                state.store(0, &channels, &h);
            }
        }
    }
}

impl Task<'_> {
    /// The n values of B or C that this task's channels share.
    #[inline(always)]
    fn group<V: Vector>(&self, matrix: View) -> Vec<V::Scalar> {
        let ([_, heads, dim, _], [_, groups, n, _]) = (self.step.x.shape(), matrix.shape());
        let group = (self.part.head * dim + self.part.channels.start) / (heads * dim / groups);
        let mut values = vec![V::Scalar::default(); n + MAX_LANES];
        for some in pieces(0..n, V::LANES) {
            matrix
                .at(0, self.sequence.index)
                .vector::<V>(group, &some)
                .store(&mut values[some.start..]);
        }
        values
    }
}
