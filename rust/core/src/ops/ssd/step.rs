//! One step of decoding for Mamba-2, which updates the state in place.
//!
//! This is Mamba-1's step, specialised for an A that is the same for all of a channel's states. A
//! channel's states are adjacent in memory, so here they sit in the vector lanes, and need no
//! transposing when they are loaded and stored.

use std::f64::consts::LOG2_E;

use crate::array::{Output, Prefetcher, pieces};
use crate::ops::common::{Sequence, Slots};
use crate::ops::scan::{self, Step};
use crate::runtime::error::Result;
use crate::runtime::pool::Workers;
use crate::simd::{MAX_LANES, Real, Vector, VectorKernel, math};

/// How many channels ahead the states are prefetched.
const AHEAD: usize = 4;

/// Unlike in [`scan::step`], `dt` is `(batch, heads)`, and `a` and `dt_bias` are `(heads)`. The
/// number of groups must divide the number of heads. The state gets the same bits as from
/// [`scan::step`], but y is summed in another order.
pub fn step(workers: &Workers, step: &Step, y: &Output) -> Result<()> {
    let ([batch, heads, dim, _], [slots, _, _, n]) = (step.x.shape(), step.state.view().shape());
    assert!(step.before.is_none() && !step.a_is_log && step.scale_input);
    let step = &Step {
        dt: step.dt.repeated(2, dim),
        a: step.a.repeated(1, dim).repeated(2, n),
        dt_bias: step.dt_bias.map(|bias| bias.repeated(1, dim)),
        ..*step
    };
    assert!([step.b, step.c].iter().all(|each| heads % each.shape()[1] == 0));
    if n < MAX_LANES || batch * heads * dim == 0 {
        return scan::step(workers, step, y);
    }
    let slots = Slots::new("state_batch_indices", step.state_batch_indices, batch, slots)?;
    let parts: Vec<usize> = (0..heads).collect();
    // The states come from main memory, so an update costs about four of the scan's.
    slots.for_each(workers, &parts, heads * dim * n * 4, |sequence, &head| {
        let task = Task { step, y, sequence, head };
        workers.isa.run_for(step.x.dtype(), task)
    })
}

struct Task<'a> {
    step: &'a Step<'a>,
    y: &'a Output<'a>,
    sequence: Sequence,
    head: usize,
}

impl VectorKernel for Task<'_> {
    type Output<T: Real> = ();

    #[inline(always)]
    fn run<V: Vector>(&self) {
        let Task { step, y, sequence: Sequence { index, slot, writes }, head } = *self;
        let ([_, heads, dim, n], y) = (step.state.view().shape(), y.at(0, index));
        let Some(slot) = slot else { return y.set_row(head, &vec![0f32; dim]) };
        let state = step.state.at(0, slot).at(0, head);
        let mut b = vec![V::zero(); n.div_ceil(V::LANES)];
        let mut c = b.clone();
        for (to, from) in [(&mut b, step.b), (&mut c, step.c)] {
            from.at(0, index).load_row(head / (heads / from.shape()[1]), to);
        }
        let in_last = V::constant((n % V::LANES) as f64);
        let mut prefetcher = Prefetcher::default();
        prefetcher.add(state.view(), dim.min(AHEAD)..dim);
        for channels in pieces(0..dim, V::LANES) {
            let (x, dt) = step.inputs::<V>(index, head, &channels);
            let rates = step.a.at(2, 0).vector::<V>(head, &channels) * V::constant(LOG2_E);
            let (decays, drives) = (math::exp2(dt * rates).lanes(), (dt * x).lanes());
            let mut sums = [V::zero(); MAX_LANES];
            for (i, channel) in channels.clone().enumerate() {
                let (decay, drive) = (V::splat(decays[i]), V::splat(drives[i]));
                prefetcher.fetch();
                let mut sum = V::zero();
                state.change_row(
                    channel,
                    writes,
                    #[inline(always)]
                    |k, old: V| {
                        let mut h = [decay.mul_add(old, b[k] * drive)];
                        if k == n / V::LANES {
                            // An infinite drive would turn the lanes past `n` into NaN.
                            h[0] = V::indices().if_below(in_last, h[0], V::zero());
                        }
                        sum = c[k].mul_add(h[0], sum);
                        math::flush_all(&mut h);
                        h[0]
                    },
                );
                sums[i] = sum;
            }
            let sum = V::sum_each(&sums) + step.skip(head, &channels, x);
            y.store(head, &channels, &[step.gated(index, head, &channels, sum)]);
        }
    }
}
