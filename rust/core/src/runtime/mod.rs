//! What every kernel needs in order to run: threads, a division of the work, memory and errors.

pub mod error;
pub mod memory;
pub(crate) mod pages;
pub(crate) mod plan;
pub mod pool;

pub use plan::CHUNK;
