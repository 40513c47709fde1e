//! One step of decoding for the delta rule, which updates the state in place.
//!
//! A head's state is read once for the key's prediction, and is still in the cache when it is
//! updated and read for y.

use std::f64::consts::LOG2_E;

use super::dot;
use super::span::normalizer;
use crate::array::{Output, Prefetcher, View};
use crate::runtime::error::Result;
use crate::runtime::pool::Workers;
use crate::simd::{Real, Vector, VectorKernel, math};

/// How many rows ahead the state is prefetched.
const AHEAD: usize = 4;

/// The fields are those of [`super::DeltaRule`], without the axis of steps.
#[derive(Clone, Copy)]
pub struct Step<'a> {
    pub q: View<'a>,
    pub k: View<'a>,
    pub v: View<'a>,
    pub state: Output<'a>,
    pub g: Option<View<'a>>,
    pub beta: Option<View<'a>>,
    pub scale: f64,
    pub normalize_qk: bool,
}

pub fn step(workers: &Workers, step: &Step, y: &Output) -> Result<()> {
    let [batch, heads, key_dim, value_dim] = step.state.view().shape();
    // The states come from main memory, so an update costs about four of the scan's.
    workers.for_each(batch * heads, batch * heads * key_dim * value_dim * 4, |index, _| {
        let task = Task { step, y, sequence: index / heads, head: index % heads };
        workers.isa.run_for(step.q.dtype(), task);
        Ok(())
    })
}

struct Task<'a> {
    step: &'a Step<'a>,
    y: &'a Output<'a>,
    sequence: usize,
    head: usize,
}

impl Task<'_> {
    /// The head's q or k, normalised if the step says so.
    #[inline(always)]
    fn key<V: Vector>(&self, from: View) -> Vec<V::Scalar> {
        let ([_, key_heads, key_dim, _], heads) = (from.shape(), self.step.v.shape()[1]);
        let mut row = vec![V::zero(); key_dim.div_ceil(V::LANES)];
        from.at(0, self.sequence).load_row(self.head / (heads / key_heads), &mut row);
        if self.step.normalize_qk {
            let factor = V::splat(normalizer(dot(&row, &row).sum()));
            for vector in &mut row {
                *vector = *vector * factor;
            }
        }
        lanes_of(&row)
    }

    #[inline(always)]
    fn decays<V: Vector>(&self, key_dim: usize) -> Vec<V::Scalar> {
        let mut row = vec![V::zero(); key_dim.div_ceil(V::LANES)];
        match self.step.g.map(|g| g.at(0, self.sequence)) {
            Some(g) if g.shape()[1] == 1 => row.fill(V::constant(g.get(self.head, 0))),
            Some(g) => g.load_row(self.head, &mut row),
            None => {}
        }
        for log in &mut row {
            *log = math::exp2(*log * V::constant(LOG2_E));
        }
        lanes_of(&row)
    }
}

#[inline(always)]
fn lanes_of<V: Vector>(row: &[V]) -> Vec<V::Scalar> {
    let mut values = vec![V::Scalar::default(); row.len() * V::LANES];
    for (j, vector) in row.iter().enumerate() {
        vector.store(&mut values[j * V::LANES..]);
    }
    values
}

impl VectorKernel for Task<'_> {
    type Output<T: Real> = ();

    #[inline(always)]
    fn run<V: Vector>(&self) {
        let Task { step, y, sequence, head } = *self;
        let state = step.state.at(0, sequence).at(0, head);
        let [key_dim, value_dim, ..] = state.view().shape();
        let (q, k, decays) =
            (self.key::<V>(step.q), self.key::<V>(step.k), self.decays::<V>(key_dim));
        let mut prefetcher = Prefetcher::default();
        prefetcher.add(state.view(), key_dim.min(AHEAD)..key_dim);

        let mut sums = vec![V::zero(); value_dim.div_ceil(V::LANES)];
        for row in 0..key_dim {
            let (decay, k) = (V::splat(decays[row]), V::splat(k[row]));
            prefetcher.fetch();
            state.change_row(
                row,
                false,
                #[inline(always)]
                |j, old: V| {
                    sums[j] = k.mul_add(old * decay, sums[j]);
                    old
                },
            );
        }
        let mut update = sums.clone();
        step.v.at(0, sequence).load_row(head, &mut update);
        let beta = V::constant(step.beta.map_or(1.0, |beta| beta.get(sequence, head)));
        for (update, read) in update.iter_mut().zip(&mut sums) {
            (*update, *read) = (beta * (*update - *read), V::zero());
        }
        for row in 0..key_dim {
            let (decay, q, k) = (V::splat(decays[row]), V::splat(q[row]), V::splat(k[row]));
            state.change_row(
                row,
                true,
                #[inline(always)]
                |j, old: V| {
                    let mut new = [decay.mul_add(old, k * update[j])];
                    sums[j] = q.mul_add(new[0], sums[j]);
                    math::flush_all(&mut new);
                    new[0]
                },
            );
        }
        for sum in &mut sums {
            *sum = *sum * V::constant(step.scale);
        }
        y.at(0, sequence).store_row(head, &sums);
    }
}
