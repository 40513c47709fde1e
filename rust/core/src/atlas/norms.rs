//! The Euclidean norm of each row, by which outliers are found.
//!
//! Norms are only compared with a threshold, so they are summed in `f32` where its range allows.
//! That is a quarter of the work of widening to `f64`, and cheap enough to do within the fit's own
//! pass.

use crate::array::{Output, Rows, SequentialPrefetch, View};
use crate::runtime::error::Result;
use crate::runtime::pool::Workers;
use crate::simd::{DType, Kernel, Real, Simd, Vector, outlined};

/// Rows read side by side, so that their sums do not wait for each other.
const UNROLL: usize = 8;
/// Elements in a task.
const TASK: usize = 1 << 20;
/// A sum of `f32` squares below this may have lost terms to underflow.
const SMALLEST: f64 = 1e-25;

/// Writes the norms of some `rows` of `x`, which is `(sequences, length, dims)`, to `out`, which is
/// `(rows.len())`.
pub fn norms(workers: &Workers, x: &View, rows: &[usize], out: &Output) -> Result<()> {
    let dims = x.shape()[2];
    let size = TASK.div_ceil(dims.max(1));
    workers.for_each(rows.len().div_ceil(size), rows.len() * dims, |index, _| {
        let start = index * size;
        let rows = &rows[start..rows.len().min(start + size)];
        workers.isa.run(Task { x, out, start, rows });
        Ok(())
    })
}

struct Task<'a> {
    x: &'a View<'a>,
    out: &'a Output<'a>,
    start: usize,
    rows: &'a [usize],
}

impl Kernel for Task<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self) {
        let Task { x, out, start, rows } = self;
        for (turn, some) in rows.chunks(UNROLL).enumerate() {
            let later = rows.get((turn + 1) * UNROLL..).unwrap_or_default();
            let (read, ahead) = (x.rows(some, some[0]), x.rows(later, some[0]));
            let squares = squared_norms::<S, UNROLL>(x, &read, Some(&ahead));
            for (r, square) in squares[..some.len()].iter().enumerate() {
                out.set_row(start + turn * UNROLL + r, &[square.sqrt()]);
            }
        }
    }
}

/// Each row's squared norm, within 1e-5 of the exact value, relative. A row's result does not
/// depend on the rows that are read beside it.
#[inline(always)]
pub(super) fn squared_norms<S: Simd, const R: usize>(
    x: &View,
    rows: &Rows<R>,
    ahead: Option<&Rows<R>>,
) -> [f64; R] {
    let mut squares = match x.dtype() {
        DType::F32 => sum::<S::F32, R>(x, rows, ahead, DType::F32),
        DType::BF16 => sum::<S::F32, R>(x, rows, ahead, DType::BF16),
        DType::F16 => sum::<S::F32, R>(x, rows, ahead, DType::F16),
        DType::F64 => return sum::<S::F64, R>(x, rows, ahead, DType::F64),
    };
    let is_in_range = |square: f64| (SMALLEST..f64::INFINITY).contains(&square);
    if !squares.into_iter().all(is_in_range) {
        let wide = outlined!(S::F64, { sum::<S::F64, R>(x, rows, None, x.dtype()) });
        for r in 0..R {
            squares[r] = if is_in_range(squares[r]) { squares[r] } else { wide[r] };
        }
    }
    squares
}

#[inline(always)]
fn sum<V: Vector, const R: usize>(
    x: &View,
    rows: &Rows<R>,
    ahead: Option<&Rows<R>>,
    dtype: DType,
) -> [f64; R] {
    let (whole, all) = (x.whole_vectors::<V>(), x.shape()[2].div_ceil(V::LANES));
    let (mut sums, mut ahead) = ([V::zero(); R], ahead.map(SequentialPrefetch::new));
    for v in 0..whole {
        if let Some(ahead) = &mut ahead {
            ahead.fetch::<V>(dtype);
        }
        add_squares(&mut sums, rows.read(v * V::LANES, Some(dtype)));
    }
    for v in whole..all {
        add_squares(&mut sums, rows.read(v * V::LANES, None));
    }
    let mut squares = [0.0; R];
    for r in 0..R {
        let (mut lanes, mut half) = (sums[r].lanes(), V::LANES / 2);
        while half > 0 {
            for i in 0..half {
                lanes[i] = lanes[i] + lanes[half + i];
            }
            half /= 2;
        }
        squares[r] = lanes[0].to_f64();
    }
    squares
}

#[inline(always)]
fn add_squares<V: Vector, const R: usize>(sums: &mut [V; R], values: [V; R]) {
    for r in 0..R {
        sums[r] = values[r].mul_add(values[r], sums[r]);
    }
}
