//! A fit's coefficients, laid out for [`apply`](super::apply) and kept between its calls.
//!
//! The intercept and the Fourier terms can reach 5e6 and cancel each other, so they are summed in
//! `f64`, once for each position, into a table. A row's prediction is then one row of that table
//! plus the row's other terms.

use super::aligned::{Aligned, LINE};
use super::design::Waves;
use crate::runtime::error::Result;
use crate::runtime::pool::Workers;
use crate::simd::{Kernel, Simd, Vector};

/// The table of every position is kept between calls if it has at most `KEPT_VALUES` values, and
/// takes at most `KEPT_TERMS` multiply-adds to compute.
const KEPT_VALUES: usize = 1 << 23;
const KEPT_TERMS: usize = 1 << 31;
/// Vectors of a table row that are computed side by side.
const UNROLL: usize = 4;

pub struct Predictor {
    /// The values from one row to the next, in the coefficients and in tables. It is a multiple of
    /// [`UNROLL`] of the widest vectors.
    pub(super) stride: usize,
    constant: Aligned,
    fourier: Aligned,
    pub(super) dense: Aligned,
    /// The table of every position within the bounds, or `None` if that would be too large.
    pub(super) kept: Option<Aligned>,
}

impl Predictor {
    /// `constant` is `(dims)`, and `slopes` is `(columns, dims)` in C order.
    pub fn new(workers: &Workers, waves: &Waves, constant: &[f64], slopes: &[f64]) -> Result<Self> {
        let dims = constant.len();
        let stride = dims.next_multiple_of(LINE * UNROLL);
        let (fourier, dense) = slopes.split_at(waves.columns() * dims);
        let mut predictor = Predictor {
            stride,
            constant: Aligned::padded(constant, dims, stride)?,
            fourier: Aligned::padded(fourier, dims, stride)?,
            dense: Aligned::padded(dense, dims, stride)?,
            kept: None,
        };
        let (low, high) = waves.bounds;
        let high = if waves.columns() == 0 { low } else { high };
        let values = stride.saturating_mul((high - low) as usize + 1);
        if values <= KEPT_VALUES && values * waves.columns() <= KEPT_TERMS {
            let keys: Vec<i64> = (low..=high).collect();
            predictor.kept = Some(predictor.table(workers, waves, &keys)?);
        }
        Ok(predictor)
    }

    /// The intercept plus the Fourier terms, for each key.
    pub(super) fn table(&self, workers: &Workers, waves: &Waves, keys: &[i64]) -> Result<Aligned> {
        let mut table = Aligned::zeros(keys.len() * self.stride)?;
        let work = table.len() * waves.columns() / 4;
        workers.for_each_mut(table.chunks_exact_mut(self.stride), work, |i, row| {
            let mut weights = vec![0.0; waves.columns()];
            waves.fill(keys[i], &mut weights);
            workers.isa.run(TableRow { predictor: self, weights: &weights, row });
            Ok(())
        })?;
        Ok(table)
    }
}

struct TableRow<'a> {
    predictor: &'a Predictor,
    weights: &'a [f64],
    row: &'a mut [f64],
}

impl Kernel for TableRow<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self) {
        let (lanes, Predictor { stride, constant, fourier, .. }) = (S::F64::LANES, self.predictor);
        for (group, values) in self.row.chunks_exact_mut(lanes * UNROLL).enumerate() {
            let start = group * values.len();
            let mut sums = [S::F64::zero(); UNROLL];
            for i in 0..UNROLL {
                sums[i] = S::F64::load(&constant[start + i * lanes..]);
            }
            for (slopes, &weight) in fourier.chunks_exact(*stride).zip(self.weights) {
                let slopes = &slopes[start..][..values.len()];
                for i in 0..UNROLL {
                    sums[i] =
                        S::F64::splat(weight).mul_add(S::F64::load(&slopes[i * lanes..]), sums[i]);
                }
            }
            for i in 0..UNROLL {
                sums[i].store(&mut values[i * lanes..]);
            }
        }
    }
}
