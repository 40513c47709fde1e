//! The forward pass.

use std::marker::PhantomData;

use super::Scan;
use super::inputs::{GROUP, Inputs};
use crate::array::{DType, Lookahead, Output, View};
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
    /// `(batch, dim, n)`, as is `final_state`, which may be the same array.
    pub initial_state: Option<View<'a>>,
    pub final_state: Output<'a>,
    /// `(batch, length, dim)`.
    pub y: Output<'a>,
    /// The state before each chunk, `(batch, chunks, n, dim)`, for the backward pass.
    pub checkpoints: Option<Output<'a>>,
}

pub fn forward(workers: &Workers, scan: &Scan, arrays: &Forward) -> Result<()> {
    arrays.y.prefer_huge_pages();
    arrays.checkpoints.iter().for_each(Output::prefer_huge_pages);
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
        let initial = arrays.initial_state.map(|state| state.at(0, block.sequence));
        let mut states = PerStrip::<V>::load(initial, block, n);
        let mut ahead = inputs.lookaheads(&[Some(arrays.y.view())]);
        let mut y = [V::zero(); CHUNK];

        for (chunk, steps) in pieces(0..length, CHUNK).enumerate() {
            stop.check()?;
            inputs.load_chunk(steps.clone());
            if let Some(checkpoints) = arrays.checkpoints {
                states.store(checkpoints.at(0, block.sequence).at(0, chunk).transposed(), block);
            }
            for (strip, channels) in pieces(block.channels.clone(), V::LANES).enumerate() {
                block.aim(&mut ahead, &channels, steps.start, steps.end);
                inputs.load_strip(strip, &channels, &mut y);
                let (state, mut k) = (&mut states[strip], 0);
                while k < n {
                    let ahead = &ahead[k / TOGETHER % ahead.len()];
                    k += match k + TOGETHER <= n {
                        true => advance::<V, TOGETHER>(&inputs, strip, k, state, &mut y, ahead),
                        false => advance::<V, 1>(&inputs, strip, k, state, &mut y, ahead),
                    };
                }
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
        }
        states.store(arrays.final_state.at(0, block.sequence), block);
        Ok(())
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
