//! The backward pass. It takes chunks last to first, and recomputes each from the state before it.

use std::f64::consts::LN_2;
use std::marker::PhantomData;
use std::ops::Range;

use super::forward::{FLUSH_EVERY, advance_all};
use super::inputs::Inputs;
use super::{Checkpoints, Scan};
use crate::array::{DType, Lookahead, Output, View};
use crate::error::Result;
use crate::plan::{Block, Blocks, CHUNK, PerStrip, Strip, Sums, clear_masked, pieces};
use crate::pool::{Stop, Workers};
use crate::simd::{Kernel, Real, Simd, Vector, math, sum_each};

/// States that go through a chunk together. Each keeps two strips in the first-level cache.
const TOGETHER: usize = 2;

/// The arrays of a backward pass, besides its inputs. Each gradient has its input's shape.
#[derive(Clone, Copy)]
pub struct Backward<'a> {
    pub checkpoints: Checkpoints<View<'a>>,
    pub grad_y: View<'a>,
    pub grad_final_state: Option<View<'a>>,

    pub grad_u: Output<'a>,
    pub grad_delta: Output<'a>,
    pub grad_a: Output<'a>,
    pub grad_b: Output<'a>,
    pub grad_c: Output<'a>,
    pub grad_d: Option<Output<'a>>,
    pub grad_z: Option<Output<'a>>,
    pub grad_delta_bias: Option<Output<'a>>,
    pub grad_initial_state: Option<Output<'a>>,
}

pub fn backward(workers: &Workers, scan: &Scan, arrays: &Backward) -> Result<()> {
    assert!(arrays.checkpoints.interval.is_multiple_of(CHUNK));
    [arrays.grad_u, arrays.grad_delta]
        .iter()
        .chain(&arrays.grad_z)
        .for_each(Output::prefer_huge_pages);
    match scan.u.dtype() {
        DType::F64 => backward_as::<f64>(workers, scan, arrays),
        _ => backward_as::<f32>(workers, scan, arrays),
    }
}

fn backward_as<T: Real>(workers: &Workers, scan: &Scan, arrays: &Backward) -> Result<()> {
    let ([batch, length, dim, _], n) = (scan.u.shape(), scan.n());
    let blocks = Blocks::for_sums(&scan.u, scan.channels_per_group());
    let mut per_channel = [n, 1, 1].map(|count| Sums::<T>::zeros(dim, count));
    let groups = [scan.b, scan.c].map(|view| view.shape()[2]);
    let mut per_step = groups.map(|groups| vec![Sums::<T>::zeros(n, length); batch * groups]);
    workers.reduce(
        blocks.len(),
        scan.work().saturating_mul(3),
        |index, stop| {
            let task = Task { scan, arrays, block: blocks.get(index), stop };
            workers.isa.run((task, PhantomData::<T>))
        },
        |index, part: PartialSums<T>| {
            let Block { sequence, channels } = blocks.get(index);
            for (total, part) in per_channel.iter_mut().zip(&part.per_channel) {
                total.add(channels.start, part);
            }
            for ((totals, groups), part) in per_step.iter_mut().zip(groups).zip(&part.per_step) {
                totals[sequence * groups + channels.start / (dim / groups)].add(0, part);
            }
        },
    )?;
    for (total, output) in
        per_channel.iter().zip([Some(arrays.grad_a), arrays.grad_d, arrays.grad_delta_bias])
    {
        output.inspect(|output| total.write(output));
    }
    for ((totals, groups), output) in
        per_step.iter().zip(groups).zip([arrays.grad_b, arrays.grad_c])
    {
        for (index, total) in totals.iter().enumerate() {
            total.write(&output.at(2, index % groups).at(0, index / groups).transposed());
        }
    }
    Ok(())
}

/// One block's share of the gradients that are sums.
struct PartialSums<T> {
    /// Of A, D and delta_bias.
    per_channel: [Sums<T>; 3],
    /// Of B and C, as `(n, length)`.
    per_step: [Sums<T>; 2],
}

