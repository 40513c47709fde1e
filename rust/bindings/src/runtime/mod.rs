//! Runs a kernel without the GIL, on the chosen instruction set, and converts its errors.

pub mod bus_error;
pub mod threads;

use std::sync::OnceLock;

use pyo3::exceptions::{PyMemoryError, PyValueError};
use pyo3::prelude::*;
use vortex_core::runtime::error::{Error, Result};
use vortex_core::runtime::pool::{HostPool, Workers};
use vortex_core::simd::Isa;

use self::threads::Threads;

pyo3::import_exception!(vortex_rs._core.errors, RowError);

pub fn python_error(error: Error) -> PyErr {
    match error {
        Error::OutOfMemory { .. } => PyMemoryError::new_err(error.to_string()),
        Error::Row { before, row, after } => RowError::new_err((before, row, after)),
        _ => PyValueError::new_err(error.to_string()),
    }
}

/// Reads `VORTEX_RS_ISA`. The GIL must be held, so that Python cannot change the environment during
/// the read.
fn chosen_isa() -> PyResult<Isa> {
    let cap = std::env::var("VORTEX_RS_ISA").ok().filter(|name| !name.is_empty());
    Isa::widest(cap.as_deref()).ok_or_else(|| {
        let name = cap.unwrap_or_default();
        PyValueError::new_err(format!(
            "VORTEX_RS_ISA is {name:?}; expected scalar, neon, avx2 or avx512"
        ))
    })
}

#[pyfunction]
pub fn isa() -> PyResult<&'static str> {
    Ok(chosen_isa()?.name())
}

#[pyfunction]
pub fn available_isas() -> Vec<&'static str> {
    Isa::available().map(Isa::name).collect()
}

#[pyfunction]
pub fn amd_family() -> Option<u32> {
    vortex_core::simd::amd_family()
}

/// What Ctrl-C does to a running kernel.
#[derive(Clone, Copy, PartialEq)]
pub enum CtrlC {
    /// The kernel stops early, and `KeyboardInterrupt` is raised.
    Stops,
    /// `KeyboardInterrupt` is raised after the kernel ends. This is for kernels that update their
    /// caller's data in place, which must not be left half updated.
    Waits,
}

/// Runs `kernel` with the GIL released, and converts its error to a Python exception.
pub fn run<T: Send>(
    py: Python,
    threads: Threads,
    ctrl_c: CtrlC,
    kernel: impl FnOnce(&Workers) -> Result<T> + Send,
) -> PyResult<T> {
    let raised = OnceLock::new();
    let interrupted = || {
        if ctrl_c == CtrlC::Stops
            && let Some(Err(error)) = Python::try_attach(|py| py.check_signals())
        {
            let _ = raised.set(error);
        }
        raised.get().is_some()
    };
    let host_pool = threads.host_pool();
    let host_pool = host_pool.as_ref().map(|host_pool| host_pool as HostPool);
    let workers =
        Workers::new(chosen_isa()?, threads.size, host_pool, &interrupted).map_err(python_error)?;
    let result = py.detach(|| kernel(&workers));
    match raised.get() {
        Some(error) => Err(error.clone_ref(py)),
        None => result.map_err(python_error),
    }
}
