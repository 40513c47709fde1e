//! The packed operands of a large matrix product, and the microkernel that multiplies them.
//!
//! A block of the right operand is packed once, and stays in the second-level cache. A few rows of
//! the left operand stay in the first-level cache while they meet each *panel* of that block, which
//! is two vectors of its columns.

use super::{Matrix, Output, View, pieces};
use crate::simd::{Real, Vector, outlined, prefetch};

/// The most terms of each sum that one pass over the result adds.
pub const DEPTH: usize = 256;
/// The vectors in a row of a panel.
const PANEL: usize = 2;
/// The terms that one iteration of the inner loop adds.
const UNROLLED: usize = 4;
/// Rows whose stride is a power of two share a set of the cache, which holds this many.
const WAYS: usize = 8;

/// Up to [`DEPTH`] rows of a right operand. The spare vectors spread the columns over the cache.
pub struct Panels<V> {
    columns: Vec<[V; DEPTH + 6]>,
    depth: usize,
}

impl<V: Vector> Panels<V> {
    #[inline(always)]
    pub fn new(columns: usize) -> Self {
        let vectors = columns.div_ceil(V::LANES).next_multiple_of(PANEL);
        Panels { columns: vec![[V::zero(); _]; vectors], depth: 0 }
    }

    /// Reads `block` in the order of its addresses.
    #[inline(always)]
    pub fn pack(&mut self, block: View) {
        outlined!(V, {
            let [depth, columns, ..] = block.shape;
            self.depth = depth;
            for rows in pieces(0..depth, if block.is_dense_along(1) { WAYS } else { DEPTH }) {
                for (some, packed) in pieces(0..columns, V::LANES).zip(&mut self.columns) {
                    block.load(rows.start, &some, &mut packed[rows.clone()]);
                }
            }
        })
    }

    /// Multiplies `ROWS` rows of `left`, from `row` on, by the block. `out` gets as much of the
    /// product as it has room for, plus its own values if `adds`. Its dtype must be that of `V`.
    #[inline(always)]
    pub fn multiply<const ROWS: usize>(
        &self,
        (left, row): (&Matrix<V>, usize),
        out: Output,
        adds: bool,
    ) {
        let ([rows, columns, ..], dtype) = (out.0.shape, V::Scalar::DTYPE);
        out.0.check(rows, columns);
        assert!(out.0.dtype == dtype);
        let (width, depth) = (PANEL * V::LANES, self.depth.min(DEPTH));
        let whole = if rows == ROWS && out.0.is_dense_along(1) { columns / width } else { 0 };
        let mut factors = [std::ptr::null::<V::Scalar>(); ROWS];
        for i in 0..ROWS {
            factors[i] = left[row + i][..depth.div_ceil(V::LANES)].as_ptr().cast();
        }
        let panels = &self.columns.as_chunks::<PANEL>().0[..columns.div_ceil(width)];
        for (panel, right) in panels.iter().enumerate() {
            let corner = out.0.data.wrapping_add(panel * size_of::<[V; PANEL]>());
            let row = |i: usize| corner.wrapping_offset(i as isize * out.0.strides[0]);
            for i in 0..ROWS {
                for line in (0..size_of::<[V; PANEL]>()).step_by(64) {
                    prefetch(row(i).wrapping_add(line));
                }
            }
            let mut sums = [[V::zero(); PANEL]; ROWS];
            // SAFETY: each row has `depth` values, as its slice has shown.
            unsafe {
                for group in 0..depth / UNROLLED {
                    for k in 0..UNROLLED {
                        add_term(&factors, right, group * UNROLLED + k, &mut sums);
                    }
                }
                for k in depth - depth % UNROLLED..depth {
                    add_term(&factors, right, k, &mut sums);
                }
            }
            if panel >= whole {
                let edge = out.part(1, panel * width..columns.min((panel + 1) * width));
                let sums = sums;
                outlined!(V, { store_edge(sums, edge, adds) });
                continue;
            }
            for i in 0..ROWS {
                for j in 0..PANEL {
                    let to = row(i).wrapping_add(j * size_of::<V>());
                    // SAFETY: a whole panel's values exist, are adjacent and have this dtype.
                    unsafe {
                        let sum = if adds { V::read(to, dtype) + sums[i][j] } else { sums[i][j] };
                        sum.write(to, dtype);
                    }
                }
            }
        }
    }
}

/// # Safety
/// Each row of `left` must have a value at `k`, and `k` must be below [`DEPTH`].
#[inline(always)]
unsafe fn add_term<V: Vector, const ROWS: usize>(
    left: &[*const V::Scalar; ROWS],
    right: &[[V; DEPTH + 6]; PANEL],
    k: usize,
    sums: &mut [[V; PANEL]; ROWS],
) {
    for i in 0..ROWS {
        for j in 0..PANEL {
            // SAFETY: the caller's promise.
            let (factor, vector) = unsafe { (*left[i].add(k), *right[j].get_unchecked(k)) };
            sums[i][j] = V::splat(factor).mul_add(vector, sums[i][j]);
        }
    }
}

#[inline(always)]
fn store_edge<V: Vector, const ROWS: usize>(sums: [[V; PANEL]; ROWS], out: Output, adds: bool) {
    let [rows, columns, ..] = out.0.shape;
    for (j, some) in pieces(0..columns, V::LANES).enumerate() {
        let mut tile = [V::zero(); ROWS];
        if adds {
            out.0.load(0, &some, &mut tile[..rows]);
        }
        for i in 0..ROWS {
            tile[i] = if adds { tile[i] + sums[i][j] } else { sums[i][j] };
        }
        out.store(0, &some, &tile[..rows]);
    }
}
