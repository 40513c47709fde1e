//! The matrix products of a linear layer.

mod few_rows;
mod product;

pub use few_rows::Linear;
pub use product::Product;

use crate::runtime::error::{Error, Result};
use crate::runtime::pool::Workers;
use crate::simd::DType;

/// Up to this many rows, packing the weight takes longer than it saves.
const FEW_ROWS: usize = 16;

pub fn multiply(workers: &Workers, product: &Product) -> Result<()> {
    let Product { left, right, bias, out } = *product;
    let ([rows, depth, ..], columns) = (left.shape(), right.shape()[1]);
    let shapes = [(left, [rows, depth]), (right, [depth, columns]), (out.view(), [rows, columns])];
    let agree = shapes.into_iter().chain(bias.map(|bias| (bias, [columns, 1]))).all(
        |(matrix, [height, width])| matrix.shape() == [height, width, 1, 1] && height * width > 0,
    );
    if !agree || out.view().dtype() != DType::F32 {
        return Err(Error::Invalid("the matrices are empty, or do not make a product".into()));
    }
    let layer = Linear { weight: right.transposed(), bias };
    if rows <= FEW_ROWS && layer.maps(depth, columns, left.dtype()) {
        return layer.apply(workers, left, out);
    }
    product::multiply(workers, product)
}
