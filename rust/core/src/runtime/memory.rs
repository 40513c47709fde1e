//! Detects a shortage of memory before a job starts, while that can still be reported as an error.
//!
//! `Vec` aborts the process when an allocation fails, and faer panics. Neither has a fallible form
//! of most operations. So a job first allocates all the memory that it will need in one piece, and
//! frees that piece untouched.

use super::error::{Error, Result};

/// An allowance for what a job does not count: faer's packing buffers, threads' stacks and small
/// vectors. With less free address space than this, glibc also fails to create a thread's arena.
/// glibc then retries at each allocation, and may take 64 MB that a running job was counting on.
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
