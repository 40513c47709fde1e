//! One head over one span: its inputs, its updates and y, and its next state.
//!
//! A step's *error* is its v less what its key reads from the decayed state. Its *update* is beta
//! times the error.

use super::decays::{Decays, Growth, decayed};
use super::scores::{RunningKeys, Scores};
use super::{EPSILON, Head, PerStep, SPAN, dot, some, sum_lanes};
use crate::array::{Accumulate, Matrix, Prefetcher, ProductShape, Structure};
use crate::ops::common::Span;
use crate::runtime::error::Result;
use crate::simd::{Real, Vector, outlined};

/// All that follows from a span's q, k and g.
pub struct Keys<V: Vector> {
    /// `(steps, key_dim)`, as is `k`. Both are normalised if the rule says so.
    pub q: Matrix<V>,
    pub k: Matrix<V>,
    /// What each step's q, and its k, were multiplied by to normalise them.
    pub factors: [PerStep<V::Scalar>; 2],
    pub decays: Decays<V>,
    /// The keys and then the queries, each times the decay from the span's start to its step. They
    /// read the state before the span.
    pub readers: Matrix<V>,
    /// The keys, each times the decay from its step to the span's end. They write the updates.
    pub writers: Matrix<V>,
    pub scores: Scores<V::Scalar>,
}

pub struct HeadSpan<V: Vector> {
    pub keys: Keys<V>,
    pub beta: PerStep<V::Scalar>,
    /// `(steps, value_dim)`, as is `updates`. It holds v until [`HeadSpan::solve`] replaces that.
    pub values: Matrix<V>,
    pub updates: Matrix<V>,
}

/// Working memory that the spans of a task share.
pub struct Scratch<V: Vector> {
    pub growth: Growth<V>,
    pub prefetcher: Prefetcher,
    running: RunningKeys<V>,
    from_start: Vec<V>,
    /// What the readers read from the state.
    reads: Matrix<V>,
}

impl<V: Vector> Scratch<V> {
    #[inline(always)]
    pub fn new(key_dim: usize, value_dim: usize) -> Self {
        Scratch {
            growth: Growth::new(key_dim),
            prefetcher: Prefetcher::default(),
            running: RunningKeys::new(key_dim),
            from_start: vec![V::zero(); key_dim.div_ceil(V::LANES)],
            reads: Matrix::zeros(2 * SPAN, value_dim),
        }
    }
}

impl<V: Vector> HeadSpan<V> {
    #[inline(always)]
    pub fn new(key_dim: usize, value_dim: usize) -> Self {
        HeadSpan {
            keys: Keys {
                q: Matrix::zeros(SPAN, key_dim),
                k: Matrix::zeros(SPAN, key_dim),
                factors: Default::default(),
                decays: Decays::new(key_dim),
                readers: Matrix::zeros(2 * SPAN, key_dim),
                writers: Matrix::zeros(SPAN, key_dim),
                scores: Scores::default(),
            },
            beta: [Real::from_f64(1.0); SPAN],
            values: Matrix::zeros(SPAN, value_dim),
            updates: Matrix::zeros(SPAN, value_dim),
        }
    }

    #[inline(always)]
    pub fn load(&mut self, head: &Head, span: &Span, scratch: &mut Scratch<V>) -> Result<()> {
        outlined!(V, {
            let (keys, count) = (&mut self.keys, span.count);
            span.load(head.k, &mut keys.k);
            span.load(head.q, &mut keys.q);
            if head.rule.normalize_qk {
                keys.factors = [normalize(&mut keys.q, count), normalize(&mut keys.k, count)];
            }
            keys.decays.load(head, span, &mut scratch.growth)?;
            scratch.from_start.fill(V::constant(1.0));
            for t in 0..count {
                let sources = scratch.from_start.iter_mut().zip(&keys.decays.each[t]);
                for ((reader, &k), (product, &decay)) in
                    keys.readers[t].iter_mut().zip(&keys.k[t]).zip(sources)
                {
                    *product = decayed(*product, decay);
                    *reader = decayed(k, *product);
                }
                let sources = keys.q[t].iter().zip(&scratch.from_start);
                for (reader, (&q, &product)) in keys.readers[count + t].iter_mut().zip(sources) {
                    *reader = decayed(q, product);
                }
            }
            keys.decays.set_overall(&scratch.from_start);
            scratch.running.score(keys, count);
            span.load(head.v, &mut self.values);
            if let Some(given) = head.beta {
                for (beta, step) in self.beta.iter_mut().zip(span.steps()) {
                    *beta = Real::from_f64(given.get(step, 0));
                }
            }
            Ok(())
        })
    }

