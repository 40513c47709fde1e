//! One file for each operator of `vortex_core::ops`. Python allocates all of their results.

mod arguments;
pub mod conv;
pub mod delta;
pub mod fused_decode;
pub mod linear;
pub mod norm;
pub mod scan;
pub mod ssd;
