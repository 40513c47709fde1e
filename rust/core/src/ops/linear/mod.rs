//! The matrix products of a linear layer.

mod few_rows;

pub use few_rows::Linear;
