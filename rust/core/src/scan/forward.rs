//! The forward pass.

use std::marker::PhantomData;

use super::inputs::{GROUP, Inputs};
use super::{Checkpoints, Scan};
use crate::array::{DType, Lookahead, Output};
use crate::error::Result;
use crate::plan::{Block, Blocks, CHUNK, PerStrip, Strip, clear_masked, pieces};
use crate::pool::{Stop, Workers};
use crate::simd::{Kernel, Real, Simd, Vector, math};

/// States updated together. Their exps overlap, and they share the loads of each step.
const TOGETHER: usize = 4;
/// Steps between two flushes of nearly denormal states.
pub(super) const FLUSH_EVERY: usize = 16;

/// The arrays of a forward pass, besides its inputs.
#[derive(Clone, Copy)]
pub struct Forward<'a> {
    /// `(batch, dim, n)`.
    pub final_state: Output<'a>,
    /// `(batch, length, dim)`.
    pub y: Output<'a>,
    pub checkpoints: Option<Checkpoints<Output<'a>>>,
}

pub fn forward(workers: &Workers, scan: &Scan, arrays: &Forward) -> Result<()> {
    arrays.y.prefer_huge_pages();
    arrays.checkpoints.inspect(|saved| saved.states.prefer_huge_pages());
    let threads = workers.threads_for(scan.work());
    let blocks = Blocks::for_threads(&scan.u, scan.channels_per_group(), threads);
    workers.for_each(blocks.len(), scan.work(), |index, stop| {
        let task = Task { scan, arrays, block: blocks.get(index), stop };
        match scan.u.dtype() {
            DType::F64 => workers.isa.run((task, PhantomData::<f64>)),
            _ => workers.isa.run((task, PhantomData::<f32>)),
        }
    })
}

struct Task<'a> {
    scan: &'a Scan<'a>,
    arrays: &'a Forward<'a>,
    block: Block,
    stop: &'a Stop<'a>,
}

impl<T: Real> Kernel for (Task<'_>, PhantomData<T>) {
    type Output = Result<()>;

    #[inline(always)]
    fn run<S: Simd>(self) -> Result<()> {
        self.0.run::<T::Vector<S>>()
    }
}

impl Task<'_> {
    #[inline(always)]
    fn run<V: Vector>(&self) -> Result<()> {
        let Task { scan, arrays, block, stop } = self;
        let (n, length) = (scan.n(), scan.u.shape()[1]);
        let mut inputs = Inputs::<V>::new(scan, block);
        let initial = scan.initial_state.map(|state| state.at(0, block.sequence));
        let mut states = PerStrip::<V>::load(initial, block, n);
        let mut ahead = inputs.lookaheads(&[Some(arrays.y.view())]);
        let mut y = [V::zero(); CHUNK];

        for steps in pieces(0..length, CHUNK) {
            stop.check()?;
            inputs.load_chunk(steps.clone());
            for (strip, channels) in pieces(block.channels.clone(), V::LANES).enumerate() {
                block.aim(&mut ahead, &channels, steps.start, steps.end);
                inputs.load_strip(strip, &channels, &mut y);
                advance_all(&inputs, strip, &mut states[strip], &mut y, &ahead);
                if scan.z.is_some() {
                    let groups =
                        y.as_chunks_mut::<GROUP>().0.iter_mut().zip(inputs.z.as_chunks().0);
                    for (y, z) in groups.take(steps.len().div_ceil(GROUP)) {
                        math::gate_all(y, z);
                    }
                }
                let y = &mut y[..steps.len()];
                clear_masked(&inputs.runs, y);
                arrays.y.at(0, block.sequence).store(steps.start, &channels, y);
            }
            if let Some(Checkpoints { states: saved, interval }) = arrays.checkpoints
                && (steps.end % interval == 0 || steps.end == length)
                && steps.start / interval < saved.view().shape()[1]
            {
                let checkpoint = saved.at(0, block.sequence).at(0, steps.start / interval);
                states.store(checkpoint.transposed(), block);
            }
        }
        states.store(arrays.final_state.at(0, block.sequence), block);
        Ok(())
    }
}

/// Takes a strip's states through the chunk, adding to `y`.
#[inline(always)]
pub(super) fn advance_all<V: Vector>(
    inputs: &Inputs<V>,
    strip: usize,
    state: &mut [V],
    y: &mut Strip<V>,
    ahead: &[Lookahead],
) {
    let mut k = 0;
    while k < state.len() {
        let ahead = &ahead[k / TOGETHER % ahead.len()];
        k += match k + TOGETHER <= state.len() {
            true => advance::<V, TOGETHER>(inputs, strip, k, state, y, ahead),
            false => advance::<V, 1>(inputs, strip, k, state, y, ahead),
        };
    }
}

/// Takes states `first..first + K` through the chunk in registers, adding their share to `y`.
#[inline(always)]
fn advance<V: Vector, const K: usize>(
    inputs: &Inputs<V>,
    strip: usize,
    first: usize,
    state: &mut [V],
    y: &mut Strip<V>,
    ahead: &Lookahead,
) -> usize {
    let (b, c) = (&inputs.b[first..][..K], &inputs.c[first..][..K]);
    let (mut a, mut h) = ([V::zero(); K], [V::zero(); K]);
    a.copy_from_slice(&inputs.a[strip][first..][..K]);
    h.copy_from_slice(&state[first..][..K]);
    for run in &inputs.runs {
        if run.reset {
            h = [V::zero(); K];
        }
        for steps in pieces(run.steps.clone(), FLUSH_EVERY) {
            for t in steps.start..steps.end.min(CHUNK) {
                ahead.fetch(t);
                let (dt, drive, mut sum) = (inputs.dt[t], inputs.drive[t], y[t]);
                let decays = math::decays(dt, &a);
                for k in 0..K {
                    h[k] = decays[k].mul_add(h[k], V::splat(b[k][t]) * drive);
                    sum = V::splat(c[k][t]).mul_add(h[k], sum);
                }
                y[t] = sum;
            }
            math::flush_all(&mut h);
        }
    }
    state[first..][..K].copy_from_slice(&h);
    K
}
