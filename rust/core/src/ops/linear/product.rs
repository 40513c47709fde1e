//! A product of large matrices of any dtypes and strides.
//!
//! A task takes one tile of the result. Each value is summed in the order of its terms, [`DEPTH`]
//! at a time, so its bits depend neither on the tiles nor on the number of threads.
//!
//! Operands are not prefetched. Packing reads long runs, which the processor follows by itself.

use std::ops::Range;

use crate::array::{DEPTH, Matrix, Output, Panels, View, pieces};
use crate::runtime::error::Result;
use crate::runtime::pages::map_pages;
use crate::runtime::pool::{Cancellation, Workers};
use crate::simd::{Real, Vector, VectorKernel};

/// The most columns of a tile. Their packed block fits a second-level cache of 1 MB. Where that is
/// smaller, reading from the third level costs less than packing the left operand more often.
const COLUMNS: usize = 768;
/// The most rows of a tile, which keeps the tile in the third-level cache between passes.
const ROWS: usize = 2048;
/// The rows of the left operand that are packed at a time.
const PACKED_ROWS: usize = 48;
/// A multiple of every panel's width.
const WIDEST_PANEL: usize = 32;

/// `out = left × right + bias`.
#[derive(Clone, Copy)]
pub struct Product<'a> {
    /// `(rows, depth)`, where the depth is at least 1.
    pub left: View<'a>,
    /// `(depth, columns)`.
    pub right: View<'a>,
    /// `(columns)`.
    pub bias: Option<View<'a>>,
    /// `(rows, columns)`, in float32, since it holds the sums between passes.
    pub out: Output<'a>,
}

pub(super) fn multiply(workers: &Workers, product: &Product) -> Result<()> {
    let ([rows, depth, ..], columns) = (product.left.shape(), product.right.shape()[1]);
    map_pages(workers, [product.out])?;
    let work = (rows * columns).saturating_mul(depth) / 4;
    let (height, width) = tile_size(rows, columns, workers.threads_for(work));
    let across = columns.div_ceil(width);
    workers.for_each(rows.div_ceil(height) * across, work, |index, cancellation| {
        let (row, column) = (index / across * height, index % across * width);
        let tile = product.tile(row..rows.min(row + height), column..columns.min(column + width));
        workers.isa.run_as::<f32, _>(Task { tile, cancellation })
    })
}

/// The tile that lets the threads finish soonest. Packing an operand costs about as much as
/// multiplying it by 8 more rows, or columns.
fn tile_size(rows: usize, columns: usize, threads: usize) -> (usize, usize) {
    let sizes = |total: usize, most: usize, unit: usize| {
        let counts = total.div_ceil(most)..total.div_ceil(most) + threads;
        counts.map(move |count| total.div_ceil(count).next_multiple_of(unit))
    };
    let tiles = sizes(rows, ROWS, 12)
        .flat_map(|height| sizes(columns, COLUMNS, WIDEST_PANEL).map(move |width| (height, width)));
    let time = |&(height, width): &(usize, usize)| {
        let count = rows.div_ceil(height) * columns.div_ceil(width);
        count.div_ceil(threads) * (height + 8) * (width + 8)
    };
    tiles.min_by_key(time).expect("there is at least one thread")
}

impl Product<'_> {
    fn tile(self, rows: Range<usize>, columns: Range<usize>) -> Self {
        Product {
            left: self.left.part(0, rows.clone()),
            right: self.right.part(1, columns.clone()),
            bias: self.bias.map(|bias| bias.part(0, columns.clone())),
            out: self.out.part(0, rows).part(1, columns),
        }
    }
}

struct Task<'a> {
    tile: Product<'a>,
    cancellation: &'a Cancellation<'a>,
}

impl VectorKernel for Task<'_> {
    type Output<T: Real> = Result<()>;

    #[inline(always)]
    fn run<V: Vector>(&self) -> Result<()> {
        // The sums fill three quarters of the registers.
        if V::REGISTER_BLOCK == 4 { self.in_blocks::<V, 12>() } else { self.in_blocks::<V, 6>() }
    }
}

impl Task<'_> {
    #[inline(always)]
    fn in_blocks<V: Vector, const HEIGHT: usize>(&self) -> Result<()> {
        let Product { left, right, bias, out } = self.tile;
        let ([rows, depth, ..], columns) = (left.shape(), right.shape()[1]);
        let (mut packed, mut panels) =
            (Matrix::<V>::zeros(PACKED_ROWS, DEPTH), Panels::new(columns));
        let mut biases = vec![V::zero(); columns.div_ceil(V::LANES)];
        if let Some(bias) = bias {
            bias.transposed().load_row(0, &mut biases);
        }

        for terms in pieces(0..depth, DEPTH) {
            self.cancellation.check_before(rows * columns * terms.len())?;
            panels.pack(right.part(0, terms.clone()));
            for some in pieces(0..rows, PACKED_ROWS) {
                left.part(1, terms.clone()).load_rows(some.start, &mut packed, 0..some.len());
                for few in pieces(some.clone(), HEIGHT) {
                    let (from, to) = ((&packed, few.start - some.start), out.part(0, few.clone()));
                    panels.multiply::<HEIGHT>(from, to, terms.start > 0);
                    if bias.is_some() && terms.end == depth {
                        for row in few {
                            out.change_row(
                                row,
                                true,
                                #[inline(always)]
                                |j, sum: V| sum + biases[j],
                            );
                        }
                    }
                }
            }
        }
        Ok(())
    }
}
