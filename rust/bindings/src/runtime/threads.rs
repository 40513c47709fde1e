//! Which threads a call runs on.
//!
//! After each torch operator, torch's idle threads spin for a while, on the very cores that a
//! private pool would need. So calls from torch borrow torch's threads.

use std::any::Any;
use std::ffi::c_void;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::{Mutex, PoisonError};

use pyo3::prelude::*;

/// `torch_parallel_for(begin, end, grain_size, callback, context)` of torch's stable C interface.
type ParallelFor = unsafe extern "C" fn(i64, i64, i64, Callback, *mut c_void) -> i32;
type Callback = unsafe extern "C" fn(i64, i64, *mut c_void);

/// The attributes of the Python class `Threads`.
#[derive(Clone, Copy, FromPyObject)]
pub struct Threads {
    pub size: usize,
    /// The address of `torch_parallel_for`, if torch's threads are to be used.
    parallel_for: Option<usize>,
}

struct Context<'a> {
    job: &'a (dyn Fn() + Sync),
    /// A panic must not unwind through torch.
    panic: Mutex<Option<Box<dyn Any + Send>>>,
}

/// # Safety
/// `context` must point to a live [`Context`].
unsafe extern "C" fn callback(_: i64, _: i64, context: *mut c_void) {
    // SAFETY: the caller's promise.
    let context = unsafe { &*context.cast::<Context>() };
    if let Err(panic) = catch_unwind(AssertUnwindSafe(context.job)) {
        *context.panic.lock().unwrap_or_else(PoisonError::into_inner) = Some(panic);
    }
}

impl Threads {
    pub fn host_pool(self) -> Option<impl Fn(usize, &(dyn Fn() + Sync)) + Sync> {
        let address = self.parallel_for.filter(|&address| address != 0)?;
        // SAFETY: Python found this symbol in torch's library, which is never unloaded.
        let parallel_for = unsafe { std::mem::transmute::<usize, ParallelFor>(address) };
        Some(move |threads: usize, job: &(dyn Fn() + Sync)| {
            let context = Context { job, panic: Mutex::new(None) };
            let pointer = (&raw const context).cast_mut().cast();
            // SAFETY: torch returns only after every callback has, so the context outlives them.
            let status = unsafe { parallel_for(0, threads as i64, 1, callback, pointer) };
            if let Some(panic) = context.panic.into_inner().unwrap_or_else(PoisonError::into_inner)
            {
                resume_unwind(panic);
            }
            if status != 0 {
                // A job takes tasks until none are left, so this call runs whatever tasks torch
                // failed to run.
                job();
            }
        })
    }
}

/// The number of CPUs that this process may use, given its affinity mask and container quota.
#[pyfunction]
pub fn available_cpus() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}
