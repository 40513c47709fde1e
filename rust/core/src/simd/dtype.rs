//! The float formats that arrays are stored in, and reading or writing one value of each.

use half::{bf16, f16};

use super::math::round_for;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum DType {
    F16,
    BF16,
    F32,
    F64,
}

impl DType {
    #[inline(always)]
    pub const fn size(self) -> usize {
        match self {
            DType::F16 | DType::BF16 => 2,
            DType::F32 => 4,
            DType::F64 => 8,
        }
    }

    /// The smallest magnitude that rounds to infinity.
    pub fn overflow(self) -> f64 {
        match self {
            DType::F16 => 65_520.0,
            DType::BF16 => 2f64.powi(128) - 2f64.powi(119),
            DType::F32 => 2f64.powi(128) - 2f64.powi(103),
            DType::F64 => f64::INFINITY,
        }
    }

    /// # Safety
    /// One value must be readable at `from`.
    #[inline(always)]
    pub(crate) unsafe fn read(self, from: *const u8) -> f64 {
        // SAFETY: the caller's promise.
        unsafe {
            match self {
                DType::F16 => from.cast::<f16>().read_unaligned().to_f32() as f64,
                DType::BF16 => from.cast::<bf16>().read_unaligned().to_f32() as f64,
                DType::F32 => from.cast::<f32>().read_unaligned() as f64,
                DType::F64 => from.cast::<f64>().read_unaligned(),
            }
        }
    }

    /// # Safety
    /// One value must be writable at `to`.
    #[inline(always)]
    pub(crate) unsafe fn write(self, to: *mut u8, value: f64) {
        let single = round_for(value, self) as f32;
        // SAFETY: the caller's promise.
        unsafe {
            match self {
                DType::F16 => to.cast::<f16>().write_unaligned(f16::from_f32(single)),
                DType::BF16 => to.cast::<bf16>().write_unaligned(bf16::from_f32(single)),
                DType::F32 => to.cast::<f32>().write_unaligned(single),
                DType::F64 => to.cast::<f64>().write_unaligned(value),
            }
        }
    }
}
