//! What each step of a span reads of the earlier steps' keys, and the gradients of that.
//!
//! The *score* of step `t` for step `s ≤ t` is the dot product of its key or query with the key of
//! `s`, decayed over the steps from `s + 1` to `t`. Only those pairs are computed, so a NaN never
//! reaches an earlier step.

use super::decays::decayed;
use super::span::Keys;
use super::{PerStep, SPAN, some, sum_lanes};
use crate::array::Matrix;
use crate::simd::{Vector, outlined};

/// The earlier steps whose sums stay in registers together.
const TOGETHER: usize = 4;

/// A value for step `t` and step `s ≤ t`, at `[t][s]`. The other entries mean nothing.
pub type Pairs<T> = PerStep<PerStep<T>>;

#[derive(Default)]
pub struct Scores<T> {
    pub of_keys: Pairs<T>,
    pub of_queries: Pairs<T>,
}

/// For each vector of channels, each step's key as it has decayed so far.
pub struct RunningKeys<V> {
    keys: Vec<PerStep<V>>,
    ones: Vec<V>,
}

impl<V: Vector> RunningKeys<V> {
    #[inline(always)]
    pub fn new(key_dim: usize) -> Self {
        let width = key_dim.div_ceil(V::LANES);
        RunningKeys { keys: vec![[V::zero(); SPAN]; width], ones: vec![V::constant(1.0); width] }
    }

    /// Finds `keys.scores` and `keys.writers`.
    #[inline(always)]
    pub fn score(&mut self, keys: &mut Keys<V>, count: usize) {
        outlined!(V, {
            let (mut by_key, mut by_query) = ([V::zero(); SPAN], [V::zero(); SPAN]);
            for t in 0..count.min(SPAN) {
                let (k, q) = (&keys.k[t], &keys.q[t]);
                let next = if t + 1 < count { &keys.decays.each[t + 1] } else { &self.ones };
                for (running, &k) in self.keys.iter_mut().zip(k) {
                    running[t] = k;
                }
                for block in 0..=t / TOGETHER {
                    let mut sums = [[V::zero(); TOGETHER]; 2];
                    for (((running, &k), &q), &next) in self.keys.iter_mut().zip(k).zip(q).zip(next)
                    {
                        let earlier = &mut running.as_chunks_mut::<TOGETHER>().0[block];
                        for i in 0..TOGETHER {
                            sums[0][i] = earlier[i].mul_add(k, sums[0][i]);
                            sums[1][i] = earlier[i].mul_add(q, sums[1][i]);
                            earlier[i] = decayed(earlier[i], next);
                        }
                    }
                    by_key.as_chunks_mut().0[block] = sums[0];
                    by_query.as_chunks_mut().0[block] = sums[1];
                }
                keys.scores.of_keys[t] = sum_lanes(&by_key, t);
                keys.scores.of_queries[t] = sum_lanes(&by_query, t + 1);
            }
            for t in 0..count.min(SPAN) {
                for (writer, running) in keys.writers[t].iter_mut().zip(&self.keys) {
                    *writer = running[t];
                }
            }
        })
    }
}

/// Takes the gradients of all that [`Keys`] derives from q, k and g back to those three.
pub struct KeyGradients<V: Vector> {
    /// The gradients of the fields of [`Keys`] with these names, and of the overall decay.
    pub readers: Matrix<V>,
    pub writers: Matrix<V>,
    pub scores: Scores<V::Scalar>,
    pub overall: Vec<V>,
    /// The results, each `(steps, key_dim)`.
    pub q: Matrix<V>,
    pub k: Matrix<V>,
    pub g: Matrix<V>,
    /// Room for two vectors of channels of every decayed key.
    table: Vec<V>,
}

impl<V: Vector> KeyGradients<V> {
    #[inline(always)]
    pub fn new(key_dim: usize) -> Self {
        let steps = Matrix::zeros(SPAN, key_dim);
        KeyGradients {
            readers: Matrix::zeros(2 * SPAN, key_dim),
            writers: steps.clone(),
            scores: Scores::default(),
            overall: vec![V::zero(); key_dim.div_ceil(V::LANES)],
            q: steps.clone(),
            k: steps.clone(),
            g: steps,
            table: vec![V::zero(); 2 * SPAN * SPAN],
        }
    }

