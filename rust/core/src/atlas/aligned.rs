//! Buffers that start on a cache line, so that no vector straddles two lines.

use std::ops::{Deref, DerefMut, Range};

use crate::array::Output;
use crate::runtime::error::{Error, Result};

/// The `f64` values in a cache line, which is also the number of lanes in the widest `f64` vector.
pub(super) const LINE: usize = 8;

pub(super) struct Aligned {
    values: Vec<f64>,
    part: Range<usize>,
}

impl Aligned {
    /// A large buffer takes up memory only as it is written.
    pub fn zeros(len: usize) -> Result<Self> {
        let mut values: Vec<f64> = bytemuck::allocation::try_zeroed_vec(len + LINE - 1)
            .map_err(|()| Error::OutOfMemory { bytes: len * size_of::<f64>() })?;
        Output::new(&mut values, &[len + LINE - 1]).prefer_huge_pages();
        let start = values.as_ptr().align_offset(LINE * size_of::<f64>());
        Ok(Aligned { values, part: start..start + len })
    }

    /// The rows of a matrix in C order, each followed by zeros up to `stride`.
    pub fn padded(matrix: &[f64], width: usize, stride: usize) -> Result<Self> {
        let mut padded = Self::zeros(matrix.len() / width * stride)?;
        for (to, from) in padded.chunks_exact_mut(stride).zip(matrix.chunks_exact(width)) {
            to[..width].copy_from_slice(from);
        }
        Ok(padded)
    }
}

impl Deref for Aligned {
    type Target = [f64];
    #[inline(always)]
    fn deref(&self) -> &[f64] {
        &self.values[self.part.clone()]
    }
}

impl DerefMut for Aligned {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut [f64] {
        &mut self.values[self.part.clone()]
    }
}