struct Task<'a> {
    scan: &'a Scan<'a>,
    arrays: &'a Backward<'a>,
    block: Block,
    stop: &'a Stop<'a>,
}

impl<T: Real> Kernel for (Task<'_>, PhantomData<T>) {
    type Output = Result<PartialSums<T>>;

    #[inline(always)]
    fn run<S: Simd>(self) -> Result<PartialSums<T>> {
        self.0.run::<T::Vector<S>>()
    }
}

/// A block's gradients as they build up.
struct Gradients<V> {
    state: PerStrip<V>,
    a: PerStrip<V>,
    d: PerStrip<V>,
    bias: PerStrip<V>,
    /// By state and step of the chunk, not yet summed over the lanes, as is `c`.
    b: Vec<Strip<V>>,
    c: Vec<Strip<V>>,
    /// Of the current strip: of y after and before the gate, of the drive, and of `dt / ln 2`.
    gated: Strip<V>,
    y: Strip<V>,
    drive: Strip<V>,
    dt: Strip<V>,
}

/// What the recomputation of a strip starts from and leaves behind.
struct Replay<V> {
    /// The states before each chunk of the interval that is being retraced.
    starts: Vec<PerStrip<V>>,
    /// Which of those chunks is the current one.
    chunk: usize,
    /// Before the gate.
    y: Strip<V>,
    /// For each step, the decay and the state that it acted on.
    history: [[(V, V); TOGETHER]; CHUNK],
}

