//! A span's decays, for each step and each channel of the keys.
//!
//! A decay over several steps is always the product of the single steps' decays. The usual ratio of
//! two cumulative decays overflows once the summed g passes −88, and loses digits long before.

use std::f64::consts::LOG2_E;

use super::{Head, PerStep, SPAN};
use crate::array::{Accumulate, Matrix};
use crate::ops::common::Span;
use crate::runtime::error::{Error, Result};
use crate::simd::{DType, MAX_LANES, Real, Vector, math, outlined};

/// The most that the g of any consecutive steps may add up to. Within it no product of decays
/// overflows, and no decay that counts as 0 would have left a visible part of the state.
pub const MAX_GROWTH: f64 = 50.0;
/// The most for which steps are taken together. The updates can cancel the growth of a state at
/// each step. Over a span, they would cancel it only after it had magnified the rounding errors.
pub const GENTLE_GROWTH: f64 = 2.0;

/// `value * decay`, rounded to a multiple of about 1e-31 so that it is never denormal. Adding and
/// subtracting a tiny number does that in one more operation, where a comparison would take three.
#[inline(always)]
pub fn decayed<V: Vector>(value: V, decay: V) -> V {
    let tiny = V::constant(if V::Scalar::DTYPE == DType::F32 { 8e-25 } else { 1e-275 });
    value.mul_add(decay, tiny) - tiny
}

pub struct Decays<V: Vector> {
    /// `(steps, key_dim)`: `exp g`.
    pub each: Matrix<V>,
    /// The sum of g over the span.
    total: Vec<V>,
    /// The decay over the whole span, as `high + low`.
    high: Vec<V::Scalar>,
    low: Vec<V::Scalar>,
}

pub struct Growth<V> {
    /// For each channel, the largest sum of g over steps that end with the latest one.
    latest: Vec<V>,
    /// The largest so far.
    peak: f64,
}

impl<V: Vector> Growth<V> {
    #[inline(always)]
    pub fn new(key_dim: usize) -> Self {
        Growth { latest: vec![V::zero(); key_dim.div_ceil(V::LANES)], peak: 0.0 }
    }

    #[inline(always)]
    pub fn clear(&mut self) {
        self.latest.fill(V::zero());
    }

    pub fn was_gentle(&self) -> bool {
        self.peak <= GENTLE_GROWTH
    }
}

impl<V: Vector> Decays<V> {
    #[inline(always)]
    pub fn new(key_dim: usize) -> Self {
        let padded = vec![V::Scalar::default(); key_dim.next_multiple_of(MAX_LANES)];
        let mut each = Matrix::zeros(SPAN, key_dim);
        each.all().fill(V::constant(1.0));
        let total = vec![V::zero(); key_dim.div_ceil(V::LANES)];
        Decays { each, total, high: padded.clone(), low: padded }
    }

    #[inline(always)]
    pub fn load(&mut self, head: &Head, span: &Span, growth: &mut Growth<V>) -> Result<()> {
        let Some(g) = head.g else { return Ok(()) };
        if !span.has_state {
            growth.clear();
        }
        let most = outlined!(V, {
            if g.shape()[1] == 1 {
                let mut logs = PerStep::default();
                for (log, step) in logs.iter_mut().zip(span.steps()) {
                    *log = Real::from_f64(g.get(step, 0));
                }
                self.set_for_all_channels(logs, span.count, &mut growth.latest[0])
            } else {
                span.load(g, &mut self.each);
                self.exponentiate(span.count, growth)
            }
        });
        growth.peak = most.lanes().iter().fold(growth.peak, |peak, lane| peak.max(lane.to_f64()));
        if growth.peak > MAX_GROWTH {
            return Err(Error::Invalid(format!(
                "g adds up to more than {MAX_GROWTH} over some consecutive steps, so the state \
                 could overflow; g is the log of the decay, and is expected to be at most 0"
            )));
        }
        Ok(())
    }

    /// Returns the largest growth, as does [`Decays::exponentiate`].
    #[inline(always)]
    fn set_for_all_channels(
        &mut self,
        logs: PerStep<V::Scalar>,
        count: usize,
        growth: &mut V,
    ) -> V {
        let (mut decays, mut total, mut most) = (logs, V::zero(), V::zero());
        for t in (0..SPAN).step_by(V::LANES) {
            math::exp2(V::load(&logs[t..]) * V::constant(LOG2_E)).store(&mut decays[t..]);
        }
        for t in 0..count {
            self.each[t].fill(V::splat(decays[t]));
            total = total + V::splat(logs[t]);
            grow(growth, &mut most, V::splat(logs[t]));
        }
        self.total.fill(total);
        most
    }

    /// Replaces the logs in `each` by the decays.
    #[inline(always)]
    fn exponentiate(&mut self, count: usize, growth: &mut Growth<V>) -> V {
        let mut most = V::zero();
        self.total.fill(V::zero());
        for t in 0..count {
            let (row, mut largest) = (&mut self.each[t], V::zero());
            for ((log, total), growth) in
                row.iter_mut().zip(&mut self.total).zip(&mut growth.latest)
            {
                *total = *total + *log;
                grow(growth, &mut largest, *log);
                *log = *log * V::constant(LOG2_E);
            }
            most = math::larger(most, largest);
            let (groups, rest) = row.as_chunks_mut::<4>();
            for group in groups {
                *group = math::exp2_all(*group);
            }
            for log in rest {
                *log = math::exp2(*log);
            }
        }
        most
    }

    /// Records the product of the span's decays. Where that is near 1, its rounding error would
    /// compound over the whole sequence, so the error is found from a series for `exp(total) − 1`.
    #[inline(always)]
    pub fn set_overall(&mut self, products: &[V]) {
        for (j, (&high, &total)) in products.iter().zip(&self.total).enumerate() {
            let (one, mut series) = (V::constant(1.0), V::constant(1.0));
            for term in (2..=9).rev() {
                series = (series * total).mul_add(V::constant(1.0 / f64::from(term)), one);
            }
            let error = series.mul_add(total, one - high);
            high.store(&mut self.high[j * V::LANES..]);
            total
                .abs()
                .if_below(V::constant(0.1), error, V::zero())
                .store(&mut self.low[j * V::LANES..]);
        }
    }

    /// Makes a product first scale its destination, a state or its gradient, by the overall decay.
    #[inline(always)]
    pub fn overall(&self) -> Accumulate<'_, V> {
        Accumulate::ScaleRowsAndAdd(&self.high, &self.low)
    }
}

/// Adds a step to the growth. A NaN starts it again from 0.
#[inline(always)]
fn grow<V: Vector>(growth: &mut V, most: &mut V, log: V) {
    let sum = *growth + log;
    *growth = V::zero().if_below(sum, sum, V::zero());
    *most = most.if_below(sum, sum, *most);
}
