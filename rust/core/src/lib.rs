//! The kernels of vortex-rs, with no Python in them.
//!
//! Shapes use one vocabulary: `batch, length, dim, n` for the scan and `rows, dims, columns` for
//! the atlas. The Python layer validates arguments; here a wrong shape fails a bounds assertion.

#![deny(unsafe_code, clippy::undocumented_unsafe_blocks)]
// Kernels walk several parallel buffers with one index, which iterators only obscure.
#![allow(clippy::needless_range_loop)]

#[allow(unsafe_code)]
pub mod array;
pub mod atlas;
pub mod ops;
pub mod runtime;
#[allow(unsafe_code)]
pub mod simd;
