//! Finds out that memory is short before a job starts, while that can still be an error.
//!
//! `Vec` aborts the process when an allocation fails, and faer panics. Neither has a fallible form
//! of most operations, so a job asks for all that it will need at once, and hands it back untouched.

use super::error::{Error, Result};

/// For what a job does not count: faer's packing buffers, threads' stacks and small vectors.
/// With less address space than this, glibc also fails to make a thread's arena. It then tries again
/// at each allocation, and takes 64 MB from under a running job.
const SLACK: usize = 128 << 20;

/// Fails unless there is room for this many `f64` values.
pub fn require(values: usize) -> Result<()> {
    let (bytes, mut trial) = (values.saturating_mul(8).saturating_add(SLACK), Vec::<u8>::new());
    trial.try_reserve_exact(bytes).map_err(|_| Error::OutOfMemory { bytes })?;
    // An allocation that is never used may be optimised away.
    std::hint::black_box(trial);
    Ok(())
}

#[test]
fn more_than_the_address_space_is_refused() {
    assert_eq!(require(1 << 10), Ok(()));
    assert!(matches!(require(usize::MAX / 32), Err(Error::OutOfMemory { .. })));
}
