//! A few steps of decoding, which update the state in place. The results have the same bits as the
//! forward pass gives.

use std::ops::Range;

use crate::array::{Output, View, pieces};
use crate::ops::common::{Sequence, Slots};
use crate::runtime::error::Result;
use crate::runtime::plan::{CHUNK, WIDEST_BLOCK};
use crate::runtime::pool::Workers;
use crate::simd::{DType, Real, Vector, VectorKernel, math};

#[derive(Clone, Copy)]
pub struct Step<'a> {
    /// `(batch, length, dim)`, as is y. The arithmetic is in `f64` if `x` is float64.
    pub x: View<'a>,
    /// `(slots, dim, kept)`: the last `kept ≥ width - 1` inputs, oldest first.
    pub state: Output<'a>,
    /// The array to read the old state from, if that is not `state` itself.
    pub before: Option<View<'a>>,
    /// `(dim, width)`, with the last tap on the newest step.
    pub weight: View<'a>,
    /// `(dim)`.
    pub bias: Option<View<'a>>,
    pub silu: bool,
    /// If given, each state is a ring buffer whose oldest input is at the sequence's index here,
    /// modulo `kept`.
    pub cache_seqlens: Option<&'a [i64]>,
    pub conv_state_indices: Option<&'a [i64]>,
}

pub fn step(workers: &Workers, step: &Step, y: &Output) -> Result<()> {
    let ([batch, length, dim, _], [slots, _, kept, _]) =
        (step.x.shape(), step.state.view().shape());
    if batch == 0 || length == 0 || dim == 0 {
        return Ok(());
    }
    let slots = Slots::new("conv_state_indices", step.conv_state_indices, batch, slots)?;
    let parts: Vec<_> = pieces(0..dim, WIDEST_BLOCK).collect();
    let work = (length + kept).saturating_mul(dim * step.weight.shape()[1]);
    slots.for_each(workers, &parts, work, |sequence, channels| {
        let task = Task { step, y: Some(y), sequence, channels };
        let dtype = step.x.dtype();
        if dtype != DType::F64 && step.state.view().dtype() == DType::F64 {
            // A float64 state must keep digits that `f32` lacks, so a second run in `f64` updates
            // the state.
            let only_y = Task { sequence: Sequence { writes: false, ..sequence }, ..task };
            workers.isa.run_for(dtype, only_y);
            workers.isa.run_for(DType::F64, Task { y: None, ..task })
        } else {
            workers.isa.run_for(dtype, task)
        }
    })
}

#[derive(Clone, Copy)]
struct Task<'a> {
    step: &'a Step<'a>,
    y: Option<&'a Output<'a>>,
    sequence: Sequence,
    channels: &'a Range<usize>,
}

impl VectorKernel for Task<'_> {
    type Output<T: Real> = ();

    #[inline(always)]
    fn run<V: Vector>(&self) {
        let Task { step, y, sequence: Sequence { index, slot, writes }, channels } = *self;
        let (x, weight) = (step.x.at(0, index), step.weight.transposed());
        let (length, width, kept) = (x.shape()[0], weight.shape()[0], step.state.view().shape()[2]);
        let state = slot.map(|slot| step.state.at(0, slot).transposed());
        let before = step.before.unwrap_or(step.state.view());
        let before = slot.map(|slot| before.at(0, slot).transposed());
        let ring = step.cache_seqlens.filter(|_| kept > 0);
        let oldest = ring.map(|starts| starts[index].rem_euclid(kept as i64) as usize);
        let room = length.min(CHUNK);
        let mut buffer = vec![V::zero(); width + kept + 2 * room];
        let (taps, rest) = buffer.split_at_mut(width);
        let (window, results) = rest.split_at_mut(kept + room);

        for channels in pieces(channels.clone(), V::LANES) {
            let mut bias = [V::zero()];
            if let Some(given) = step.bias {
                given.transposed().load(0, &channels, &mut bias);
            }
            weight.load_all(&channels, taps);
            if let Some(before) = before {
                before.load_all(&channels, &mut window[..kept]);
                window[..kept].rotate_left(oldest.unwrap_or(0));
            }
            for steps in pieces(0..length, CHUNK) {
                let results = &mut results[..steps.len()];
                if state.is_some() {
                    x.load(steps.start, &channels, &mut window[kept..][..steps.len()]);
                    for t in 0..steps.len() {
                        let mut sum = bias[0];
                        for (&tap, &value) in taps.iter().zip(&window[kept + 1 + t - width..]) {
                            sum = tap.mul_add(value, sum);
                        }
                        results[t] = if step.silu { math::silu(sum).0 } else { sum };
                    }
                    window.copy_within(steps.len()..steps.len() + kept, 0);
                }
                if let Some(y) = y {
                    y.at(0, index).store(steps.start, &channels, results);
                }
            }
            if let (Some(state), true) = (state, writes) {
                window[..kept].rotate_right(oldest.map_or(0, |oldest| (oldest + length) % kept));
                state.store_all(&channels, &window[..kept]);
            }
        }
    }
}