    /// Finds the updates. It replaces v by y if `GIVES_Y`, and otherwise by the errors.
    #[inline(always)]
    pub fn solve<const GIVES_Y: bool>(
        &mut self,
        head: &Head,
        span: &Span,
        state: &Matrix<V>,
        scratch: &mut Scratch<V>,
    ) {
        outlined!(V, {
            let Scratch { reads, prefetcher, .. } = scratch;
            let (count, scale) = (span.count.min(SPAN), V::constant(head.rule.scale));
            let rows = if GIVES_Y { 2 * count } else { count };
            if span.has_state {
                let size = ProductShape { rows, depth: head.key_dim(), columns: head.value_dim() };
                let readers = (self.keys.readers.left(), Structure::Full);
                reads.multiply(Accumulate::Overwrite, readers, state, size, prefetcher);
            } else {
                for row in 0..rows {
                    reads[row].fill(V::zero());
                }
            }
            let width = head.value_dim().div_ceil(V::LANES);
            for first in (0..width - width % 4).step_by(4) {
                self.substitute::<GIVES_Y, 4>(reads, count, first, scale);
            }
            for first in width - width % 4..width {
                self.substitute::<GIVES_Y, 1>(reads, count, first, scale);
            }
        })
    }

    /// Forward substitution on `W` vectors of each row.
    #[inline(always)]
    fn substitute<const GIVES_Y: bool, const W: usize>(
        &mut self,
        reads: &Matrix<V>,
        count: usize,
        first: usize,
        scale: V,
    ) {
        let (scores, mut updates) = (&self.keys.scores, [[V::zero(); W]; SPAN]);
        for t in 0..count {
            let mut read: [V; W] = some(&reads[t], first);
            let mut y = if GIVES_Y { some(&reads[count + t], first) } else { [V::zero(); W] };
            for s in 0..t {
                let (of_key, of_query) =
                    (V::splat(scores.of_keys[t][s]), V::splat(scores.of_queries[t][s]));
                for j in 0..W {
                    read[j] = of_key.mul_add(updates[s][j], read[j]);
                    y[j] = of_query.mul_add(updates[s][j], y[j]);
                }
            }
            let (beta, own) = (V::splat(self.beta[t]), V::splat(scores.of_queries[t][t]));
            let values = &mut self.values[t][first..first + W];
            for j in 0..W {
                let error = values[j] - read[j];
                updates[t][j] = beta * error;
                values[j] = if GIVES_Y { own.mul_add(updates[t][j], y[j]) * scale } else { error };
            }
            self.updates[t][first..first + W].copy_from_slice(&updates[t]);
        }
    }

    /// Takes the state to the end of the span.
    #[inline(always)]
    pub fn advance(
        &self,
        head: &Head,
        span: &Span,
        state: &mut Matrix<V>,
        prefetcher: &mut Prefetcher,
    ) {
        let accumulate =
            if span.has_state { self.keys.decays.overall() } else { Accumulate::Overwrite };
        let size =
            ProductShape { rows: head.key_dim(), depth: span.count, columns: head.value_dim() };
        let writers = (self.keys.writers.left().transposed(), Structure::Full);
        state.multiply(accumulate, writers, &self.updates, size, prefetcher);
    }
}

/// The factor that normalises a row with this sum of squares.
#[inline(always)]
pub fn normalizer<T: Real>(squares: f64) -> T {
    T::from_f64((squares + EPSILON).sqrt().recip())
}

/// Normalises each row, and returns the factors.
#[inline(always)]
fn normalize<V: Vector>(rows: &mut Matrix<V>, count: usize) -> PerStep<V::Scalar> {
    let mut squares = [V::zero(); SPAN];
    for t in 0..count {
        squares[t] = dot(&rows[t], &rows[t]);
    }
    let factors = sum_lanes(&squares, count).map(|sum| normalizer(sum.to_f64()));
    for t in 0..count {
        for vector in &mut rows[t] {
            *vector = *vector * V::splat(factors[t]);
        }
    }
    factors
}
