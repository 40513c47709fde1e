//! `vortex_rs._native`, the private extension module. It converts arguments and errors, and
//! releases the GIL. It checks that each array's memory exists, and leaves matching the shapes to
//! the Python layer.

#![deny(clippy::undocumented_unsafe_blocks)]

use pyo3::prelude::*;

mod array;
mod atlas;
mod ops;
mod runtime;

#[pymodule(gil_used = true)]
mod _native {
    #[pymodule_export]
    use super::atlas::{
        GroupSums, Histogram, JointFit, Moments, Predictor, accumulate, accumulate_for_fit,
        design_matrix, distinct, extent, norms, regress_jointly, solve_symmetric, spread,
    };
    #[pymodule_export]
    use super::ops::conv::{conv_backward, conv_forward, conv_step};
    #[pymodule_export]
    use super::ops::delta::{delta_backward, delta_forward, delta_step};
    #[pymodule_export]
    use super::ops::fused_decode::{delta_token, mamba_token, mamba2_token};
    #[pymodule_export]
    use super::ops::linear::multiply;
    #[pymodule_export]
    use super::ops::norm::{norm_backward, norm_forward};
    #[pymodule_export]
    use super::ops::scan::{scan_backward, scan_forward, scan_step};
    #[pymodule_export]
    use super::ops::ssd::{ssd_backward, ssd_forward, ssd_step};
    #[pymodule_export]
    use super::runtime::bus_error::explain_bus_errors;
    #[pymodule_export]
    use super::runtime::threads::available_cpus;
    #[pymodule_export]
    use super::runtime::{amd_family, available_isas, isa};

    #[pymodule_export]
    const CHUNK: usize = vortex_core::runtime::CHUNK;
    #[pymodule_export]
    const GENTLE_GROWTH: f64 = vortex_core::ops::delta::GENTLE_GROWTH;
    #[pymodule_export]
    const MAX_GROWTH: f64 = vortex_core::ops::delta::MAX_GROWTH;
    #[pymodule_export]
    #[allow(non_upper_case_globals)]
    const __version__: &str = env!("CARGO_PKG_VERSION");
}