impl Task<'_> {
    #[inline(always)]
    fn run<V: Vector>(&self) -> Result<PartialSums<V::Scalar>> {
        let Task { scan, arrays, block, stop } = self;
        let (n, length, zeros) = (scan.n(), scan.u.shape()[1], [V::zero(); CHUNK]);
        let mut inputs = Inputs::<V>::new(scan, block);
        let last = arrays.grad_final_state.map(|state| state.at(0, block.sequence));
        let mut grad = Gradients {
            state: PerStrip::load(last, block, n),
            a: PerStrip::load(None, block, n),
            d: PerStrip::load(None, block, 1),
            bias: PerStrip::load(None, block, 1),
            b: vec![zeros; n],
            c: vec![zeros; n],
            gated: zeros,
            y: zeros,
            drive: zeros,
            dt: zeros,
        };
        let history = [[(V::zero(), V::zero()); TOGETHER]; CHUNK];
        let interval = arrays.checkpoints.interval;
        let starts = vec![grad.a.clone(); interval.min(length).div_ceil(CHUNK)];
        let mut replay = Replay { starts, chunk: 0, y: zeros, history };
        let mut per_step = [Sums::zeros(n, length), Sums::zeros(n, length)];
        let written = [Some(arrays.grad_u), Some(arrays.grad_delta), arrays.grad_z]
            .map(|o| o.map(|o| o.view()));
        let mut ahead =
            inputs.lookaheads(&[Some(arrays.grad_y), written[0], written[1], written[2]]);

        for steps in pieces(0..length, CHUNK).rev() {
            stop.check()?;
            if steps.end == length || steps.end % interval == 0 {
                self.find_starts(steps.start, &mut inputs, &mut replay, &ahead)?;
            }
            replay.chunk = steps.start % interval / CHUNK;
            inputs.load_chunk(steps.clone());
            for (strip, channels) in pieces(block.channels.clone(), V::LANES).enumerate() {
                block.aim(&mut ahead, &channels, steps.start, steps.start.saturating_sub(CHUNK));
                inputs.load_strip(strip, &channels, &mut replay.y);
                self.enter_strip(&inputs, &channels, &mut grad);
                let mut k = 0;
                while k < n {
                    let ahead = &ahead[k / TOGETHER % ahead.len()];
                    k += match k + TOGETHER <= n {
                        true => grad.retrace::<TOGETHER>(&inputs, &mut replay, strip, k, ahead),
                        false => grad.retrace::<1>(&inputs, &mut replay, strip, k, ahead),
                    };
                }
                self.leave_strip(&inputs, strip, &channels, &replay.y, &mut grad);
            }
            for (lanes, sums) in [&mut grad.b, &mut grad.c].into_iter().zip(&mut per_step) {
                for k in 0..n {
                    for some in pieces(0..steps.len(), V::LANES) {
                        let sum = sum_each(&lanes[k][some.start..]).lanes();
                        let row = &mut sums.row(k)[steps.start..];
                        row[some.clone()].copy_from_slice(&sum[..some.len()]);
                    }
                    lanes[k].fill(V::zero());
                }
            }
        }
        if let Some(initial) = arrays.grad_initial_state {
            grad.state.store(initial.at(0, block.sequence), block);
        }
        let per_channel = [grad.a.sums(block), grad.d.sums(block), grad.bias.sums(block)];
        Ok(PartialSums { per_channel, per_step })
    }

    /// Runs from the last checkpoint, or the initial state, to the chunk at step `last`.
    #[inline(always)]
    fn find_starts<V: Vector>(
        &self,
        last: usize,
        inputs: &mut Inputs<V>,
        replay: &mut Replay<V>,
        ahead: &[Lookahead],
    ) -> Result<()> {
        let Task { scan, arrays, block, stop } = self;
        let Checkpoints { states, interval } = arrays.checkpoints;
        let saved = match last / interval {
            0 => scan.initial_state.map(|state| state.at(0, block.sequence)),
            past => Some(states.at(0, block.sequence).at(0, past - 1).transposed()),
        };
        replay.starts[0].reload(saved, block);
        for (chunk, steps) in pieces(last - last % interval..last, CHUNK).enumerate() {
            stop.check()?;
            inputs.load_chunk(steps);
            let (before, after) = replay.starts.split_at_mut(chunk + 1);
            for (strip, channels) in pieces(block.channels.clone(), V::LANES).enumerate() {
                after[0][strip].copy_from_slice(&before[chunk][strip]);
                inputs.load_strip(strip, &channels, &mut replay.y);
                advance_all(inputs, strip, &mut after[0][strip], &mut replay.y, ahead);
            }
        }
        Ok(())
    }

    /// Takes the gradient of y back through the gate.
    #[inline(always)]
    fn enter_strip<V: Vector>(
        &self,
        inputs: &Inputs<V>,
        channels: &Range<usize>,
        grad: &mut Gradients<V>,
    ) {
        let count = inputs.steps.len().min(CHUNK);
        let from = self.arrays.grad_y.at(0, self.block.sequence);
        from.load(inputs.steps.start, channels, &mut grad.gated[..count]);
        for t in 0..count {
            (grad.y[t], grad.drive[t], grad.dt[t]) = (grad.gated[t], V::zero(), V::zero());
            if self.scan.z.is_some() {
                let (gate, slope) = math::silu(inputs.z[t]);
                (grad.y[t], grad.gated[t]) = (grad.gated[t] * gate, grad.gated[t] * slope);
            }
        }
    }

    /// Turns the strip's gradients into those of u, delta and z, and writes them.
    #[inline(always)]
    fn leave_strip<V: Vector>(
        &self,
        inputs: &Inputs<V>,
        strip: usize,
        channels: &Range<usize>,
        y: &Strip<V>,
        grad: &mut Gradients<V>,
    ) {
        let Task { scan, arrays, block, .. } = self;
        let (mut grad_d, mut grad_bias) = (V::zero(), V::zero());
        for run in &inputs.runs {
            for t in run.steps.start..run.steps.end.min(CHUNK) {
                let (mut grad_u, mut grad_dt) = (grad.drive[t], grad.dt[t] * V::constant(LN_2));
                if scan.scale_input {
                    (grad_u, grad_dt) =
                        (grad_u * inputs.dt[t], grad_u.mul_add(inputs.u[t], grad_dt));
                }
                if scan.d.is_some() {
                    grad_u = inputs.d[strip][0].mul_add(grad.y[t], grad_u);
                    grad_d = grad.y[t].mul_add(inputs.u[t], grad_d);
                }
                if scan.delta_softplus {
                    grad_dt = grad_dt * math::sigmoid(inputs.delta[t]);
                }
                grad_bias = grad_bias + grad_dt;
                (grad.drive[t], grad.dt[t], grad.gated[t]) =
                    (grad_u, grad_dt, grad.gated[t] * y[t]);
            }
        }
        grad.d[strip][0] = grad.d[strip][0] + grad_d;
        grad.bias[strip][0] = grad.bias[strip][0] + grad_bias;
        let outputs = [Some(arrays.grad_u), Some(arrays.grad_delta), arrays.grad_z];
        for (to, values) in outputs.iter().zip([&mut grad.drive, &mut grad.dt, &mut grad.gated]) {
            if let Some(to) = to {
                let values = &mut values[..inputs.steps.len()];
                clear_masked(&inputs.runs, values);
                to.at(0, block.sequence).store(inputs.steps.start, channels, values);
            }
        }
    }
}