    #[inline(always)]
    pub fn propagate(&mut self, keys: &Keys<V>, count: usize) {
        outlined!(V, {
            let width = self.overall.len();
            for first in (0..width - width % 2).step_by(2) {
                self.propagate_columns::<2>(keys, count.min(SPAN), first);
            }
            if width % 2 == 1 {
                self.propagate_columns::<1>(keys, count.min(SPAN), width - 1);
            }
        })
    }

    /// This is reverse-mode differentiation of the running products. So the gradient of a step's g
    /// is a sum of its own terms. The usual cumulative sum of `q dq − k dk` is cheaper, but leaves
    /// rounding errors where a strong decay makes the gradient tiny.
    #[inline(always)]
    fn propagate_columns<const W: usize>(&mut self, keys: &Keys<V>, count: usize, first: usize) {
        // In row `t`: each earlier key as step `t` sees it, and then the decay from the start.
        let table = self.table.as_chunks_mut::<W>().0.as_chunks_mut::<SPAN>().0;
        let mut from_start = [V::constant(1.0); W];
        for t in 0..count {
            let decay: [V; W] = some(&keys.decays.each[t], first);
            let (before, after) = table.split_at_mut(t);
            if let Some(previous) = before.last() {
                let (row, latest) = (&mut after[0], some::<V, W>(&keys.k[t - 1], first));
                for (to, from) in row[..t - 1].iter_mut().zip(previous) {
                    for j in 0..W {
                        to[j] = decayed(from[j], decay[j]);
                    }
                }
                for j in 0..W {
                    row[t - 1][j] = decayed(latest[j], decay[j]);
                }
            }
            for j in 0..W {
                from_start[j] = decayed(from_start[j], decay[j]);
            }
            after[0][t] = from_start;
        }

        // The gradients of the running keys, and of the decay from the start, at step `t`.
        let mut of_running = [[V::zero(); W]; SPAN];
        for s in 0..count {
            of_running[s] = some(&self.writers[s], first);
        }
        let mut of_start: [V; W] = some(&self.overall, first);
        for t in (0..count).rev() {
            let (q, k): ([V; W], [V; W]) = (some(&keys.q[t], first), some(&keys.k[t], first));
            let decay: [V; W] = some(&keys.decays.each[t], first);
            let by_key: [V; W] = some(&self.readers[t], first);
            let by_query: [V; W] = some(&self.readers[count + t], first);
            let (row, of_keys, of_queries) =
                (&table[t], &self.scores.of_keys[t], &self.scores.of_queries[t]);
            let (own, mut grad) = (V::splat(of_queries[t]), [[V::zero(); W]; 3]);
            for j in 0..W {
                let total = by_query[j].mul_add(q[j], by_key[j].mul_add(k[j], of_start[j]));
                grad[0][j] = own.mul_add(k[j], by_query[j] * row[t][j]);
                grad[1][j] = own.mul_add(q[j], by_key[j].mul_add(row[t][j], of_running[t][j]));
                grad[2][j] = total * row[t][j];
                of_start[j] = decayed(total, decay[j]);
            }
            for s in 0..t {
                let (of_key, of_query) = (V::splat(of_keys[s]), V::splat(of_queries[s]));
                for j in 0..W {
                    let total = of_query.mul_add(q[j], of_key.mul_add(k[j], of_running[s][j]));
                    grad[0][j] = of_query.mul_add(row[s][j], grad[0][j]);
                    grad[1][j] = of_key.mul_add(row[s][j], grad[1][j]);
                    grad[2][j] = total.mul_add(row[s][j], grad[2][j]);
                    of_running[s][j] = decayed(total, decay[j]);
                }
            }
            self.q[t][first..first + W].copy_from_slice(&grad[0]);
            self.k[t][first..first + W].copy_from_slice(&grad[1]);
            self.g[t][first..first + W].copy_from_slice(&grad[2]);
        }
    }
}
