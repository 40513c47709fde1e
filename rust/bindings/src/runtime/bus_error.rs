//! Explains the SIGBUS that ends a process when a file that it has mapped is truncated.
//!
//! A Python signal handler cannot do this. Python's handlers run only between bytecodes, and the
//! faulting instruction never reaches the next bytecode. The fault may also be on a kernel's
//! thread.

use pyo3::prelude::*;

/// From now on, SIGBUS prints `line` and exits with status 1. `None` restores the earlier handler.
#[pyfunction]
pub fn explain_bus_errors(line: Option<&[u8]>) {
    #[cfg(unix)]
    unix::explain(line);
    // Windows does not let a mapped file shrink.
    #[cfg(not(unix))]
    let _ = line;
}

#[cfg(unix)]
mod unix {
    use std::sync::Mutex;
    use std::sync::atomic::Ordering::Relaxed;
    use std::sync::atomic::{AtomicBool, AtomicU8, AtomicUsize};

    const CAPACITY: usize = 2048;
    // A fixed buffer, since the handler may read it on one thread while another sets a new line.
    static LINE: [AtomicU8; CAPACITY] = [const { AtomicU8::new(0) }; CAPACITY];
    static LENGTH: AtomicUsize = AtomicUsize::new(0);
    static IS_EXITING: AtomicBool = AtomicBool::new(false);
    // Only a thread with the GIL takes this lock, so a fork from Python cannot leave it locked in
    // the child.
    static EARLIER: Mutex<Option<libc::sigaction>> = Mutex::new(None);

    pub fn explain(line: Option<&[u8]>) {
        let mut earlier = EARLIER.lock().unwrap_or_else(|poisoned| poisoned.into_inner());
        let Some(line) = line else {
            if let Some(action) = earlier.take() {
                // SAFETY: `action` is what the system gave as the handler before ours.
                unsafe { libc::sigaction(libc::SIGBUS, &action, std::ptr::null_mut()) };
            }
            return;
        };
        for (place, &byte) in LINE.iter().zip(line) {
            place.store(byte, Relaxed);
        }
        LENGTH.store(line.len().min(CAPACITY), Relaxed);
        if earlier.is_none() {
            // SAFETY: All zeros is a valid `sigaction`, with no flags and an empty mask, and the
            // handler has the signature that goes with no flags.
            unsafe {
                let (mut ours, mut before): (libc::sigaction, libc::sigaction) = std::mem::zeroed();
                ours.sa_sigaction = handle as extern "C" fn(libc::c_int) as libc::sighandler_t;
                if libc::sigaction(libc::SIGBUS, &ours, &mut before) == 0 {
                    *earlier = Some(before);
                }
            }
        }
    }

    extern "C" fn handle(_signal: libc::c_int) {
        // Several threads may fault at once. The first prints the line, and the others wait.
        while IS_EXITING.swap(true, Relaxed) {
            // SAFETY: `pause` takes no arguments, and may be called in a signal handler.
            unsafe { libc::pause() };
        }
        // SAFETY: Both calls may be made in a signal handler, and `LENGTH` is at most `CAPACITY`.
        unsafe {
            libc::write(libc::STDERR_FILENO, LINE.as_ptr().cast(), LENGTH.load(Relaxed));
            libc::_exit(1)
        }
    }
}
