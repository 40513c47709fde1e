//! Failures that depend on the values in the data, and so cannot be found before a kernel runs.

#[derive(Debug, Clone, PartialEq, thiserror::Error)]
pub enum Error {
    /// A problem in one row, whose message is split so that the caller can renumber the row. `row`
    /// counts through the leading axes in C order.
    #[error("{before} row {row}{after}")]
    Row { before: String, row: usize, after: &'static str },
    #[error("{0}")]
    Invalid(String),
    #[error("{bytes} more bytes are needed, and cannot be had")]
    OutOfMemory { bytes: usize },
    #[error("interrupted")]
    Interrupted,
}

impl Error {
    pub(crate) fn not_finite(name: &str, row: usize) -> Self {
        Self::Row { before: format!("{name} has NaN or infinity in"), row, after: "" }
    }

    pub(crate) fn overflow(row: usize) -> Self {
        Self::Row { before: "the result for".into(), row, after: " overflows the dtype of out" }
    }
}

pub type Result<T> = std::result::Result<T, Error>;