impl<V: Vector> Gradients<V> {
    /// Takes states `first..first + K` forward through the chunk, then their gradients back.
    #[inline(always)]
    fn retrace<const K: usize>(
        &mut self,
        inputs: &Inputs<V>,
        replay: &mut Replay<V>,
        strip: usize,
        first: usize,
        ahead: &Lookahead,
    ) -> usize {
        let (b, c) = (&inputs.b[first..][..K], &inputs.c[first..][..K]);
        let (grad_b, grad_c) = (&mut self.b[first..][..K], &mut self.c[first..][..K]);
        let [mut a, mut h, mut grad_h, mut grad_a] = [[V::zero(); K]; 4];
        a.copy_from_slice(&inputs.a[strip][first..][..K]);
        h.copy_from_slice(&replay.starts[replay.chunk][strip][first..][..K]);
        for run in &inputs.runs {
            if run.reset {
                h = [V::zero(); K];
            }
            for steps in pieces(run.steps.clone(), FLUSH_EVERY) {
                for t in steps.start..steps.end.min(CHUNK) {
                    ahead.fetch(t);
                    let (dt, drive, grad_y) = (inputs.dt[t], inputs.drive[t], self.y[t]);
                    let mut y = replay.y[t];
                    let decays = math::decays(dt, &a);
                    for k in 0..K {
                        let decay = decays[k];
                        replay.history[t][k] = (decay, h[k]);
                        h[k] = decay.mul_add(h[k], V::splat(b[k][t]) * drive);
                        y = V::splat(c[k][t]).mul_add(h[k], y);
                        grad_c[k][t] = grad_y.mul_add(h[k], grad_c[k][t]);
                    }
                    replay.y[t] = y;
                }
                math::flush_all(&mut h);
            }
        }

        grad_h.copy_from_slice(&self.state[strip][first..][..K]);
        for run in inputs.runs.iter().rev() {
            for steps in pieces(run.steps.clone(), FLUSH_EVERY).rev() {
                for t in (steps.start..steps.end.min(CHUNK)).rev() {
                    let (dt, drive, grad_y) = (inputs.dt[t], inputs.drive[t], self.y[t]);
                    let (mut grad_drive, mut grad_dt) = (self.drive[t], self.dt[t]);
                    for k in 0..K {
                        let (decay, before) = replay.history[t][k];
                        let grad_after = V::splat(c[k][t]).mul_add(grad_y, grad_h[k]);
                        grad_b[k][t] = grad_after.mul_add(drive, grad_b[k][t]);
                        grad_drive = V::splat(b[k][t]).mul_add(grad_after, grad_drive);
                        grad_h[k] = grad_after * decay;
                        let grad_exponent = grad_h[k] * before;
                        grad_a[k] = grad_exponent.mul_add(dt, grad_a[k]);
                        grad_dt = grad_exponent.mul_add(a[k], grad_dt);
                    }
                    (self.drive[t], self.dt[t]) = (grad_drive, grad_dt);
                }
                math::flush_all(&mut grad_h);
            }
            if run.reset {
                grad_h = [V::zero(); K];
            }
        }
        self.state[strip][first..][..K].copy_from_slice(&grad_h);
        for k in 0..K {
            self.a[strip][first + k] = self.a[strip][first + k] + grad_a[k];
        }
        K
    }
}
