//! The sequence operators, one folder each. What several of them use is in [`common`].

pub mod common;
pub mod conv;
pub mod delta;
pub mod fused_decode;
pub mod linear;
pub mod norm;
pub mod scan;
pub mod ssd;
