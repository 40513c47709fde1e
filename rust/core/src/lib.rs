//! The kernels of vortex-rs, with no Python in them.
//!
//! Imports point one way: [`simd`], then [`array`](mod@array), then [`runtime`], and on top of
//! those [`ops`] and [`atlas`], which do not use each other.
//!
//! Shapes use one vocabulary: `batch, length, dim, n` for the operators and `rows, dims, columns`
//! for the atlas. The Python layer validates arguments, so here a wrong shape only fails a bounds
//! assertion.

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
