//! Failures that depend on the values in the data, and so cannot be found before a kernel runs.

#[derive(Debug, Clone, PartialEq, thiserror::Error)]
pub enum Error {
    /// `row` counts through the leading axes in C order.
    #[error("{name} has NaN or infinity in row {row}")]
    NotFinite { name: String, row: usize },
    #[error("the result for row {row} overflows the dtype of out")]
    Overflow { row: usize },
    #[error("{0}")]
    Invalid(String),
    #[error("{bytes} more bytes are needed, and cannot be had")]
    OutOfMemory { bytes: usize },
    #[error("interrupted")]
    Interrupted,
}

pub type Result<T> = std::result::Result<T, Error>;
